"""Select the preprocessor, template and network inputs of a run."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bids_xai.core.input_spec import OTHER_PIPELINES, InputSpec, Preprocessing
from bids_xai.core.modality import MODALITIES
from bids_xai.dataset.task_options import find_covariate
from bids_xai.errors import NoInputError, UsageError
from bids_xai.files import get_sidecar_path
from bids_xai.models.public_files import HIPPODEEP_FALLBACK, HIPPODEEP_WEIGHTS
from bids_xai.outputs.migration import read_format_1_input
from bids_xai.outputs.names import MAIN_INPUT, ScanFiles
from bids_xai.outputs.records import Check, InputInfo
from bids_xai.outputs.storage import read_record
from bids_xai.preprocess.fsl.installation import is_fsl_available, require_fsl
from bids_xai.settings import Settings
from bids_xai.space.template_cache import EMBEDDED_SPACE
from bids_xai.space.template_source import find_atlas_files, resolve_space
from bids_xai.workflows.planning.models import SelectedModel
from bids_xai.workflows.planning.space import choose_space

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScanPlan:
    """How the scans of one modality are preprocessed."""

    preprocessing: Preprocessing
    input: InputSpec
    """The input of the user's model, or of a model that this run would train."""
    main_input: InputSpec | None
    """The input that is named `desc-preproc` in this output directory."""
    extra_inputs: tuple[InputSpec, ...] = ()
    """The inputs of further models."""

    @property
    def inputs(self) -> dict[InputSpec, str]:
        """The `desc` entity of each input to create."""
        specs = (self.input, *self.extra_inputs)
        return {spec: MAIN_INPUT if spec == self.main_input else spec.label for spec in specs}

    def with_training_input(self, settings: Settings, source: SelectedModel | None) -> "ScanPlan":
        """Return a copy with the input to train on, regardless of existing outputs.

        Args:
            settings: Its `recipe` selects the intensity normalisation.
            source: The model to fine-tune, whose input is used, or None.
        """
        if source:
            return replace(self, input=source.card.input)
        return replace(
            self, input=_apply_intensity_rule(self.input, self.preprocessing.modality, settings)
        )

    def with_model_inputs(self, models: list[SelectedModel]) -> "ScanPlan":
        """Return a copy whose `extra_inputs` are the inputs of the `models` of this modality."""
        modality = self.preprocessing.modality
        return replace(
            self,
            extra_inputs=tuple(
                model.card.input for model in models if model.card.modality == modality
            ),
        )


def plan_preprocessing(modality: str, models: list[SelectedModel], settings: Settings) -> ScanPlan:
    """Plan the preprocessing of one modality.

    The order of precedence is: the user's models, the options, existing outputs, the defaults. If
    FSL or the template is unavailable, this fails once, before any scan is processed.

    Args:
        modality: The BIDS suffix of the scans.
        models: The run's models, of any modality.
        settings: The run's settings.

    Returns:
        The preprocessing options and the network inputs to create.

    Raises:
        UsageError: If the options conflict with a model, or the models with each other.
    """
    existing, existing_input = _read_existing_preprocessing(modality, settings.output_dir)
    space = choose_space(models, settings, existing_space=existing.space if existing else None)
    models = [model for model in models if model.card.modality == modality]
    requested, requested_input = _get_requested_options(modality, settings)
    if trained_models := [
        (model, model.card.preprocessing) for model in models if model.card.preprocessing
    ]:
        first_model, preprocessing = trained_models[0]
        spec = first_model.card.input
        for model, model_preprocessing in trained_models:
            advice = "Leave that option out."
            _require_matching_options(
                model,
                vars(model_preprocessing) | vars(model.card.input),
                requested | requested_input,
                "the options ask for",
                advice,
            )
            advice = "Give each model a separate output directory."
            _require_matching_options(
                model,
                vars(model_preprocessing),
                vars(preprocessing),
                f"{first_model.card.name} needs",
                advice,
            )
    else:
        # A preprocessor in OTHER_PIPELINES applies per scan; do not use it as the run's default.
        reuse_existing = existing and existing.preprocessor not in OTHER_PIPELINES
        options = (vars(existing) if reuse_existing else {}) | requested
        # The inputs of published models were validated with the "builtin" masks.
        default_preprocessor = "fsl" if is_fsl_available() and not models else "builtin"
        preprocessing = Preprocessing(
            modality, options.get("preprocessor", default_preprocessor), space
        )
        default_input = _apply_intensity_rule(
            MODALITIES[modality].default_input, modality, settings
        )
        is_standard_input = (
            existing_input and existing_input.field_of_view in MODALITIES[modality].fields_of_view
        )
        spec = replace(
            existing_input if existing_input and is_standard_input else default_input,
            **requested_input,
        )
    if not trained_models and spec.field_of_view not in MODALITIES[modality].fields_of_view:
        raise UsageError(
            f"--field-of-view {spec.field_of_view} is not for {modality} scans. Leave it out, or "
            "choose other scans with --modality."
        )
    if preprocessing.preprocessor == "fsl":
        require_fsl()
    if MODALITIES[modality].is_segmented and find_atlas_files(preprocessing.space):
        _fetch_hippodeep(preprocessing.space)
    # Reports show the main input, so it must be skull-stripped.
    main_input = existing_input or (spec if spec.is_stripped else None)
    return ScanPlan(preprocessing, spec, main_input).with_model_inputs(models)


def _fetch_hippodeep(space: str) -> None:
    """Download the weights, unless `space` is the embedded template, which never downloads."""
    try:
        if space != EMBEDDED_SPACE:
            HIPPODEEP_WEIGHTS.fetch_files()
        elif HIPPODEEP_WEIGHTS.list_missing():
            logger.warning("Run `bids_xai --fetch` for hippodeep's weights. %s", HIPPODEEP_FALLBACK)
    except NoInputError as error:
        logger.warning("%s %s", error, HIPPODEEP_FALLBACK)


def _apply_intensity_rule(spec: InputSpec, modality: str, settings: Settings) -> InputSpec:
    """Return `spec` with the default intensity rule, or the papers' rule for recipe "paper"."""
    default_spec = MODALITIES[modality].default_input
    if settings.recipe == "paper":
        default_spec = InputSpec(default_spec.field_of_view, default_spec.resolution_mm)
    elif (
        default_spec.intensity == "even"
        and find_covariate(settings.target_column, settings) == "age"
    ):
        # The contrast of grey and white matter falls with age, and revision 1 removes it.
        default_spec = replace(default_spec, revision=2)
    return replace(spec, intensity=default_spec.intensity, revision=default_spec.revision)


def _get_requested_options(
    modality: str, settings: Settings
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the explicitly set preprocessing options and input options."""

    def drop_unset(**options: object) -> dict[str, Any]:
        return {key: value for key, value in options.items() if value not in (None, "auto")}

    space = settings.template and resolve_space(settings.template)
    resolution_mm = settings.dwi_resolution if MODALITIES[modality].is_series else None
    return (
        drop_unset(preprocessor=settings.preprocessor, space=space),
        drop_unset(
            field_of_view=settings.field_of_view,
            resolution_mm=resolution_mm and float(resolution_mm),
        ),
    )


def _require_matching_options(
    model: SelectedModel,
    actual: dict[str, Any],
    expected: dict[str, Any],
    required_by: str,
    advice: str,
) -> None:
    """Raise UsageError if a value in `expected` differs from the model's `actual` value."""
    for key, value in expected.items():
        if actual[key] != value:
            raise UsageError(
                f"{model.directory} was trained with the {key.replace('_', ' ')} {actual[key]}, "
                f"but {required_by} {value}; its scores would not hold. {advice}"
            )


def _read_existing_preprocessing(
    modality: str, output_dir: Path
) -> tuple[Preprocessing | None, InputSpec | None]:
    """Return the preprocessing and main input of the first preprocessed scan in `output_dir`."""
    for participant_dir in output_dir.glob("sub-*/"):
        for files in ScanFiles.find_all(participant_dir):
            check = read_record(files.qc, Check) if files.modality == modality else None
            if check and check.has_images:
                for path in (
                    files.get_input_path(check.preprocessing.space),
                    files.get_input_path(None),
                ):
                    if info := read_record(get_sidecar_path(path), InputInfo):
                        return check.preprocessing, info.input or read_format_1_input(files)
    return None, None
