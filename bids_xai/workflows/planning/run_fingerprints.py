"""A cache key for a whole run, so that a rerun with nothing to do exits immediately.

Checking the individual steps requires pybids, the validator and a digest of every scan. A
successful run therefore records its own key, which uses file sizes and timestamps in place of
content. If that key does not match, the keys of the individual steps decide what is recomputed.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from bids_xai.core.modality import MODALITIES
from bids_xai.core.version import VERSION
from bids_xai.dataset.derivatives import find_reusable_files, list_derivatives_directories
from bids_xai.dataset.symlink_tree import (
    find_participant_files,
    get_dataset_root,
    list_phenotype_files,
    list_top_level_files,
)
from bids_xai.explain.methods import METHODS
from bids_xai.files import TEXT_SUFFIXES, compute_digest, compute_file_digest, get_file_state
from bids_xai.models.healthy_heads import OPTIONAL_GROUPS
from bids_xai.models.public_files import HIPPODEEP_WEIGHTS
from bids_xai.outputs.inventory import Inventory, get_group_state
from bids_xai.outputs.names import GROUP_DIRECTORIES, ParticipantFiles, get_group_report_path
from bids_xai.outputs.records import RunInfo
from bids_xai.outputs.steps import REVISIONS, Step, compute_step_key
from bids_xai.outputs.storage import write_record
from bids_xai.settings import Settings
from bids_xai.space.template_cache import list_cached_template_files
from bids_xai.workflows.planning.models import SelectedModel

IGNORED_SETTINGS = {
    *("output_dir", "participant_label", "overwrite", "reports_only"),
    *("nprocs", "mem_mb", "work_dir", "device", "use_plugin"),
}


@dataclass(frozen=True)
class RunFingerprint:
    """The record of a participant-level or group-level run."""

    path: Path
    info: RunInfo
    inputs: str
    """The digest of the inputs before the run, so that a change during the run is detected."""
    outputs: list[Path]
    """The output files and directories."""

    def is_up_to_date(self) -> bool:
        """Return whether the recorded key matches the current inputs and outputs."""
        return (
            self.path.exists()
            and Step(self.path, RunInfo, self._compute_key()).read_if_current() is not None
        )

    def write(self, *, complete: bool) -> None:
        """Write the settings, and if `complete` also the key that lets the next run be skipped."""
        write_record(self.path, self.info, key=self._compute_key() if complete else None)

    def _compute_key(self) -> str:
        # Hash text files by content: another run may redo a step without changing any file size.
        files = (
            file
            for path in self.outputs
            for file in ([path] if path.is_file() else path.rglob("*"))
        )
        contents = [
            (
                file.name,
                compute_file_digest(file) if file.suffix in TEXT_SUFFIXES else file.stat().st_size,
            )
            for file in sorted(files)
            if file.is_file() and file.name != self.path.name and not file.name.startswith(".")
        ]
        return compute_step_key("run", self.inputs, contents)


class RunFingerprinter:
    """Computes the fingerprints of a run with the given `settings` and `models`."""

    def __init__(self, settings: Settings, models: Iterable[SelectedModel]) -> None:
        self.bids_dir = settings.bids_dir
        self.output_dir = settings.output_dir
        options = {
            name: value for name, value in asdict(settings).items() if name not in IGNORED_SETTINGS
        }
        self.info = RunInfo(version=VERSION, settings=options)
        option_paths = [settings.bids_filter_file, settings.split_file, settings.pathology_mask]
        if settings.bids_database_dir:
            option_paths.append(settings.bids_database_dir / "layout_index.sqlite")
        self.derivatives_directories = list_derivatives_directories(settings)
        dataset_paths = [
            *list_top_level_files(get_dataset_root(self.bids_dir)),
            *list_phenotype_files(self.bids_dir),
        ]
        self.shared_digest = compute_digest(
            self.info,
            REVISIONS,
            [method.revision for method in METHODS.values()],
            _get_file_states(
                [*dataset_paths, *filter(None, option_paths), *list_cached_template_files()]
            ),
            HIPPODEEP_WEIGHTS.list_missing(),
            [group.files.list_missing() for group in OPTIONAL_GROUPS],
            [
                (
                    model.card,
                    [
                        references and references.digest
                        for references in (model.training, model.references)
                    ],
                )
                for model in models
            ],
        )

    def fingerprint_participant(self, participant_id: str) -> RunFingerprint:
        """Return the fingerprint of the participant-level run for `participant_id`."""
        files = ParticipantFiles(self.output_dir, participant_id)
        inputs = compute_digest(
            self._hash_inputs([participant_id]),
            self._output_model_digests,
            get_group_state(self.output_dir),
        )
        return RunFingerprint(files.run_record, self.info, inputs, [files.directory, files.report])

    def fingerprint_group(self, participants: list[str]) -> RunFingerprint:
        """Return the fingerprint of the group-level run over the IDs in `participants`."""
        participant_files = [ParticipantFiles(self.output_dir, name) for name in participants]
        outputs = [
            get_group_report_path(self.output_dir),
            *(self.output_dir / name for name in GROUP_DIRECTORIES),
        ]
        outputs += [path for files in participant_files for path in (files.directory, files.report)]
        path = self.output_dir / "group" / "run.json"
        return RunFingerprint(path, self.info, self._hash_inputs(participants), outputs)

    @cached_property
    def _output_model_digests(self) -> list[str]:
        """The digests in models/. Reports must drop the results of a deleted model."""
        return sorted(Inventory(self.output_dir, self.bids_dir).model_digests)

    def _hash_inputs(self, participants: Iterable[str]) -> str:
        return compute_digest(
            self.shared_digest,
            [
                _get_file_states(self._find_input_files(participant_id))
                for participant_id in participants
            ],
        )

    def _find_input_files(self, participant_id: str) -> Iterator[Path]:
        yield from find_participant_files(self.bids_dir / participant_id, MODALITIES)
        for directory in self.derivatives_directories:
            yield from find_reusable_files(directory / participant_id)


def _get_file_states(paths: Iterable[Path]) -> list[tuple[str, object]]:
    states: list[tuple[str, object]] = []
    for path in paths:
        states.append((path.name, None))  # A broken symlink still counts as a dataset file.
        with suppress(OSError):
            states[-1] = path.name, get_file_state(path)
    return states
