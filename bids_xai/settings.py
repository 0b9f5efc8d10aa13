"""The options of a run. The field defaults are the command-line defaults."""

from dataclasses import dataclass
from pathlib import Path

NO_MODEL = NO_EXPLAINER = "none"
ALL_LAYERS = 1000


@dataclass(frozen=True, kw_only=True)
class Settings:
    bids_dir: Path
    output_dir: Path
    analysis_level: str

    participant_label: tuple[str, ...] = ()
    session_label: tuple[str, ...] = ()
    modality: tuple[str, ...] = ()
    bids_filter_file: Path | None = None
    bids_database_dir: Path | None = None
    derivatives: tuple[Path, ...] = ()
    skip_bids_validator: bool = False

    diagnosis_column: str | None = None
    age_column: str | None = None
    ad_labels: tuple[str, ...] = ()
    cn_labels: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    """Each is NAME, or NAME=VALUE,VALUE."""
    target_column: str | None = None
    female_labels: tuple[str, ...] = ()
    male_labels: tuple[str, ...] = ()

    preprocessor: str = "auto"
    template: str | None = None
    field_of_view: str | None = None
    dwi_resolution: float | None = None
    skip_motion_correction: bool = False
    include_qc_failures: bool = False

    model: Path | str | None = None
    """A directory, the name of a published model, or "none"."""
    architecture: tuple[str, ...] = ()
    model_name: str | None = None
    fine_tune: Path | str | None = None
    """A model directory, or the name of a published model."""
    tune_layers: int = 0
    recipe: str = "default"
    epochs: int | None = None
    folds: int | None = None
    leave_one_site_out: bool = False
    split_file: Path | None = None
    slice_plane: str = "sagittal"
    slice_step: int = 5
    width: float = 1.0
    channels: tuple[int, ...] = ()
    random_seed: int = 0
    overwrite: bool = False

    explainer: tuple[str, ...] = ()
    target_class: str | None = None
    patch_size: float = 20.0
    patch_stride: float | None = None
    n_references: int = 5
    references: Path | None = None
    reference_draw: str = "matched"
    heatmap_scale: str = "probability"
    quality_scans: int | None = None
    pathology_mask: Path | None = None

    nprocs: int | None = None
    mem_mb: int | None = None
    work_dir: Path | None = None
    device: str = "auto"
    use_plugin: Path | None = None
    reports_only: bool = False

    @property
    def patch_step(self) -> float:
        """The stride in mm: `patch_stride`, or `patch_size` if that is not set."""
        return self.patch_stride or self.patch_size
