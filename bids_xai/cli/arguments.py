"""Converting parsed arguments to validated settings."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from bids_xai.cli.parser import LEVEL_SYNONYMS, LEVELS
from bids_xai.dataset.derivatives import find_derivatives_root
from bids_xai.dataset.symlink_tree import get_participants_directory
from bids_xai.errors import CannotWriteError, NoInputError, UnknownLevelError, UsageError
from bids_xai.models.card import NAME_PATTERN
from bids_xai.models.published import parse_model_source
from bids_xai.settings import NO_EXPLAINER, Settings

INPUT_OPTIONS = (
    "bids_filter_file",
    "model",
    "pathology_mask",
    "references",
    "split_file",
    "use_plugin",
)


def build_settings(arguments: dict[str, Any]) -> Settings:
    """Return validated settings from the parser's `arguments`, or raise a UserError."""
    directories = [arguments.get(name) for name in ("bids_dir", "output_dir")]
    roots = [get_participants_directory(Path(path).expanduser()) for path in directories if path]
    values = {name: _normalise_argument(name, value, roots) for name, value in arguments.items()}
    if demo_directory := values.pop("demo", None):
        if values["bids_dir"]:
            raise UsageError("--demo makes its own dataset: give it the output directory alone.")
        simulated_dataset = demo_directory / "sourcedata" / "simulated"
        values |= {
            "bids_dir": simulated_dataset,
            "output_dir": demo_directory,
            "analysis_level": "demo",
        }
    elif values["analysis_level"] is None:
        raise UsageError(
            "Give a BIDS directory, an output directory and participant or group, before options "
            "that take several values. See bids_xai --help, or try bids_xai --demo OUT."
        )
    elif values["analysis_level"] not in LEVELS:
        raise UnknownLevelError(
            f"The analysis level is participant or group; got {values['analysis_level']!r}."
        )
    settings = Settings(**values)
    _check_options(settings)
    _check_paths(settings)
    return replace(settings, bids_dir=get_participants_directory(settings.bids_dir))


def _normalise_argument(name: str, value: Any, roots: list[Path]) -> Any:
    if isinstance(value, Path):
        return value.expanduser().resolve()
    if name in ("model", "fine_tune"):
        return parse_model_source(value)
    if name == "analysis_level":
        return LEVEL_SYNONYMS.get(value, value)
    if name == "derivatives":
        value = [
            find_derivatives_root(_strip_name_prefix(path).expanduser().resolve()) for path in value
        ]
    if name == "class_names":
        return tuple(value)
    if name == "classes":
        # Not deduplicated: the task rejects a repeated class, which is likely a typing error.
        is_comma_list = len(value) == 1 and "=" not in value[0]
        names = value[0].split(",") if is_comma_list else value
        return tuple(filter(None, (text.strip(", ") for text in names)))
    if name in ("participant_label", "session_label"):
        value = [label for text in value for label in _parse_labels(text, name, roots)]
        if not value:  # an unset shell variable must not select all participants
            raise UsageError(f"--{name.replace('_', '-')} is empty.")
    return tuple(dict.fromkeys(value)) if isinstance(value, list) else value


def _strip_name_prefix(path: Path) -> Path:
    """Strip NAME= from fMRIPrep's NAME=DIR syntax. The pipeline is detected from its files."""
    return path if path.exists() else Path(re.sub(r"^[\w.-]+=", "", str(path)))


def _is_existing_label(text: str, option: str, roots: list[Path]) -> bool:
    """Return whether `text` is the label of a participant or session under one of `roots`."""
    pattern = f"sub-{text}/" if option == "participant_label" else f"sub-*/ses-{text}/"
    return text.isalnum() and any(any(root.glob(pattern)) for root in roots)


def _parse_labels(text: str, option: str, roots: list[Path]) -> list[str]:
    """Parse a comma- or space-separated list, a path such as BIDS/sub-01/, or a file of labels."""
    path = Path(text).expanduser() if text.startswith("~/") else Path(text)
    # A label takes precedence over a file of the same name, such as a job's log.
    is_label = re.fullmatch(r"\d+|(sub|ses)-[^./]+", text)
    is_file = os.access(path, os.R_OK) and not path.is_dir()
    if is_file and not (is_label or _is_existing_label(text, option, roots)):
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        text = re.sub(r"\A\s*(participant|session)_id\b", "", text)
    words = [word.strip("\"'").rstrip("/") for word in re.split(r"[,\s]+", text)]
    labels = [re.sub(r".*/(?=(sub|ses)-[^./]+$)", "", word) for word in words if word]
    if invalid_path := next((label for label in labels if "/" in label), None):
        raise NoInputError(
            f"{invalid_path}: not found, or not readable. --{option.replace('_', '-')} takes "
            "labels, or a file with one on each line."
        )
    return labels


def _check_options(settings: Settings) -> None:
    if settings.model_name is not None and not NAME_PATTERN.fullmatch(settings.model_name):
        raise UsageError(
            "--model-name goes into BIDS file names, so it has up to 64 letters and digits and "
            f"nothing else; got {settings.model_name!r}."
        )
    if (settings.patch_stride or 0) > settings.patch_size:
        raise UsageError(
            f"--patch-stride is at most --patch-size ({settings.patch_size:g}), or some voxels "
            f"would not be tested; got {settings.patch_stride:g}."
        )
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", settings.device):
        raise UsageError(f"--device is auto, cpu, cuda or cuda:N; got {settings.device!r}.")
    if NO_EXPLAINER in settings.explainer and len(settings.explainer) > 1:
        raise UsageError("--explainer none means no maps: give it alone, or leave it out.")
    if settings.split_file and (settings.folds or settings.leave_one_site_out):
        raise UsageError(
            "--split-file fixes the folds: leave out --folds and --leave-one-site-out."
        )
    from_scratch = settings.architecture or settings.channels or settings.recipe != "default"
    if settings.fine_tune and (settings.model or from_scratch or settings.fine_tune == "none"):
        raise UsageError(
            "--fine-tune takes a model, whose network it keeps: leave out --model, --architecture, "
            "--channels and --recipe."
        )
    names_two_classes = settings.ad_labels or settings.cn_labels or settings.class_names
    if sum(map(bool, (names_two_classes, settings.classes, settings.target_column))) > 1:
        raise UsageError(
            "Give only one of --target-column, --classes, and the options for two classes "
            "(--ad-labels, --cn-labels, --class-names)."
        )
    if settings.tune_layers and not settings.fine_tune:
        raise UsageError("--tune-layers needs --fine-tune MODEL.")
    if settings.leave_one_site_out and settings.folds == 1:
        raise UsageError("--leave-one-site-out needs two folds or more: leave out --folds 1.")


def _check_paths(settings: Settings) -> None:
    bids_dir = settings.bids_dir
    if settings.analysis_level in LEVELS and not bids_dir.is_dir():
        raise NoInputError(
            f"{bids_dir}: no such directory. In a container, mount the dataset first."
        )
    for name in INPUT_OPTIONS:
        if isinstance(path := getattr(settings, name), Path) and not path.exists():
            raise NoInputError(f"{path}: not found. Check --{name.replace('_', '-')}.")
    for directory in filter(None, (settings.output_dir, settings.work_dir)):
        existing_ancestor = next(
            path for path in (directory, *directory.parents) if os.path.lexists(path)
        )
        relative_parts = (
            directory.relative_to(bids_dir).parts if directory.is_relative_to(bids_dir) else None
        )
        if relative_parts is not None and (
            not relative_parts or relative_parts[0].startswith(("sub-", "subjects"))
        ):
            raise UsageError(
                f"{directory} is part of the input dataset, and raw data is never written to. "
                f"Use a separate directory, such as {bids_dir / 'derivatives' / 'bids_xai'}."
            )
        if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)):
            raise CannotWriteError(
                f"Cannot write to {directory}: {existing_ancestor} is not a writable directory. "
                "Choose another; in a container, mount one that your user id may write to."
            )
