"""T1w preprocessing against deepbet with ANTs' quick affine, and against BET with FLIRT.

CPU seconds per scan, on one thread, after start-up. Peers are found on PATH and skipped if absent.
FSL takes minutes at 1 mm, so it runs there only with --fsl-at-1mm.

Mask Dice is against the intracranial segmentation. Deep Dice is the mean over the hippocampus,
amygdala, thalamus, caudate and putamen of each side, resampled to MNI space by the written
transform, against CerebrA. The outlier IXI175 has very large ventricles, and its reference
segmentation has 1.4 ml of left thalamus against 13.3 ml of right.
"""

import os

os.environ.update(
    OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS="1"
)

import argparse
import multiprocessing
import shutil
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from timing import get_data_directory, get_peak_memory_mb, measure_cpu_seconds, print_table

from bids_xai.core.input_spec import Preprocessing
from bids_xai.core.modality import T1W
from bids_xai.preprocess.fsl.installation import is_fsl_available
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.space.template_cache import DEFAULT_SPACE
from bids_xai.space.templates import load_template

SCANS = {
    "2 mm": "ixi/sub-IXI646/anat/sub-IXI646_T1w.nii.gz",
    "1 mm": "scanners/sub-philips/anat/sub-philips_T1w.nii.gz",
}
ANTS = "antsRegistrationSyNQuick.sh"


def preprocess_scan(scan: Path, preprocessor: str, scratch: Path) -> None:
    preprocessing = Preprocessing("T1w", preprocessor, DEFAULT_SPACE)
    pipeline = T1wPipeline([scan], preprocessing, device="cpu", scratch=scratch)
    qc_result = pipeline.inspect_scan().qc_result
    pipeline.build_network_input(T1W.default_input)
    if not qc_result.passed:
        raise RuntimeError(f"{scan}: {qc_result.reason}")


def time_builtin(scan: Path, scratch: Path) -> tuple[float, float, float]:
    """Seconds for the first scan, the median of three more, and peak megabytes."""
    first, *later = (
        measure_cpu_seconds(partial(preprocess_scan, scan, "builtin", scratch)) for _ in range(4)
    )
    return first, statistics.median(later), get_peak_memory_mb()


def time_deepbet_and_ants(scan: Path, scratch: Path) -> float:
    from deepbet import BrainExtraction

    template = scratch / "template.nii"
    brain = scratch / "brain.nii"
    load_template(DEFAULT_SPACE).brain.to_filename(template)
    strip = partial(BrainExtraction(no_gpu=True).run, str(scan), str(brain))
    strip()  # TorchScript optimises itself during its first calls
    command = [ANTS, "-d", "3", "-t", "a", "-n", "1", "-f", template, "-m", brain, "-o", "ants"]
    align = partial(subprocess.run, command, cwd=scratch, check=True, capture_output=True)
    return measure_cpu_seconds(strip) + measure_cpu_seconds(align)


def generate_rows(scratch: Path, *, fsl_at_1mm: bool):
    for resolution, name in SCANS.items():
        scan = get_data_directory() / name
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            first, builtin_seconds, megabytes = pool.apply(time_builtin, (scan, scratch))
        yield resolution, "builtin", builtin_seconds, 1, f"{megabytes:.0f}"
        yield resolution, "builtin, a process's first scan", first, first / builtin_seconds, ""
        if shutil.which(ANTS):
            peer_seconds = time_deepbet_and_ants(scan, scratch)
            yield (
                resolution,
                "deepbet, ANTs quick affine",
                peer_seconds,
                peer_seconds / builtin_seconds,
                "",
            )
        if is_fsl_available() and (fsl_at_1mm or resolution != "1 mm"):
            peer_seconds = measure_cpu_seconds(partial(preprocess_scan, scan, "fsl", scratch))
            yield (
                resolution,
                "fsl (bet -B, FLIRT)",
                peer_seconds,
                peer_seconds / builtin_seconds,
                "",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsl-at-1mm", action="store_true")
    with tempfile.TemporaryDirectory() as scratch:
        print_table(
            ["Voxels", "Pipeline", "CPU seconds", "Times builtin's", "Peak MB"],
            generate_rows(Path(scratch), fsl_at_1mm=parser.parse_args().fsl_at_1mm),
        )


if __name__ == "__main__":
    main()
