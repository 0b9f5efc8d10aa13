"""Writes a simulated cohort as a BIDS dataset. Requires no download."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, cast

from tqdm import tqdm

from bids_xai.core.modality import DWI, MODALITIES, T1W
from bids_xai.dataset.description import SIMULATOR
from bids_xai.errors import CannotWriteError
from bids_xai.files import read_json, write_atomically, write_json, write_text
from bids_xai.simulate.participants import SimulatedParticipant, sample_participants
from bids_xai.space.template_cache import EMBEDDED_SPACE

if TYPE_CHECKING:
    from bids_xai.simulate.dwi import DwiSimulator
    from bids_xai.simulate.t1w import T1wSimulator

GENERATED_BY = [{"Name": SIMULATOR}]
README = """\
Simulated heads, made by bids_xai. No scan is of a person, and no diagnosis is real.

The brain is the ICBM152 2009a template (copyright Louis Collins, McConnell Brain Imaging Centre,
Montreal Neurological Institute, McGill University). derivatives/simulation holds the region in
which the groups differ, for each modality.
"""
COLUMNS = {
    "age": {"Description": "Age, matched between the groups", "Units": "year"},
    "sex": {"Description": "Sex, matched likewise", "Levels": {"F": "female", "M": "male"}},
    "diagnosis": {
        "Description": "Simulated group",
        "Levels": {"AD": "Alzheimer's disease", "CN": "cognitively normal"},
    },
}


def simulate_cohort(
    bids_dir: Path, modalities: Sequence[str], *, participant_count: int, seed: int, workers: int
) -> None:
    """Write a simulated BIDS dataset in which half of the participants are patients.

    Args:
        bids_dir: The output directory. An earlier simulation in it is replaced.
        modalities: The BIDS suffixes of the scans to simulate.
        participant_count: The number of participants.
        seed: The random seed, which determines every scan.
        workers: The number of threads.

    Raises:
        CannotWriteError: If `bids_dir` contains anything other than a simulated cohort.
    """
    _check_replaceable(bids_dir)
    participants = sample_participants(participant_count, seed=seed)
    with write_atomically(bids_dir) as root:
        _write_metadata(root, participants)
        for modality in modalities:
            _write_scans(root, modality, participants, workers)


def get_ground_truth_mask_path(bids_dir: Path, modality: str) -> Path:
    """Return the path in `bids_dir` of the mask where the groups differ in `modality`."""
    return bids_dir / f"derivatives/simulation/space-{EMBEDDED_SPACE}_desc-{modality}_mask.nii.gz"


def _check_replaceable(bids_dir: Path) -> None:
    """Raise unless `bids_dir` is absent, empty or an earlier simulation."""
    if not bids_dir.exists() or not any(bids_dir.iterdir()):
        return
    description = bids_dir / "dataset_description.json"
    if not description.exists() or read_json(description).get("GeneratedBy") != GENERATED_BY:
        raise CannotWriteError(
            f"The directory {bids_dir} contains files that are not a simulated cohort. "
            "Choose another directory."
        )


def _write_metadata(root: Path, participants: Sequence[SimulatedParticipant]) -> None:
    """Write the dataset descriptions, the README and the participants table under `root`."""
    for directory, name, dataset_type in (
        (root, "Simulated cohort", "raw"),
        (root / "derivatives/simulation", "Planted regions", "derivative"),
    ):
        write_json(
            directory / "dataset_description.json",
            {
                "Name": name,
                "BIDSVersion": "1.10.0",
                "DatasetType": dataset_type,
                "GeneratedBy": GENERATED_BY,
            },
        )
    write_text(root / "README", README)
    write_json(root / "participants.json", COLUMNS)
    columns = ["participant_id", *COLUMNS]
    rows = [
        columns,
        *([str(getattr(participant, name)) for name in columns] for participant in participants),
    ]
    write_text(root / "participants.tsv", "".join("\t".join(row) + "\n" for row in rows))


def create_simulator(modality: str) -> "T1wSimulator | DwiSimulator":
    """Import and return the simulator for the BIDS suffix `modality`, and no other."""
    if modality == T1W.suffix:
        from bids_xai.simulate.t1w import T1wSimulator  # noqa: PLC0415

        return T1wSimulator()
    if modality == DWI.suffix:
        from bids_xai.simulate.dwi import DwiSimulator  # noqa: PLC0415

        return DwiSimulator()
    raise ValueError(f"No simulator exists for modality={modality!r}.")


def _write_scans(
    root: Path, modality: str, participants: Sequence[SimulatedParticipant], workers: int
) -> None:
    """Write the ground truth mask and each participant's scan of `modality` under `root`."""
    simulator = create_simulator(modality)
    simulator.ground_truth_mask.to_filename(get_ground_truth_mask_path(root, modality))

    def write_scan(participant: SimulatedParticipant) -> None:
        directory = root / participant.participant_id / MODALITIES[modality].datatype
        directory.mkdir(parents=True)
        stem = directory / f"{participant.participant_id}_{modality}"
        simulator.simulate_scan(participant).to_filename(f"{stem}.nii.gz")
        for extension in MODALITIES[modality].companion_extensions:
            cast("DwiSimulator", simulator).write_companion(stem.with_suffix(extension))

    # Threads are sufficient, because interpolation and compression release the GIL.
    with ThreadPoolExecutor(workers) as pool:
        scans = pool.map(write_scan, participants)
        list(tqdm(scans, f"Simulating {modality}", len(participants), unit="scan", disable=None))
