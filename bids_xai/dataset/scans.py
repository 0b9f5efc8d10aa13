"""A raw scan, and the phenotype of its participant at that visit."""

from dataclasses import dataclass, field
from pathlib import Path

from bids_xai.core.modality import MODALITIES, T1W
from bids_xai.dataset.symlink_tree import CAPS_DIRECTORY
from bids_xai.errors import BadDataError, SkippedScanError
from bids_xai.files import compute_digest, compute_file_digest, require_content

DERIVATIVE_ENTITIES = ("space-", "cohort-", "res-", "den-", "desc-")


@dataclass(frozen=True)
class ValueSource:
    path: Path
    line: int
    """The line number in the file, from 1."""
    column: str
    """The name as the header spells it."""
    cell: str
    method: str
    """How the row was joined to the scan, or why its value counts as missing."""


@dataclass(frozen=True)
class Phenotype:
    age: float | None = None
    """In years."""
    sex: str | None = None
    """F or M."""
    diagnosis: str | None = None
    """The name of one of the task's classes, or any other value as the table spells it."""
    label: int | None = None
    """The index of the diagnosis in the task's classes; None for any other diagnosis."""
    site: str | None = None
    converts: bool = False
    """Whether the participant's diagnosis differs between visits."""
    unreadable: tuple[str, ...] = ()
    """An error message for each age or sex cell that cannot be parsed."""
    value: float | None = None
    """The target of a regression task. If it is set, `label` is 0."""
    days: float | None = None
    """The time of this visit, in days since the participant's first session."""
    visit: int | None = None
    """The chronological index among the participant's sessions; None if the order is unknown."""
    diagnosis_source: ValueSource | None = field(default=None, compare=False)
    age_source: ValueSource | None = field(default=None, compare=False)

    @property
    def labelled(self) -> bool:
        return self.label is not None

    @property
    def covariates(self) -> dict[str, float]:
        """The age and sex as network inputs; NaN where unknown."""
        return {
            "age": float("nan") if self.age is None else self.age,
            "sex": float("nan") if self.sex is None else float(self.sex == "M"),
        }


@dataclass(frozen=True)
class PriorAlignment:
    """A scan's brain mask and transforms to a template, as computed by another pipeline."""

    preprocessor: str
    """One of `core.input_spec.OTHER_PIPELINES`."""
    space: str
    to_template: Path | None = None
    """An ITK transform; None if the image itself lies in `space`."""
    mask: Path | None = None
    to_reference: Path | None = None
    """The transform from this scan to the average that `mask` and `to_template` refer to."""


@dataclass(frozen=True)
class Scan:
    root: Path
    name: str
    """The path within the dataset, with forward slashes."""
    participant_id: str
    session_id: str | None
    modality: str
    companions: tuple[Path | None, ...] = ()
    """A file for each of its modality's `companions`; None where none applies."""
    phenotype: Phenotype = Phenotype()
    error: str | None = None
    """Why the scan is invalid, if that follows from its file name."""
    skip_reason: str | None = None
    """Why a valid scan is skipped."""
    parts: tuple["Scan", ...] = ()
    """The remaining parts of a multipart series."""
    prior: PriorAlignment | None = None
    source_sessions: tuple[str | None, ...] = ()
    """For another pipeline's image: the session of each raw scan that it was computed from."""

    @property
    def path(self) -> Path:
        return self.root / self.name

    @property
    def stem(self) -> str:
        """The entities that derivatives keep. Another pipeline's space and desc are dropped."""
        entities = (entity for entity in self.path.name.split("_")[:-1] if entity != self.modality)
        return "_".join(entity for entity in entities if not entity.startswith(DERIVATIVE_ENTITIES))

    @property
    def directory(self) -> Path:
        """The directory of the scan's derivatives, relative to the output directory."""
        directory = Path(self.name).parent
        return directory.with_name(T1W.datatype) if directory.name == CAPS_DIRECTORY else directory

    def get_entity(self, key: str) -> str | None:
        """Return the label of the entity `key` in the file name ("AP" for "dir"), or None."""
        pairs = (word.partition("-") for word in self.path.name.split("_")[:-1])
        return next((label for name, _, label in pairs if name == key), None)

    @property
    def template_space(self) -> str | None:
        """The MNI space to which another pipeline resampled the image, if any."""
        space = self.get_entity("space")
        return space if space and space.startswith("MNI") else None

    @property
    def is_corrected(self) -> bool:
        """Whether another pipeline, such as QSIPrep, has preprocessed this series."""
        return "_desc-preproc_" in self.path.name

    def describe_average(self) -> str | None:
        """Return a sentence that names the sessions, if the image averages two or more."""
        sessions = [session or "no session" for session in dict.fromkeys(self.source_sessions)]
        if len(sessions) < 2:
            return None
        return f"The image is an average of {', '.join(sessions)}, and shows no single visit."

    def list_files(self) -> list[Path]:
        """Return the paths of the image and its companions, followed by those of each part.

        Raises:
            SkippedScanError: If `skip_reason` is set.
            BadDataError: If `error` is set, or a file is missing.
        """
        if self.skip_reason:
            raise SkippedScanError(f"{self.path}: skipped. {self.skip_reason}")
        if self.error:
            raise BadDataError(f"{self.path}: {self.error}")
        if None in self.companions:
            extensions = MODALITIES[self.modality].companion_extensions
            raise BadDataError(
                f"{self.path}: no {' and '.join(extensions)} files apply to this series. Put them "
                "beside it under the same name, or at the dataset's top as "
                f"{' and '.join(self.modality + extension for extension in extensions)}."
            )
        files = [self.path, *filter(None, self.companions)]
        for path in files:
            require_content(path)
        return files + [path for part in self.parts for path in part.list_files()]

    def compute_content_digest(self) -> str:
        """Return a digest of the raw files' bytes, so that copying a dataset keeps caches valid."""
        files = self.list_files()
        prior = self.prior
        if prior and prior.to_template:
            # Hash the mask instead of the transform, which includes an unused 100 MB warp.
            require_content(reused_path := prior.mask or prior.to_template)
            files.append(reused_path)
        try:
            return compute_digest([compute_file_digest(path) for path in files])
        except OSError as error:
            raise BadDataError(f"{error.filename}: cannot be read ({error.strerror}).") from error
