"""The image check on real heads with simulated artefacts: detection, smallest lesion and CPU time.

The limits were chosen on the IXI heads in even rows of participants.tsv, so this uses the odd rows.
Each altered head is preprocessed anew, except in the search for the smallest lesion.

With --acquisitions, it instead tests whether degraded scans that pass keep the published model's
score (see acquisition_scores.py).

The oldest 12 of those 60 heads are altered. Lesions are irregular, textured and at random
positions. Severe atrophy also has wide sulci, no hippocampi, 3% noise, and 30% more widening on the
left.

The manual's --acquisitions run used three elderly 2 mm heads (scores 0.86 to 1.25), IXI013, IXI175
and three skull-stripped 1 mm scans of MICCAI 2012. Its 25 unaltered heads are 8 elderly ones, 11 of
MICCAI 2012 and 6 of IXI.

MRIQC is not timed as a peer: release 24.0.2 stops if it cannot download its templates.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import argparse
import statistics
import tempfile
from collections import Counter, defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from acquisition_scores import report_acquisitions
from nibabel.affines import apply_affine
from scipy import fft, ndimage
from timing import get_data_directory, measure_cpu_seconds, print_table

from bids_xai.core.input_spec import Preprocessing
from bids_xai.preprocess.t1w.artefacts import check_image
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.images import read_image
from bids_xai.space.template_cache import DEFAULT_SPACE

# MUSE labels.
WHITE_MATTER = range(81, 95)
VENTRICLES = (52, 51)
MEDIAL_TEMPORAL = (47, 48, 49, 50)
AROUND_SYLVIAN_FISSURE = (102, 103, 112, 113, 172, 173, 180, 181, 184, 185, 202, 203)
# Lesion intensities as fractions of white matter's; None is this scan's CSF intensity.
LESIONS = {"cavity": None, "mass": 0.58, "grey mass": 0.75, "bleed": 1.4}
# Centre lines in MNI millimetres: the deep veins with the straight sinus, and the choroid plexus.
VESSELS = (
    ((0, -8, 10), (0, -32, 10), (0, -46, 8), (0, -84, -14)),
    *(((x * 10, -14, 22), (x * 24, -36, 12), (x * 30, -36, 2)) for x in (-1, 1)),
)


def preprocess_scan(path: Path):
    """Return the arguments of `check_image`, and whether the registration check passed."""
    preprocessing = Preprocessing("T1w", "builtin", DEFAULT_SPACE)
    scan = T1wPipeline([path], preprocessing, device="cpu", scratch=path.parent)
    arguments = scan.head, scan.mask, scan.alignment.transform.template_to_scan
    return arguments, scan.inspect_scan().qc_result.passed


def find_failure(arguments, registered: bool = True) -> str | None:
    """Return the kind of the most severe QC finding, or None."""
    if not registered:
        return "registration"
    findings = check_image(*arguments, space=DEFAULT_SPACE).findings
    return findings[0].kind if findings else None


class Subject:
    """One scan with its segmentation, and methods that simulate artefacts in it."""

    def __init__(self, name: str, seed: int) -> None:
        ixi = get_data_directory() / "ixi"
        stem = f"{name}/anat/{name}"
        (head, self.mask, self.affine), self.registered = preprocess_scan(
            ixi / f"{stem}_T1w.nii.gz"
        )
        self.grid = Grid.from_image(head)
        self.voxels = get_voxels(head)
        self.labels = get_voxels(read_image(ixi / f"derivatives/dlmuse/{stem}_dseg.nii.gz")).round()
        self.random = np.random.default_rng(seed)
        # Simulated tissue follows the scan's own bias field.
        white = np.isin(self.labels, WHITE_MATTER).astype(np.float32)
        total, weight = (ndimage.gaussian_filter(a, 6) for a in (self.voxels * white, white))
        self.median_white_intensity = np.median(self.voxels[white > 0])
        self.white_intensity = (total + 1e-4 * self.median_white_intensity) / (weight + 1e-4)
        self.csf_intensity = np.percentile(
            (self.voxels / self.white_intensity)[np.isin(self.labels, VENTRICLES)], 25
        )

    def find_failure_when_aligned(self, voxels: np.ndarray) -> str | None:
        """Return the QC failure of `voxels`, using the unchanged scan's mask and affine."""
        head = self.grid.make_image(voxels.astype(np.float32))
        return find_failure((head, self.mask, self.affine), self.registered)

    def make_texture(self, sigma: float) -> np.ndarray:
        field = ndimage.gaussian_filter(self.random.standard_normal(self.grid.shape, "f4"), sigma)
        return field / field.std()

    def compute_distance_mm(self, mask: np.ndarray) -> np.ndarray:
        return ndimage.distance_transform_edt(~mask, self.grid.spacing_mm)

    def fill_region(self, voxels: np.ndarray, outside_mm: np.ndarray, intensity) -> np.ndarray:
        """Set the intracranial voxels where `outside_mm` is negative to `intensity`."""
        fraction = (0.5 - outside_mm / 2).clip(0, 1) * (self.labels > 0)
        return voxels + fraction * (intensity * self.white_intensity - voxels)

    def sample_lesion_distance_mm(self) -> np.ndarray:
        """Distance from a random point of brain tissue, with lumpy contours."""
        centre = self.random.choice(np.argwhere(ndimage.minimum_filter(self.labels > 11, 3)))
        offsets = zip(np.indices(self.grid.shape, sparse=True), centre, strict=True)
        distance = np.sqrt(sum((index - position) ** 2 for index, position in offsets))
        return distance * self.grid.spacing_mm[0] * (1 + 0.1 * self.make_texture(3))

    def add_lesion(self, kind: str, radius_mm: float, distance_mm=None) -> np.ndarray:
        distance_mm = self.sample_lesion_distance_mm() if distance_mm is None else distance_mm
        intensity = (LESIONS[kind] or self.csf_intensity) + 0.04 * self.make_texture(1)
        return self.fill_region(self.voxels, distance_mm - radius_mm, intensity)

    def add_signal_loss(self, fraction: float) -> np.ndarray:
        return self.voxels * (
            1 - fraction * np.exp(-((self.sample_lesion_distance_mm() / 30) ** 2))
        )

    def add_atrophy(self, ventricles_mm: float, disease_mm: float) -> np.ndarray:
        """Wider ventricles (the left by 30% more), sulci and fissures, and white matter disease."""
        thinned = ndimage.grey_erosion(
            self.voxels, footprint=ndimage.generate_binary_structure(3, 1)
        )
        thinned = thinned.clip(self.csf_intensity * self.white_intensity, self.voxels)
        voxels = np.where(self.labels > 0, thinned, self.voxels)
        left, right = (self.compute_distance_mm(self.labels == label) for label in VENTRICLES)
        beyond_mm = np.minimum(left - 1.3 * ventricles_mm, right - ventricles_mm)
        if disease_mm:
            diseased = self.fill_region(
                voxels, beyond_mm - disease_mm * (1 + 0.4 * self.make_texture(3)), 0.7
            )
            voxels = np.where(np.isin(self.labels, WHITE_MATTER), diseased, voxels)
        atrophied = np.isin(self.labels, MEDIAL_TEMPORAL + AROUND_SYLVIAN_FISSURE)
        voxels = self.fill_region(
            voxels, np.minimum(beyond_mm, np.where(atrophied, -1, 1)), self.csf_intensity
        )
        return self.add_noise(0.03, voxels)

    def add_noise(self, fraction: float, voxels=None) -> np.ndarray:
        real, imaginary = self.random.normal(
            0, fraction * self.median_white_intensity, (2, *self.grid.shape)
        )
        return np.hypot((self.voxels if voxels is None else voxels) + real, imaginary)

    def add_motion(self, degrees: float) -> np.ndarray:
        """The head changes between two poses at ten random moments of the phase encoding."""
        rotated = ndimage.rotate(self.voxels, degrees, axes=(0, 1), reshape=False, order=1)
        lines = len(rotated)
        moved = np.searchsorted(np.sort(self.random.choice(lines, 10)), np.arange(lines)) % 2 == 1
        spectra = (fft.fft(pose, axis=0) for pose in (rotated, self.voxels))
        return np.abs(fft.ifft(np.where(moved[:, None, None], *spectra), axis=0))

    def add_ghost(self, fraction: float) -> np.ndarray:
        axis = self.random.integers(3)
        shift = int(self.grid.shape[axis] * self.random.uniform(0.2, 0.5))
        return self.voxels + fraction * np.roll(self.voxels, shift, axis)

    def drop_slice(self) -> np.ndarray:
        axis = self.random.integers(3)
        voxels = self.voxels.copy()
        np.moveaxis(voxels, axis, 0)[self.random.choice(np.nonzero(self.mask)[axis])] = 0
        return voxels

    def add_enhancement(self) -> np.ndarray:
        points_mm = [np.linspace(*ends, 50) for line in VESSELS for ends in pairwise(line)]
        to_voxels = np.linalg.inv(self.grid.affine) @ self.affine
        lines = np.zeros(self.grid.shape, bool)
        lines[*apply_affine(to_voxels, np.concatenate(points_mm)).round().astype(int).T] = True
        return self.fill_region(self.voxels, self.compute_distance_mm(lines) - 2.5, 1.7)


ALTERATIONS = {
    "Ventricles 6 mm wider": lambda subject: subject.add_atrophy(6, 0),
    "The same, 8 mm of white matter disease": lambda subject: subject.add_atrophy(6, 8),
    "Ventricles 10 mm wider, 6 mm of disease": lambda subject: subject.add_atrophy(10, 6),
    "Ventricles 2 mm wider, 14 mm of disease": lambda subject: subject.add_atrophy(2, 14),
    "Noise of 6%": lambda subject: subject.add_noise(0.06),
    "Noise of 12%": lambda subject: subject.add_noise(0.12),
    "Nodding by 1 degree": lambda subject: subject.add_motion(1),
    "Nodding by 8 degrees": lambda subject: subject.add_motion(8),
    "Ghost of 20%": lambda subject: subject.add_ghost(0.2),
    "One lost slice": Subject.drop_slice,
    "Enhancement": Subject.add_enhancement,
    "Local signal loss of 70%": lambda subject: subject.add_signal_loss(0.7),
    "Cavity, radius 20 mm": lambda subject: subject.add_lesion("cavity", 20),
    "Mass, radius 20 mm": lambda subject: subject.add_lesion("mass", 20),
    "Grey mass, radius 25 mm": lambda subject: subject.add_lesion("grey mass", 25),
    "Bleed, radius 10 mm": lambda subject: subject.add_lesion("bleed", 10),
}


def find_smallest_radius_mm(subject: Subject, kind: str) -> float:
    """Bisect to 1 mm at one random location; return infinity if 32 mm is undetected."""
    distance_mm = subject.sample_lesion_distance_mm()
    undetected_mm = 1
    detected_mm = 33
    while detected_mm - undetected_mm > 1:
        radius_mm = (undetected_mm + detected_mm) // 2
        if subject.find_failure_when_aligned(subject.add_lesion(kind, radius_mm, distance_mm)):
            detected_mm = radius_mm
        else:
            undetected_mm = radius_mm
    return detected_mm if detected_mm < 33 else np.inf


def generate_scanner_rows():
    for path in sorted(get_data_directory().glob("scanners/*/anat/*_T1w.nii.gz")):
        arguments, registered = preprocess_scan(path)
        job = partial(check_image, *arguments, space=DEFAULT_SPACE)
        failure = find_failure(arguments, registered)
        seconds = statistics.median(measure_cpu_seconds(job) for _ in range(3))
        yield path.parents[1].name, " x ".join(map(str, arguments[0].shape)), failure, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, default=12, help="alter this many, the oldest first")
    parser.add_argument("--acquisitions", type=Path, nargs="+", metavar="T1W", help="raw scans")
    arguments = parser.parse_args()
    if arguments.acquisitions:
        report_acquisitions(arguments.acquisitions)
        return
    count = arguments.people
    participants = pd.read_csv(get_data_directory() / "ixi/participants.tsv", sep="\t")[1::2]
    outcomes = defaultdict(list)
    radii_mm = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "altered.nii")
        for seed, name in enumerate(
            participants.sort_values("age", ascending=False).participant_id
        ):
            subject = Subject(name, seed)
            outcomes["Unchanged"].append(subject.find_failure_when_aligned(subject.voxels))
            if seed < count:
                for alteration, alter in ALTERATIONS.items():
                    subject.grid.make_image(alter(subject).astype(np.float32)).to_filename(path)
                    outcomes[alteration].append(find_failure(*preprocess_scan(path)))
                for kind in LESIONS:
                    radii_mm[kind].append(find_smallest_radius_mm(subject, kind))

    failure_counts = {
        alteration: Counter(filter(None, failures)) for alteration, failures in outcomes.items()
    }
    print_table(
        ["Form", "Scans", "Failed", "As"],
        (
            (alteration, len(outcomes[alteration]), failures.total(), dict(failures))
            for alteration, failures in failure_counts.items()
        ),
    )
    print_table(
        ["Lesion", "Smallest radius caught (mm): least", "Median", "Most"],
        (
            (kind, min(radii), statistics.median(radii), max(radii))
            for kind, radii in radii_mm.items()
        ),
    )
    print_table(["Scan", "Voxels", "Fault", "CPU seconds"], generate_scanner_rows())


if __name__ == "__main__":
    main()
