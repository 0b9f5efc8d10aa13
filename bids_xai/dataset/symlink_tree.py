"""A tree of symlinks to only the files that a run reads, and .bidsignore matching.

pybids and the validator traverse their whole input directory. On this tree, their run time depends
on the size of the selection, not of the dataset.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from bids_xai.core.modality import MODALITIES, T1W
from bids_xai.errors import NoInputError, NothingSelectedError
from bids_xai.files import get_file_state

CAPS_DIRECTORY = "t1_linear"
"""The directory of a session's T1w image in Clinica's CAPS layout."""
MAX_LISTED_IMAGES = 50


def get_participants_directory(root: Path) -> Path:
    """Return the parent of the `sub-` directories: `root`, or `root/subjects` in Clinica's CAPS."""
    is_caps = (root / "subjects").is_dir() and not any(root.glob("sub-*/"))
    return root / "subjects" if is_caps else root


def is_caps(root: Path) -> bool:
    """Return whether `root` is the subjects/ directory of a CAPS dataset."""
    return root.name == "subjects" and any(root.glob(f"sub-*/ses-*/{CAPS_DIRECTORY}"))


def get_dataset_root(root: Path) -> Path:
    """Return the directory of the dataset-level tables: `root`, or its parent in CAPS."""
    return root.parent if is_caps(root) and not (root / "participants.tsv").exists() else root


def list_participants(root: Path) -> list[str]:
    """Return the sorted names of the `sub-` directories in `root`."""
    try:
        with os.scandir(root) as entries:
            return sorted(
                entry.name for entry in entries if entry.name.startswith("sub-") and entry.is_dir()
            )
    except OSError as error:
        raise NoInputError(
            f"{root}: cannot read this directory ({error.strerror}). Give the BIDS dataset's root "
            "directory; in a container, mount it first."
        ) from error


def select_participants(root: Path, labels: Iterable[str]) -> list[str]:
    """Return the `sub-` directory names in `root` for `labels`, or all if `labels` is empty."""
    available = list_participants(root)
    requested = sorted({f"sub-{label.removeprefix('sub-')}" for label in labels})
    if missing := sorted(set(requested) - set(available)):
        raise NothingSelectedError(
            f"{root} has no {', '.join(missing)}. Check --participant-label against its directories"
            + (f", such as {available[0]}." if available else ".")
        )
    return requested or available


def list_sessions(participant_dir: Path) -> list[str]:
    """Return the sorted names of the `ses-` directories in `participant_dir`."""
    return sorted(path.name for path in participant_dir.glob("ses-*") if path.is_dir())


def list_top_level_files(root: Path) -> list[Path]:
    """Return the sorted files directly in `root`, except those whose name starts with `sub-`."""
    with os.scandir(root) as entries:
        names = [
            entry.name
            for entry in entries
            if not entry.name.startswith("sub-") and not entry.is_dir()
        ]
    return [root / name for name in sorted(names)]


def list_phenotype_files(root: Path) -> list[Path]:
    """Return the sorted files in the phenotype/ directory of the dataset at `root`."""
    return sorted(get_dataset_root(root).glob("phenotype/[!.]*.*"))


def get_image_directories(modality: str) -> tuple[str, ...]:
    """Return the names of the session subdirectories that can contain `modality` images."""
    return (MODALITIES[modality].datatype, *[CAPS_DIRECTORY] * (modality == T1W.suffix))


def find_image_files(visit_dir: Path, modalities: Iterable[str]) -> Iterator[Path]:
    """Yield the images of `modalities` in `visit_dir`, and the files with the same stems."""
    for modality in modalities:
        for directory in get_image_directories(modality):
            yield from sorted((visit_dir / directory).glob(f"[!.]*_{modality}.*"))


def find_participant_files(participant_dir: Path, modalities: Iterable[str]) -> Iterator[Path]:
    """Yield the images of `modalities` in `participant_dir`, with their sidecars and tables."""
    for visit_dir in [
        participant_dir,
        *(participant_dir / session for session in list_sessions(participant_dir)),
    ]:
        yield from sorted(path for path in visit_dir.glob("sub-*") if not path.is_dir())
        yield from find_image_files(visit_dir, modalities)


def create_symlink_tree(
    root: Path, participants: Iterable[str], modalities: list[str], destination: Path
) -> None:
    """Create `destination`, with symlinks to the files of `participants` and `modalities`.

    The top-level files of the dataset at `root` are linked too.
    """
    destination.mkdir()
    files = list_top_level_files(root)
    for participant in participants:
        files += find_participant_files(root / participant, modalities)
    for path in files:
        link = destination / path.relative_to(root)
        link.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            link.symlink_to(path)
        else:
            link.touch()  # a DataLad link without content is indexed, and fails only when read


def is_ignored(root: Path, name: str) -> bool:
    """Return whether `root/.bidsignore` matches the relative path `name`, by .gitignore rules."""
    path = root / ".bidsignore"
    return path.is_file() and _load_ignore_matcher(path, get_file_state(path))(name)


def describe_ignored_images(names: list[str], root: Path) -> str:
    """Return a warning that lists the ignored images at `names` in the dataset at `root`."""
    lines = sorted(names)[:MAX_LISTED_IMAGES]
    if omitted_count := len(names) - len(lines):
        lines.append(f"... and {omitted_count} more")
    header = f"These images are left out because {root / '.bidsignore'} lists them:"
    return "\n  ".join([header, *lines])


@lru_cache(maxsize=4)
def _load_ignore_matcher(path: Path, state: tuple[int, int, int]) -> Callable[[str], bool]:
    from pathspec import GitIgnoreSpec  # noqa: PLC0415 (most datasets have no such file)

    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return GitIgnoreSpec.from_lines(line.strip() for line in lines).match_file
