"""The path of every file in the output directory."""

import glob
from dataclasses import dataclass
from pathlib import Path

from bids_xai.core.modality import MODALITIES
from bids_xai.core.task import to_alphanumeric
from bids_xai.dataset.scans import Scan

GROUP_DIRECTORIES = ("group", "models", "references")
MAIN_INPUT = "preproc"
"""The `desc` of an output directory's first network input. Later inputs use their spec's label."""


def _format_desc_label(explainer: str) -> str:
    return explainer.replace("-", "")  # A BIDS label must be alphanumeric.


def _format_space_entity(space: str | None) -> str:
    return f"space-{space}_" if space else ""


@dataclass(frozen=True)
class ScanFiles:
    """The paths of one scan's derivatives. `space=None` selects the scan's space."""

    directory: Path
    stem: str
    modality: str
    source_space: str | None = None
    """The template space of the source image, if another pipeline resampled it."""

    @classmethod
    def from_scan(cls, scan: Scan, output_dir: Path) -> "ScanFiles":
        """Return the paths of the derivatives of `scan` in `output_dir`."""
        return cls(output_dir / scan.directory, scan.stem, scan.modality, scan.template_space)

    @classmethod
    def find_all(cls, participant_dir: Path) -> list["ScanFiles"]:
        """Return the paths of each scan that has a QC record in `participant_dir`."""
        scan_files = []
        for path in sorted(participant_dir.glob("**/sub-*_desc-qc_*.json")):
            stem, modality = path.stem.split("_desc-qc_")
            stem, _, source_space = stem.partition("_space-")
            scan_files.append(cls(path.parent, stem, modality, source_space or None))
        return scan_files

    def _build_path(self, name_suffix: str) -> Path:
        if self.source_space and not name_suffix.startswith(("space-", "from-")):
            # `res-` distinguishes an image on the scan's grid from one on the network's grid.
            is_on_source_grid = name_suffix.endswith(
                ("_heatmap.nii.gz", "_fov.nii.gz", "_dwi.nii.gz", "_dwimap.nii.gz", "_dseg.nii.gz")
            )
            # BIDS orders `seg` before `res`.
            if is_on_source_grid and name_suffix.startswith("seg-"):
                name_suffix = _format_space_entity(self.source_space) + name_suffix.replace(
                    "_", "_res-source_", 1
                )
            elif is_on_source_grid or name_suffix.startswith(
                ("desc-brain", "desc-margin", "desc-qc")
            ):
                name_suffix = (
                    _format_space_entity(self.source_space)
                    + "res-source_" * is_on_source_grid
                    + name_suffix
                )
        return self.directory / f"{self.stem}_{name_suffix}"

    def list_files(self, *, model: str | None = None) -> list[Path]:
        """Return this scan's existing files, or only those of `model`; never another run's."""
        prefixes = ("desc-", "from-", "model-", "seg-", "space-")
        paths = [
            path
            for prefix in prefixes
            for path in self.directory.glob(f"{glob.escape(self.stem)}_{prefix}*")
        ]
        return sorted(path for path in paths if model is None or f"_model-{model}_" in path.name)

    def list_explainer_files(self, model: str, explainer: str) -> list[Path]:
        """Return the existing files of `explainer` for `model`."""
        return [
            path
            for path in self.list_files(model=model)
            if f"_desc-{_format_desc_label(explainer)}_" in path.name
        ]

    @property
    def qc(self) -> Path:
        return self._build_path(f"desc-qc_{self.modality}.json")

    @property
    def mask(self) -> Path:
        return self._build_path("desc-brain_mask.nii.gz")

    @property
    def margin(self) -> Path:
        return self._build_path(f"desc-margin_{self._volume_suffix}.nii.gz")

    @property
    def motion(self) -> Path:
        return self._build_path("desc-motion_timeseries.tsv")

    @property
    def tensor_means(self) -> Path:
        return self._build_path("desc-tensor_means.tsv")

    def get_tensor_map_path(self, name: str, space: str | None) -> Path:
        """Return the path of the tensor map `name`, "fa" or "md", in `space`."""
        return self._build_path(f"{_format_space_entity(space)}desc-{name}_dwimap.nii.gz")

    @property
    def _volume_suffix(self) -> str:
        return MODALITIES[self.modality].volume_suffix

    def get_transform_path(self, space: str) -> Path:
        """Return the path of the affine transform from the scan to the template `space`."""
        return self._build_path(
            f"from-{self.source_space or self.modality}_to-{space}_mode-image_xfm.txt"
        )

    def get_warp_paths(self, space: str) -> tuple[Path, Path]:
        """Return the paths of the warp to the template `space` and of its inverse."""
        scan_space = self.modality if self.source_space in (None, space) else self.source_space
        directions = (scan_space, space), (space, scan_space)
        to_template, to_scan = (
            self._build_path(f"from-{source}_to-{target}_mode-image_xfm.h5")
            for source, target in directions
        )
        return to_template, to_scan

    @property
    def segmentation(self) -> Path:
        return self._build_path("seg-cerebra_dseg.nii.gz")

    def get_segmentation_path(self, space: str) -> Path:
        """Return the path of the segmentation, affinely aligned to `space` like the heatmaps."""
        return self._build_path(f"space-{space}_seg-cerebra_dseg.nii.gz")

    @property
    def label_names(self) -> Path:
        return self._build_path("seg-cerebra_dseg.tsv")

    @property
    def volumes(self) -> Path:
        return self._build_path("seg-cerebra_volumes.tsv")

    def get_anatomy_path(self, space: str) -> Path:
        """Return the path of the skull-stripped image in the template `space`."""
        return self._build_path(f"space-{space}_desc-brain_{self._volume_suffix}.nii.gz")

    def get_input_path(self, space: str | None, desc: str = MAIN_INPUT) -> Path:
        """Return the path of the network input in `space` with the label `desc`."""
        return self._build_path(f"{_format_space_entity(space)}desc-{desc}_{self.modality}.nii.gz")

    def get_prediction_path(self, model: str) -> Path:
        """Return the path of the prediction record of `model`."""
        return self._build_path(f"model-{model}_prediction.json")

    def list_prediction_paths(self) -> list[Path]:
        """Return the existing prediction records of all models."""
        return [path for path in self.list_files() if path.name.endswith("_prediction.json")]

    def get_field_of_view_path(self, model: str, explainer: str | None, space: str | None) -> Path:
        """Return the path of the field-of-view mask of `model` and `explainer` in `space`.

        `explainer=None` selects the union of the masks of all explainers.
        """
        desc = f"desc-{_format_desc_label(explainer)}_" if explainer else ""
        return self._build_path(f"{_format_space_entity(space)}model-{model}_{desc}fov.nii.gz")

    def get_heatmap_path(self, model: str, explainer: str, space: str | None) -> Path:
        """Return the path of the heatmap of `model` and `explainer` in `space`."""
        return self._build_path(
            f"{_format_space_entity(space)}model-{model}_desc-{_format_desc_label(explainer)}_heatmap.nii.gz"
        )

    def get_standard_error_path(self, model: str, explainer: str, space: str) -> Path:
        """Return the path of the standard error map of `model` and `explainer` in `space`."""
        return self._build_path(
            f"space-{space}_model-{model}_desc-{_format_desc_label(explainer)}_stderr.nii.gz"
        )

    def get_log_odds_path(self, model: str, explainer: str, space: str) -> Path:
        """Return the path of the log-odds map of `model` and `explainer` in `space`."""
        return self._build_path(
            f"space-{space}_model-{model}_desc-{_format_desc_label(explainer)}_logodds.nii.gz"
        )

    def get_regions_path(self, model: str, explainer: str) -> Path:
        """Return the path of the region table of `model` and `explainer`."""
        return self._build_path(f"model-{model}_desc-{_format_desc_label(explainer)}_regions.tsv")


@dataclass(frozen=True)
class ParticipantFiles:
    """The paths of one participant's outputs."""

    output_dir: Path
    participant_id: str

    @property
    def directory(self) -> Path:
        return self.output_dir / self.participant_id

    @classmethod
    def find_all(cls, output_dir: Path) -> list["ParticipantFiles"]:
        """Return the paths of each participant who has a directory in `output_dir`."""
        return [cls(output_dir, directory.name) for directory in sorted(output_dir.glob("sub-*/"))]

    @property
    def report(self) -> Path:
        return self.output_dir / f"{self.participant_id}.html"

    @property
    def run_record(self) -> Path:
        """The record of the last participant-level run's settings."""
        return self.directory / "log" / "run.json"

    @property
    def report_record(self) -> Path:
        return self.directory / "log" / "page.json"

    @property
    def figures(self) -> Path:
        return self.directory / "figures"

    def list_scans(self) -> list[ScanFiles]:
        """Return the paths of each of the participant's scans that has a QC record."""
        return ScanFiles.find_all(self.directory)


@dataclass(frozen=True)
class GroupFiles:
    """The paths of one model's group-level outputs."""

    output_dir: Path
    model: str

    @classmethod
    def find_all(cls, output_dir: Path) -> list["GroupFiles"]:
        """Return the paths of each model that has a metrics record in `output_dir`."""
        names = (path.name.split("_")[0] for path in output_dir.glob("group/model-*_metrics.json"))
        return [cls(output_dir, name.removeprefix("model-")) for name in sorted(names)]

    def get_table_path(self, name: str) -> Path:
        """Return the path of the model's table with the suffix `name`."""
        return self.output_dir / "group" / f"model-{self.model}_{name}.tsv"

    @property
    def metrics(self) -> Path:
        return self.output_dir / "group" / f"model-{self.model}_metrics.json"

    @property
    def model_dir(self) -> Path:
        return self.output_dir / "models" / self.model

    @property
    def references_dir(self) -> Path:
        return self.output_dir / "references" / self.model

    @property
    def checkpoints(self) -> Path:
        return self.output_dir / f".checkpoints-{self.model}"

    def get_mean_map_path(
        self, explainer: str, diagnosis: str, space: str, suffix: str = "heatmap"
    ) -> Path:
        """Return the path of the mean map of `explainer` for `diagnosis` in `space`."""
        desc = _format_desc_label(explainer) + to_alphanumeric(diagnosis)
        return (
            self.output_dir / f"group/model-{self.model}_space-{space}_desc-{desc}_{suffix}.nii.gz"
        )

    def get_regions_path(self, explainer: str, diagnosis: str) -> Path:
        """Return the path of the region table of `explainer` for the class `diagnosis`."""
        return self.get_table_path(
            f"desc-{_format_desc_label(explainer)}{to_alphanumeric(diagnosis)}_regions"
        )

    def get_region_tests_path(self, explainer: str) -> Path:
        """Return the path of the table of per-region class comparisons for `explainer`."""
        return self.get_table_path(f"desc-{_format_desc_label(explainer)}_regiontests")

    def get_statistic_map_path(self, explainer: str, statistic: str, space: str) -> Path:
        """Return the path of a statistical map of `explainer` in `space`.

        `statistic` is "t", or "p" for the corrected p-values.
        """
        desc = _format_desc_label(explainer)
        name = f"model-{self.model}_space-{space}_stat-{statistic}_desc-{desc}_statmap"
        return self.output_dir / "group" / f"{name}.nii.gz"

    def list_files(self) -> list[Path]:
        """Return the model's existing files in group/."""
        return sorted(self.output_dir.glob(f"group/model-{self.model}_*"))


def get_healthy_references_directory(output_dir: Path) -> Path:
    """Return the directory of the preprocessed healthy references in `output_dir`.

    It cannot collide with a model's directory, because model names have no hyphen.
    """
    return output_dir / "references" / "public-heads"


def get_source_record_path(output_dir: Path) -> Path:
    """Return the path of the record that identifies the dataset of `output_dir`."""
    return output_dir / "log" / "source.json"


def get_stale_directory(output_dir: Path) -> Path:
    """Return the directory of `output_dir` to which stale evaluations are moved."""
    return output_dir / "stale"


def get_group_report_path(output_dir: Path) -> Path:
    """Return the path of the group report in `output_dir`."""
    return output_dir / "group.html"


def get_controls_table_path(output_dir: Path) -> Path:
    """Return the path in `output_dir` of the controls' volumes, which participant reports use."""
    return output_dir / "group" / "controls.tsv"


def get_cohort_table_path(output_dir: Path, name: str) -> Path:
    """Return the path in `output_dir` of the all-model table `name`, e.g. "scans" or "evidence"."""
    return output_dir / "group" / f"{name}.tsv"


def get_comparison_table_path(output_dir: Path) -> Path:
    """Return the path of the model comparison table in `output_dir`."""
    return output_dir / "group" / "comparison.tsv"


def get_runners_up_path(models_dir: Path) -> Path:
    """Return the path in `models_dir` of the file that maps each runner-up to the best model."""
    return models_dir / "runners-up.json"
