"""Whether every degraded scan either fails the image check or keeps its `qiu2022` score.

Each head gets one variant of each kind. Its parameters are random, seeded by the file name, and
range from harmless to severe, so that some variants lie near the limits of the check.
"""

import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import acquisition_variants as variants
import nibabel as nib
import numpy as np
import torch
from nibabel.affines import apply_affine
from timing import print_table

from bids_xai.core.input_spec import Preprocessing
from bids_xai.explain.patch_evaluator import PatchEvaluator
from bids_xai.models.predictor import Predictor
from bids_xai.models.qiu2022 import QIU2022
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.space.grid import get_voxels
from bids_xai.space.images import read_image
from bids_xai.space.template_cache import DEFAULT_SPACE

SCORE_TOLERANCE = 0.1
MASS_CENTRES_MM = ((27, -20, -15), (26, 34, 20), (44, -50, 38), (14, -18, 8), (20, -76, 10))


def generate_variants(
    scan: T1wPipeline, random: np.random.Generator
) -> Iterator[tuple[str, str, nib.Nifti1Image]]:
    """Yield the kind, a description of the parameters, and the image of each variant."""
    head, mask = scan.head, scan.mask
    axis = int(random.integers(3))
    thickness_mm = random.uniform(2.5, 6)
    thick = variants.thicken_slices(head, axis, thickness_mm, gap_mm=random.uniform(0, 1))
    description = f"{thickness_mm:.1f} mm, axis {axis}"
    yield "Thick slices, resampled", description, variants.resample_like(thick, head)

    fwhm_mm = random.uniform(1.5, 5)
    yield "Blur", f"{fwhm_mm:.1f} mm", variants.blur_head(head, fwhm_mm)

    side = str(random.choice(list("LRPAIS")))
    depth_mm = random.uniform(4, 25)
    cropped = variants.crop_brain(head, mask, side, depth_mm)
    description = f"{depth_mm:.0f} mm, side {side}"
    if random.random() < 0.5:
        yield "Cropped", description, cropped
    else:
        yield "Cropped and padded", description, variants.resample_like(cropped, head)

    ceiling = random.uniform(0.85, 1.25)
    yield "Saturated", f"at {ceiling:.2f}", variants.saturate_head(head, mask, ceiling)

    centre_mm = random.choice(MASS_CENTRES_MM) * (random.choice((-1, 1)), 1, 1)
    radius_mm = random.uniform(18, 28)
    scan_centre_mm = apply_affine(scan.alignment.transform.template_to_scan, centre_mm)
    with_mass = variants.insert_grey_mass(head, mask, scan_centre_mm, radius_mm)
    yield "Grey mass", f"{radius_mm:.0f} mm at {centre_mm}", with_mass


def create_pipeline(image: nib.Nifti1Image) -> T1wPipeline:
    preprocessing = Preprocessing("T1w", "builtin", DEFAULT_SPACE)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "variant.nii")
        image.to_filename(path)
        return T1wPipeline([path], preprocessing, device="cpu", scratch=path.parent)


def compute_score(scan: T1wPipeline, predictor: Predictor) -> float:
    voxels = np.ascontiguousarray(get_voxels(scan.build_network_input(predictor.input).image))
    batch = torch.from_numpy(voxels)[None, None]
    log_odds = [
        float(PatchEvaluator(each).compute_log_odds(batch, None)) for each in predictor.networks
    ]
    return QIU2022.convert_to_score(float(np.mean(log_odds)))


def find_failure(scan: T1wPipeline) -> str | None:
    """The kind of the first finding, "registration", or None if the scan passes."""
    verdict = scan.inspect_scan().qc_result
    if verdict.passed:
        return None
    return verdict.findings[0].kind if verdict.findings else "registration"


def report_acquisitions(paths: Sequence[Path]) -> None:
    """Print a line for each variant of the raw T1w scans at `paths`, and then a summary."""
    predictor = Predictor.open(QIU2022.card.name)
    score_errors: dict[str, list[float]] = defaultdict(list)  # NaN if the variant fails the check
    for path in paths:
        plain = create_pipeline(nib.as_closest_canonical(read_image(path)))
        plain_score = compute_score(plain, predictor)
        print(path.name, "Unchanged", find_failure(plain), f"{plain_score:.3f}", sep="\t")
        random = np.random.default_rng(zlib.crc32(path.name.encode()))
        for kind, description, image in generate_variants(plain, random):
            scan = create_pipeline(image)
            failure = find_failure(scan)
            error = np.nan if failure else compute_score(scan, predictor) - plain_score
            score_errors[kind].append(abs(error))
            print(path.name, kind, description, failure or f"{error:+.3f}", sep="\t", flush=True)

    rows = []
    for kind, errors in score_errors.items():
        passed = [error for error in errors if not np.isnan(error)]
        wrong_count = sum(error > SCORE_TOLERANCE for error in passed)
        largest_error = f"{max(passed):.3f}" if passed else ""
        rows.append((kind, len(errors), len(errors) - len(passed), wrong_count, largest_error))
    print_table(["Variant", "Scans", "No class", "Off by over 0.1", "Largest error"], rows)
