"""Generates a model's methods paragraph in the group report, from its recorded settings."""

from typing import Any

from bids_xai.core.modality import MODALITIES
from bids_xai.evaluation.confounds import SIGNIFICANCE_LEVEL
from bids_xai.evaluation.map_assessment import MIN_SCAN_COUNT
from bids_xai.evaluation.scorers import create_scorer
from bids_xai.explain.methods import METHODS, MIN_PATCH_SIZE_MM
from bids_xai.models.card import ModelCard, Provenance
from bids_xai.models.publication import Published
from bids_xai.outputs.records import Evaluation, MapOptions
from bids_xai.reports.bibliography import join_with_references
from bids_xai.reports.content import ModelSection
from bids_xai.reports.formatting import format_count, format_list
from bids_xai.reports.group_tables import SPLITS
from bids_xai.reports.methods import ARCHITECTURE_CITATIONS, WARP_SENTENCE, describe_preprocessing
from bids_xai.settings import ALL_LAYERS

ATLAS_SENTENCE = "Regions are those of CerebrA (Manera et al. 2020), placed by the affine."
SOURCE_FOLD_SENTENCE = (
    "Among the folds of {}, the one whose head had the least leave-one-out error was the start; "
    "no test person took part in that choice."
)
TEMPERATURE_CLAUSE = (
    "Scores were calibrated on validation people by temperature scaling (Guo et al. 2017), with "
)
CALIBRATION_SENTENCES = {
    "binary": TEMPERATURE_CLAUSE
    + "an intercept for {prevalence}, and thresholded at {threshold:g}.",
    "multiclass": TEMPERATURE_CLAUSE
    + "intercepts for {prevalence}; the likeliest class was called.",
    "regression": "Estimates were rescaled by a regression line on validation people.",
}
AGE_BIAS_SENTENCE = (
    "The brain-age gap was corrected by its regression on age (Beheshti et al. 2019), which was "
    "fitted without the test people."
)
OUTCOME_PHRASES = {"yes": "passed", "no": "failed", "unsure": "was undecided"}
CRITERION_PHRASES = {
    "deletion_share": "replacing its most relevant patches with a reference's beat a random "
    "order by over {limit:g} of the largest possible gain, in each predicted class",
    "random_weights_correlation": "its maps correlated below {limit:g} with those of untrained "
    "weights",
    "continuity": "Gaussian noise changed its maps less than another person did",
    "pathology_hit_rate": "its peak lay on the known pathology more often than by chance",
}
INTENSITY_SENTENCES = {
    "standard": "Intensities were scaled to [0, 1].",
    "even": "A local bias field was removed (after Zhang et al. 2001), the tissue contrast "
    "was set by a power of the intensities, and white matter was scaled to 0.8.",
    "qiu2022": "A local bias field was removed (after Zhang et al. 2001), the contrast between "
    "grey and white matter was set by a power of the intensities, and these were divided by their "
    "mean and clipped at 8.",
}
GRID_PHRASES = {
    "cube": "a 100 mm cube at {resolution_mm:g} mm",
    "mtl": "a box of 96 x 64 x 64 mm around the medial temporal lobes at {resolution_mm:g} mm",
    "brain": "the whole brain at {resolution_mm:g} mm",
    "qiu2022": "the whole brain at {resolution_mm:g} mm",
    "native": "each scan on its acquired grid",
}


def describe_group_methods(section: ModelSection) -> tuple[str, list[str]]:
    """Return the methods paragraph of the model in `section`, and its references."""
    evaluation = section.evaluation
    card = section.evaluation.model
    sentences = [
        *describe_preprocessing(evaluation.preprocessing),
        *_describe_intensity_scaling(card),
        _describe_qc_failures(section),
    ]
    if any(row["name"] for mean_map in section.mean_maps for row in mean_map.regions.rows):
        sentences.append(
            WARP_SENTENCE if MODALITIES[card.modality].is_segmented else ATLAS_SENTENCE
        )
    sentences.append(_describe_network(card))
    if section.published:
        sentences.append(_describe_published_model(section.published))
    elif card.provenance:
        sentences += _describe_training(card, card.provenance, _describe_split_sizes(section))
        if any(fold.source_fold for fold in evaluation.training or ()):
            sentences.append(SOURCE_FOLD_SENTENCE.format(card.tuned_from))
    sentences += [
        *_describe_testing(evaluation),
        *_describe_explanations(section),
        *_describe_change_maps(section),
        *_describe_class_differences(section),
    ]
    return join_with_references(sentences)


def _describe_intensity_scaling(card: ModelCard) -> list[str]:
    rule = card.input.intensity
    return (
        []
        if card.gradients
        else [INTENSITY_SENTENCES.get(rule, f"Intensities were scaled by the rule {rule}.")]
    )


def _describe_qc_failures(section: ModelSection) -> str:
    failed_rows = [row for row in section.scores.review.rows if row["qc"] == "fail"]
    used_count = sum(row["split"] is not None for row in failed_rows)
    if not failed_rows:
        return "No scan failed the automatic checks."
    outcome_counts = {"used all the same": used_count, "left out": len(failed_rows) - used_count}
    clauses = [
        f"{count} {'was' if count == 1 else 'were'} {outcome}"
        for outcome, count in outcome_counts.items()
        if count
    ]
    return (
        f"Of {format_count(len(failed_rows), 'scan')} that failed the automatic checks, "
        f"{format_list(clauses)}."
    )


def _describe_split_sizes(section: ModelSection) -> str:
    """Return a clause with the sizes of this run's hold-out split, or "" if it made none."""
    if (
        section.evaluation.external
        or section.evaluation.model.folds > 1
        or "cohort" not in section.tables
    ):
        return ""
    rows = section.tables["cohort"].rows
    sizes = {split: sum(row["people"] for row in rows if row["split"] == split) for split in SPLITS}
    return " of {train} training, {validation} validation and {test} test people".format(**sizes)


def _describe_network(card: ModelCard) -> str:
    network = card.network
    if card.imported:
        size = " x ".join(map(str, network.input_shape[1:]))
        coverage = "brain" if card.input.is_stripped else "whole head"
        return (
            f"The network, an imported {card.imported.title}, saw the {coverage} on {size} "
            f"voxels of {card.input.resolution_mm:g} mm."
        )
    architecture = network.architecture
    input_description = GRID_PHRASES[card.input.field_of_view].format(**vars(card.input))
    if network.slice_axis is not None:
        input_description += (
            f", with one {network.slice_plane} slice in {network.slice_step} as channels"
        )
    if card.gradients:
        input_description += f", in {format_count(network.input_shape[0], 'diffusion channel')}"
    width_clause = f" at {network.width:g} times its published width" * (network.width != 1)
    covariates_clause = f", and was given {format_list(list(card.covariates))}" * bool(
        card.covariates
    )
    citation = ARCHITECTURE_CITATIONS.get(architecture, "Nigri et al. 2020")
    return (
        f"The network, {architecture} ({citation}){width_clause}, "
        f"saw {input_description}{covariates_clause}."
    )


def _describe_published_model(published: Published) -> str:
    return (
        f"Its authors trained it on {published.trained_on}. The mean output of its "
        f"{published.card.folds} folds was turned into the log-odds of {published.card.task} as "
        f"{published.log_odds_slope:g} times the output, less {-published.log_odds_intercept:g}."
    )


def _describe_training(card: ModelCard, provenance: Provenance, split_sizes: str) -> list[str]:
    """Return the sentences on the training cohort, the recipe and the calibration of `card`."""
    recipe: dict[str, Any] = provenance.recipe
    design = f"{card.folds} folds" if card.folds > 1 else f"one hold-out{split_sizes}"
    split_method = "a given table" if provenance.inputs.split else "a stratified draw"
    if isinstance(provenance.inputs.options.get("folds"), str):
        split_method = "leaving out whole sites"
    optimiser = {"adam": "AdamW" if recipe["weight_decay"] else "Adam"}.get(
        recipe["optimiser"], "Nesterov momentum"
    )
    has_sites = bool(provenance.inputs.options.get("sites"))
    skill = create_scorer(card.task).describe_skill()
    option_phrases = {
        "weight_decay": "weight decay of {:g}",
        "schedule": "a cosine schedule with warm-up",
        "balance": "classes balanced" + " within sites" * has_sites
        if card.task.classes
        else "Huber's loss" + " and an offset for each site" * has_sites,
        "standardise": "standardised inputs",
        "smooth_start": "flat initial filters in the first layer",
        "label_smoothing": "label smoothing of {:g}",
        "shift_voxels": "random shifts within a {:g}-voxel limit",
        "mirror": "random left-right mirroring",
        "intensity_range": "intensity factors within {:.0%} of one",
        "scanner_changes": "random changes of contrast and shading",
        "elastic_voxels": "elastic deformation",
        "average_weights": "averaged weights",
        "patience": "early stopping after {} worse epochs",
    }
    if not card.task.classes:
        del option_phrases["label_smoothing"]
    used_options = [
        text.format(recipe[key]) for key, text in option_phrases.items() if recipe.get(key)
    ]
    used_options += ["no dropout"] * (recipe.get("dropout") is False)
    cohort_sentence = (
        f"Its cohort of {format_count(provenance.people, 'person', 'people')} "
        f"({format_count(provenance.scans, 'scan')}{', simulated' * card.simulated}) was split "
        f"by person into {design}, by {split_method} "
        f"(seed {provenance.inputs.options['random_seed']})."
    )
    head_sentence = (
        f"It took the convolutions of {card.tuned_from}, under a new linear head that was fitted "
        f"by ridge regression to {skill}, with the "
        "penalty chosen by leaving out one person at a time."
    )
    if (tuned_layer_count := recipe.get("tuned_layers")) == 0:
        prevalence_sentence = f"Scores are for {_describe_prevalence(card)}."
        return [
            cohort_sentence,
            head_sentence,
            *[prevalence_sentence] * bool(card.task.classes),
            *[AGE_BIAS_SENTENCE] * bool(card.age_bias),
        ]
    tuned_subject = (
        "All of it"
        if tuned_layer_count == ALL_LAYERS
        else f"Its last {format_count(tuned_layer_count or 0, 'convolution')}"
    )
    opening = f"{tuned_subject} then went on learning" if tuned_layer_count else "It was trained"
    return [
        cohort_sentence,
        *[head_sentence] * bool(tuned_layer_count),
        f"{opening} to {skill} with bids_xai "
        f"{provenance.software['bids_xai']} and PyTorch {provenance.software['torch']} for "
        f"up to {format_count(recipe['epochs'], 'epoch')}, by {optimiser} at a learning rate of "
        f"{recipe['learning_rate']:g} in batches of {recipe['batch_size']}"
        f"{', with ' * bool(used_options)}{format_list(used_options)}.",
        CALIBRATION_SENTENCES[card.task.kind].format(
            prevalence=_describe_prevalence(card), threshold=card.threshold
        ),
        *[AGE_BIAS_SENTENCE] * bool(card.age_bias),
    ]


def _describe_prevalence(card: ModelCard) -> str:
    shares = zip(card.class_prevalences, card.task.classes, strict=False)
    phrases = [f"{share:.0%} {name}" for share, name in shares] or [f"{card.prevalence:.0%}"]
    return f"a prevalence of {format_list(phrases)}"


def _describe_testing(evaluation: Evaluation) -> list[str]:
    if not evaluation.n_scans:
        return []
    cohort_clause = "of the present cohort" if evaluation.external else "held out from training"
    task = evaluation.task
    class_sizes = evaluation.class_sizes or [evaluation.n_negative, evaluation.n_positive]
    counts = [f"{size} {name}" for size, name in zip(class_sizes, task.classes, strict=False)]
    class_counts = f"; {', '.join(reversed(counts))}" * bool(counts)
    widening_clause = (
        "" if evaluation.quantity else ", widened to the score interval where that is wider"
    )
    sentences = [
        f"Figures are for {format_count(evaluation.n_people, 'person', 'people')} {cohort_clause} "
        f"({format_count(evaluation.n_scans, 'scan')}{class_counts}), each weighing "
        f"the same, with 95% intervals from a bootstrap over people{widening_clause}."
    ]
    if evaluation.one_against_rest:
        sentences.append("The AUC is the mean of each class's against the rest.")
    if not evaluation.pooled_folds:
        sentences.append("AUCs are over pairs of people from the same fold.")
    if not evaluation.overlap_checked:
        sentences.append("Overlap with the training cohort could not be checked.")
    if baseline_names := [baseline.name for baseline in evaluation.baselines.values() if baseline]:
        fit_clause = (
            "cross-validated on this cohort" if evaluation.external else "on the same split"
        )
        sentences.append(
            f"The network was compared with {format_list(baseline_names)}, {fit_clause}."
        )
    if evaluation.baselines.get("tensor"):
        sentences.append("FA and MD are from DIPY's tensor fit (Garyfallidis et al. 2014).")
    return sentences


def _describe_explanations(section: ModelSection) -> list[str]:
    summaries = section.evaluation.explanations
    options = section.evaluation.explanation_options
    if not (summaries and options):
        return []
    methods = [METHODS[name] for name in summaries]
    scan_count_text = format_count(
        max(summary.scans for summary in summaries.values()), "test scan"
    )
    citations = [f"{method.title} ({method.source})" for method in methods]
    sentences = [f"Maps were made of {scan_count_text} by {format_list(citations)}."]
    task = section.evaluation.model.task
    if len(task.classes) > 2:
        sentences.append(f"They show the evidence for {task.positive} against {task.negative}.")
    if any(method.by_patch and not method.by_region for method in methods):
        scale = f"in {task.unit}" if task.unit else f"on the {options.heatmap_scale} scale"
        sentences.append(
            f"Patches were {options.patch_size:g} mm wide and {options.patch_stride:g} mm "
            f"apart, and their effect was taken {scale}."
        )
    if any(method.needs_references for method in methods):
        sentences += _describe_references(section, options)
    if any(method.refines for method in methods):
        sentences.append(
            f"The refined test halved the strongest patches down to {MIN_PATCH_SIZE_MM:g} mm, and "
            "shared each patch's evidence among its parts."
        )
    if any(
        mean_map.method.refines and mean_map.units == "log-odds" for mean_map in section.mean_maps
    ):
        sentences.append("Its mean maps are shown in log-odds.")
    return [*sentences, *_describe_map_assessments(section), *_describe_region_test(section)]


def _describe_references(section: ModelSection, options: MapOptions) -> list[str]:
    task = section.evaluation.model.task
    contrast = task.contrast
    reference_description = "references"
    if contrast == task:
        reference_description = "correctly classified references of the other class"
    elif contrast:
        reference_description = (
            f"correctly classified {contrast.negative} references ({contrast.positive} ones if it "
            f"was itself called {contrast.negative})"
        )
    matched_variables = next(iter(section.evaluation.explanations.values())).matched_variables
    if options.reference_draw != "matched":
        selection = "drawn at random"
    elif matched_variables is None:
        selection = "matched on whichever of site, age and sex were known"
    elif matched_variables:
        selection = f"matched on {format_list(matched_variables)}"
    else:
        selection = "without matching"
    sentences = [
        f"Each scan was compared with up to {options.n_references} {reference_description}, "
        f"{selection}."
    ]
    participant_ids = [row["participant_id"] for row in section.scores.review.rows]
    if contrast and len(set(participant_ids)) < len(participant_ids):
        sentences.append(
            f"A person with several scans had the same {contrast.negative} "
            "references for each, whatever its predicted class."
        )
    if section.published:
        sentences.append(
            "Each fold was paired with one reference. Where the cohort had none of that "
            "class, five healthy heads of the IXI dataset took their place."
        )
    return sentences


def _describe_map_assessments(section: ModelSection) -> list[str]:
    """Return the sentences on each criterion, its limit, and the outcomes."""
    assessments = section.map_assessments
    requirements = {
        criterion.name: CRITERION_PHRASES[criterion.name].format(limit=criterion.limit)
        for assessment in assessments.values()
        for criterion in assessment.criteria
    }
    outcomes = [
        f"{METHODS[name].title} {OUTCOME_PHRASES[assessment.outcome]}"
        for name, assessment in assessments.items()
    ]
    outcome_clause = format_list(outcomes)
    if not section.evaluation.is_shown_to_work:
        return [f"The model was not shown to work, so {outcome_clause}."]
    requirement_sentence = (
        "To pass, a method had to meet each of these limits with its whole 95% interval over "
        f"at least {MIN_SCAN_COUNT} people: {'; '.join(requirements.values())}."
    )
    return [requirement_sentence, f"{outcome_clause}."]


def _describe_region_test(section: ModelSection) -> list[str]:
    if not any(
        "p_corrected" in row and not mean_map.is_unsupported
        for mean_map in section.mean_maps
        for row in mean_map.regions.rows
    ):
        return []
    return [
        "In a mean map, a region stood out if a two-sided t-test over people gave p < "
        f"{SIGNIFICANCE_LEVEL:g} against zero, with Bonferroni's correction for the number of "
        "regions, unless its method had failed."
    ]


def _describe_change_maps(section: ModelSection) -> list[str]:
    if not section.scores.has_change_maps:
        return []
    return [
        "Change was mapped by a Swap Test of each later visit, with the person's first visit as "
        f"its only reference ({METHODS['change'].source})."
    ]


def _describe_class_differences(section: ModelSection) -> list[str]:
    return [
        "The classes' maps, of each person's first scan, were compared by "
        f"{difference.info.permutations:,} permutations (two-sided) with "
        "the family-wise error controlled by the largest t, in nilearn"
        + f", with {format_list(difference.info.covariates)} as covariates"
        * bool(difference.info.covariates)
        + "."
        for difference in section.scores.differences[:1]
    ]
