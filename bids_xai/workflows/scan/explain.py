"""Compute the heatmaps and region tables of one scan with one model."""

from msgspec.structs import asdict, replace

from bids_xai.execution.context import Context
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.methods import METHODS, Method
from bids_xai.explain.paired_ensemble import pair_folds_with_references
from bids_xai.files import compute_digest, get_sidecar_path
from bids_xai.models.card import ModelCard
from bids_xai.models.healthy_heads import IXI_CREDIT
from bids_xai.models.published import find_published
from bids_xai.outputs.records import MapInfo, ModelInfo
from bids_xai.outputs.steps import Step, compute_step_key
from bids_xai.settings import Settings
from bids_xai.space.template_source import find_atlas_files
from bids_xai.workflows.planning.explainers import choose_explainers, uses_references
from bids_xai.workflows.planning.models import SelectedModel
from bids_xai.workflows.scan.evidence_norms import choose_norm_age
from bids_xai.workflows.scan.job import KeyedPrediction, PreprocessedScan
from bids_xai.workflows.scan.map_files import InputSpace, write_map, write_model_field_of_view
from bids_xai.workflows.scan.model_cache import get_cached_model, get_covariate_tensor
from bids_xai.workflows.scan.references import (
    ReferenceSample,
    compute_reference_digest,
    describe_missing_references,
    sample_references,
)

NO_ATLAS_MESSAGE = (
    "No Region Swap Test: it needs the CerebrA atlas and an ICBM 2009 template. Get the atlas with "
    "`bids_xai --fetch`."
)


def explain_scan(
    scan: PreprocessedScan, model: SelectedModel, scored: KeyedPrediction, context: Context
) -> list[str]:
    """Compute and write the heatmaps of a scan that are missing or stale.

    Args:
        scan: The preprocessed scan.
        model: The model to explain.
        scored: The model's prediction for `scan`, with its cache key.
        context: The run's settings, device and threads.

    Returns:
        A message for each heatmap that cannot be computed.
    """
    card = model.card
    settings = context.settings
    pending_steps = {}
    explainer_names = choose_explainers(card, settings)
    match_target = scan.anchor or scan.scan.phenotype.site
    if (first_visit := scan.first_visit) and uses_references(explainer_names):
        explainer_names += tuple(
            explainer_name
            for explainer_name, method in METHODS.items()
            if method.against_first_visit
        )
    for explainer_name in explainer_names:
        method = METHODS[explainer_name]
        upstream_keys = [scored.key, scan.segmentation_key]
        if first_visit and method.against_first_visit:
            upstream_keys += [
                first_visit.inputs[card.input].key,
                str(first_visit.scan.phenotype.covariates),
            ]
        key = compute_step_key(
            "explain",
            method.revision,
            describe_map(method, card, settings),
            (compute_reference_digest(scan, model, settings), match_target)
            if method.needs_references
            else None,
            upstream_keys=upstream_keys,
            input_paths=find_atlas_files(scan.space),
        )
        step = Step(
            get_sidecar_path(scan.files.get_heatmap_path(card.name, explainer_name, scan.space)),
            MapInfo,
            key,
        )
        if not step.read_if_current():
            pending_steps[explainer_name] = step
    messages = _compute_maps(pending_steps, scan, model, scored, context) if pending_steps else []
    write_model_field_of_view(scan, card)
    return messages


def _compute_maps(
    steps: dict[str, Step[MapInfo]],
    scan: PreprocessedScan,
    model: SelectedModel,
    keyed_prediction: KeyedPrediction,
    context: Context,
) -> list[str]:
    """Run `steps`, which are keyed by explainer name. Return a message for each skipped one."""
    card = model.card
    settings = context.settings
    fold = keyed_prediction.prediction.fold
    cached_model = get_cached_model(model, context.device)
    input_space = InputSpace(scan, card.input)
    image = cached_model.read_scaled_input(scan, fold)[0]
    explainer = cached_model.get_explainer(fold, input_space.grid, context)
    messages = []
    sample = None
    for explainer_name, step in steps.items():
        info = describe_map(METHODS[explainer_name], card, settings)
        references = []
        regions = input_space.atlas_regions if METHODS[explainer_name].by_region else None
        if METHODS[explainer_name].by_region and regions is None:
            messages.append(NO_ATLAS_MESSAGE)
            continue
        if METHODS[explainer_name].needs_references:
            sample = sample or sample_references(scan, keyed_prediction.prediction, model, context)
            if not (references := sample.references):
                # Keep an existing heatmap: it belongs to the same prediction, and its sidecar
                # records which references were used.
                messages.append(describe_missing_references(model, sample))
                continue
            info = _add_reference_metadata(info, sample, card, settings)
            info = replace(info, norm_age=choose_norm_age(scan, card, info, sample))
        elif METHODS[explainer_name].against_first_visit and (first_visit := scan.first_visit):
            references = [
                Reference(
                    None,
                    cached_model.read_scaled_input(first_visit, fold)[0],
                    get_covariate_tensor(first_visit),
                )
            ]
            info = _add_healthy_limit(
                replace(info, reference_scan=first_visit.scan.name), card, settings
            )
        step.discard(scan.files.list_explainer_files(card.name, explainer_name))
        heatmap = explainer.explain(
            explainer_name, image, get_covariate_tensor(scan), references, regions
        )
        step.finish(*write_map(heatmap, info, keyed_prediction.prediction, input_space, context))
    return messages


def describe_map(method: Method, card: ModelCard, settings: Settings) -> MapInfo:
    """Return the sidecar fields that `method`, `card` and `settings` determine for a heatmap."""
    task = card.task
    # For a regression task, the predicted quantity replaces the log-odds.
    units = settings.heatmap_scale if method.by_patch else method.units
    if task.unit and units != "arbitrary":
        units = task.unit
    info = MapInfo(
        **asdict(ModelInfo.from_card(card)),
        explainer=method.name,
        description=f"Positive is {task.evidence_meaning}. Zero outside the field-of-view mask "
        "means not seen.",
        units=units,
    )
    if not method.by_patch:
        return info
    if method.by_region:
        region_note = " Each voxel holds the evidence of its whole region."
        return replace(info, scale=units, description=info.description + region_note)
    patch_size = settings.patch_size
    patch_stride = settings.patch_step
    if method.refines:
        refinement_note = " The mean over each patch is that patch's value in the Swap Test."
        info = replace(info, description=info.description + refinement_note)
        patch_stride = patch_size
    return replace(info, patch_size=patch_size, patch_stride=patch_stride, scale=units)


def _add_reference_metadata(
    info: MapInfo, sample: ReferenceSample, card: ModelCard, settings: Settings
) -> MapInfo:
    """Return `info` with the fields that describe the references in `sample`."""
    info = replace(
        info,
        reference_kind=sample.kind,
        reference_class=sample.class_name,
        reference_count=len(sample.references),
        reference_draw=settings.reference_draw,
        reference_set=compute_digest(sorted(str(reference.key) for reference in sample.references))[
            :12
        ],
    )
    info = _add_healthy_limit(info, card, settings)
    if sample.healthy_group is None:
        return info
    pairs = pair_folds_with_references(card.folds, len(sample.names)) if card.pairs_folds else []
    trials = [(fold + 1, sample.names[reference_index]) for fold, reference_index in pairs]
    return replace(
        info,
        reference_group=sample.healthy_group.name,
        reference_heads=sample.names,
        reference_credit=IXI_CREDIT,
        trials=trials or None,
    )


def _add_healthy_limit(info: MapInfo, card: ModelCard, settings: Settings) -> MapInfo:
    """Return `info` with `healthy_log_odds` set, if `card` is a published model."""
    published = find_published(card.published)
    if published is None:
        return info
    by_region = METHODS[info.explainer].by_region
    limit = published.get_healthy_limit(settings.patch_size, by_region=by_region)
    return replace(info, healthy_log_odds=limit)
