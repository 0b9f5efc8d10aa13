"""Factories for small synthetic derivatives, with the file names that the workflows use."""

from dataclasses import asdict
from functools import cache

import numpy as np
import pandas as pd
from msgspec.structs import asdict as struct_to_dict
from msgspec.structs import replace
from nibabel import Nifti1Image

from bids_xai.core.anatomy import HIPPOCAMPUS_LABELS, INFERIOR_HORN_LABELS
from bids_xai.core.input_spec import InputSpec, Preprocessing
from bids_xai.core.volumes import RegionVolume, Volumetry
from bids_xai.evaluation.map_summary import METRIC_NAMES, average_region_tables
from bids_xai.evaluation.metrics import evaluate_predictions
from bids_xai.evaluation.results import DeletionCurves, FoldTraining, MapSummary
from bids_xai.explain.methods import METHODS
from bids_xai.files import get_sidecar_path
from bids_xai.models.card import ModelCard, Provenance, ScoreHistogram, TrainingInputs
from bids_xai.models.spec import NetworkSpec
from bids_xai.outputs.inventory import Inventory, ScanResults
from bids_xai.outputs.names import GroupFiles, ParticipantFiles, ScanFiles
from bids_xai.outputs.records import (
    Check,
    Evaluation,
    MapInfo,
    MapOptions,
    Prediction,
    ReportInfo,
    SegmentationInfo,
    Visit,
)
from bids_xai.outputs.storage import read_record, write_record
from bids_xai.outputs.tables import write_table
from bids_xai.reports.group_report import write_group_report
from bids_xai.reports.participant_report import build_participant_report
from bids_xai.space.nifti import write_image
from bids_xai.space.template_cache import EMBEDDED_SPACE as SPACE
from bids_xai.space.templates import make_network_grid
from bids_xai.training.recipes import get_recipe
from bids_xai.workflows.scan.volumes import write_volumes

MARKUP = "<img src=x onerror=alert(1)></script><b>$x^$"
CUBE = make_network_grid("cube", 2)
BRAIN = make_network_grid("brain", 2)
PEAK_MM = (-21, -19, -17)
"""The centre of the only patch with evidence."""
TEST_SCORES = ScoreHistogram(
    people=24,
    auc=0.9,
    edges=np.linspace(0, 1, 11).round(1).tolist(),
    counts={"AD": [0, 0, 0, 1, 0, 1, 1, 2, 3, 4], "CN": [5, 3, 1, 1, 1, 0, 1, 0, 0, 0]},
)
MODEL = {"model": "net", "architecture": "alexnet-2dc", "simulated": False}


def make_inventory(output_directory):
    return Inventory(output_directory, output_directory / "no raw data")


def write_participant_html(
    output_directory, participant_id="sub-01", messages=(), *, draw_figures=True, visits=None
):
    """Write the participant's report and return its HTML."""
    info = ReportInfo(
        messages=list(messages), figures=draw_figures, date="2027-01-04", visits=visits or {}
    )
    report = build_participant_report(
        make_inventory(output_directory).collect_results(participant_id), info
    )
    return report.save(ParticipantFiles(output_directory, participant_id).report).read_text(
        encoding="utf-8"
    )


def write_group_html(output_directory):
    """Write the group report and return its path."""
    return write_group_report(make_inventory(output_directory))


def expand_patches(values):
    """Expand each element of `values` to a patch of 10 voxels per axis."""
    return np.kron(values, np.ones((10, 10, 10))).astype(np.float32)


def make_single_patch_map(value=0.3):
    patches = np.zeros((5, 5, 5))
    patches[1, 2, 1] = value
    return expand_patches(patches)


@cache
def make_sphere_mask(radius_mm):
    offsets = np.indices(BRAIN.shape) - np.reshape(BRAIN.shape, (3, 1, 1, 1)) / 2
    return np.linalg.norm(2 * offsets, axis=0) < radius_mm


def make_preprocessing(modality):
    return Preprocessing(modality, "builtin", SPACE)


def write_scan(
    output_directory, stem="sub-01", modality="T1w", *, status="pass", reason="Fine.", head=None
):
    """Write one scan's QC record and preprocessed images, and return its `ScanFiles`."""
    participant_files = ParticipantFiles(output_directory, stem.split("_")[0])
    sessions = [part for part in stem.split("_") if part.startswith("ses-")]
    directory = participant_files.directory.joinpath(
        *sessions, "anat" if modality == "T1w" else "dwi"
    )
    files = ScanFiles(directory, stem, modality)
    check = Check(
        status=status, reason=reason, scan=stem, preprocessing=make_preprocessing(modality)
    )
    if status in ("pass", "fail"):
        measure_names = ("BrainVolumeMl", "Overlap", "Correlation", "Coverage", "RotationDegrees")
        check = replace(
            check, measures=dict(zip(measure_names, (1400, 0.95, 0.7, 1.0, 8), strict=True))
        )
        head = 0.7 * make_sphere_mask(66) if head is None else head
        write_image(files.get_anatomy_path(SPACE), BRAIN.make_image(head.astype(np.float32)), {})
        write_image(files.margin, BRAIN.make_image(200 * make_sphere_mask(72).astype(np.uint8)), {})
        # Stored with its axes in another order, as a scanner might.
        transposed_mask = Nifti1Image(
            make_sphere_mask(66).T.astype(np.uint8), BRAIN.affine[:, [2, 1, 0, 3]]
        )
        write_image(files.mask, transposed_mask, {})
        write_image(
            files.get_input_path(SPACE), CUBE.make_image(np.full(CUBE.shape, 0.7, np.float32)), {}
        )
    if modality == "dwi":
        write_table(files.motion, pd.DataFrame({"displacement_mm": [0, 0.2, 3.4, 0.4]}))
    write_record(files.qc, check, key=None)
    return files


def write_segmentation(files, *, hippocampus_mm3=3100.0, age=71.0, method="hippodeep"):
    """Write a segmentation and its volumes. The patch with evidence is the left hippocampus."""
    labels = CUBE.make_image(make_single_patch_map(99).astype(np.uint8))
    write_image(files.get_segmentation_path(SPACE), labels, {})
    write_image(files.segmentation, labels, None)
    structures = (
        ("Hippocampus", HIPPOCAMPUS_LABELS, hippocampus_mm3),
        ("Inferior Lateral Ventricle", INFERIOR_HORN_LABELS, 500.0),
    )
    regions = [
        RegionVolume(
            label=label,
            name=name,
            side=side,
            volume_mm3=volume_mm3,
            rejection=None if volume_mm3 else "It is misplaced.",
        )
        for name, labels, volume_mm3 in structures
        for side, label in zip(("right", "left"), labels, strict=True)
    ]
    volumetry = Volumetry(
        regions=regions, hippocampus_method=method, intracranial_mm3=1.5e6, affine_scale=0.77
    )
    info = SegmentationInfo(sources=[], volumetry=volumetry)
    write_record(get_sidecar_path(files.segmentation), info, key=None)
    participant_id = files.stem.split("_")[0]
    output_directory = next(path for path in files.qc.parents if path.name == participant_id).parent
    scan = ScanResults(files, read_record(files.qc, Check), [])
    write_volumes(scan, Visit(modality="T1w", age=age, sex="F"), participant_id, output_directory)


def write_prediction(files, probability=0.91, model="net", **changes):
    prediction = Prediction(
        **MODEL | {"model": model},
        probability=probability,
        log_odds=0.0,
        prediction="AD" if probability >= 0.5 else "CN",
        split="unseen",
        fold=None,
        flags={},
        threshold=0.5,
        prevalence=0.5,
        age=71.0,
        sex="F",
        covariates=["age", "sex"],
        test_scores=TEST_SCORES,
    )
    write_record(files.get_prediction_path(model), replace(prediction, **changes), key=None)


def make_region_table(name="Hippocampus", *, clear=True, evidence=0.25):
    peak = dict(zip(("peak_x", "peak_y", "peak_z"), PEAK_MM, strict=True))
    region = {"name": name, "side": "left" if name else None, "coverage": 1.0 if name else None}
    region |= {"log_odds": 8 * evidence, "log_odds_standard_error": 0.1}
    rows = [region | {"evidence": evidence, "standard_error": 0.2, "clear": clear} | peak]
    if name:
        rows.append({"name": "Cuneus", "side": "right", "coverage": 0.0, "clear": False})
    return pd.DataFrame(rows)


def make_map_info(explainer, **changes):
    info = MapInfo(
        **MODEL, explainer=explainer, units="arbitrary", peak_template_coordinates=PEAK_MM
    )
    if METHODS[explainer].by_patch:
        info = replace(info, units="probability", patch_size=20.0)
    if METHODS[explainer].needs_references:
        info = replace(info, reference_kind="training", reference_class="CN", reference_count=5)
    return replace(info, **changes)


def write_map(files, explainer="swap", model="net", *, values=None, table=None, **changes):
    values = make_single_patch_map() if values is None else values
    model_and_explainer = (model, explainer)
    if METHODS[explainer].by_patch:
        write_image(
            files.get_log_odds_path(*model_and_explainer, SPACE), CUBE.make_image(8 * values), {}
        )
    if METHODS[explainer].needs_references:
        errors = CUBE.make_image(np.full(CUBE.shape, 0.02, np.float32))
        write_image(files.get_standard_error_path(*model_and_explainer, SPACE), errors, {})
    write_image(
        files.get_field_of_view_path(*model_and_explainer, SPACE),
        CUBE.make_image(np.ones(CUBE.shape, bool)),
        {},
    )
    write_table(
        files.get_regions_path(*model_and_explainer),
        make_region_table() if table is None else table,
    )
    write_image(
        files.get_heatmap_path(*model_and_explainer, SPACE),
        CUBE.make_image(values),
        make_map_info(explainer, **changes),
    )


def make_scan_table(participant_count=24):
    rng = np.random.default_rng(0)
    label = np.arange(participant_count) % 2
    participant_ids = [f"sub-{number:02}" for number in range(participant_count)]
    return pd.DataFrame(
        {
            "participant_id": participant_ids,
            "session_id": None,
            "scan": [
                f"{participant_id}/anat/{participant_id}_T1w.nii.gz"
                for participant_id in participant_ids
            ],
            "split": np.where(np.arange(participant_count) < 4, "train", "test"),
            "fold": 1,
            "diagnosis": np.where(label, "AD", "CN"),
            "probability": 0.05 + 0.6 * label + 0.3 * rng.random(participant_count),
            "age": 60.0 + np.arange(participant_count),
            "sex": np.where(np.arange(participant_count) % 4 < 2, "F", "M"),
            "site": "north",
            "qc": "pass",
            "flags": None,
            "left_out": None,
        }
    )


def _make_model_card(name, architecture, recipe, channel_count):
    modality = "dwi" if architecture == "qdl" else "T1w"
    options = {"random_seed": 7}
    gradient_table = {
        "bvals": [0] * channel_count,
        "bvecs": [[0, 0, 0]] * channel_count,
        "subset": channel_count < 10,
    }
    return ModelCard(
        name=name,
        modality=modality,
        network=NetworkSpec(architecture, (channel_count, 100, 100, 100)),
        folds=1,
        preprocessing=make_preprocessing(modality),
        input=InputSpec("cube", 2.0),
        gradients=gradient_table if modality == "dwi" else None,
        covariates=("age",),
        provenance=Provenance(
            TrainingInputs(options, "", "", None),
            asdict(get_recipe(recipe, architecture)),
            people=24,
            scans=24,
            software={"bids_xai": "0", "torch": "2"},
        ),
    )


def _make_map_summaries():
    names = (*METRIC_NAMES, "continuity_baseline", "continuity_ratio_baseline")
    metrics = dict.fromkeys(names, 0.25) | {"selectivity": -0.83, "deletion_gain": None}
    intervals = {name: value and (value - 0.1, value + 0.1) for name, value in metrics.items()}
    deletion = DeletionCurves([0, 0.5, 1], [0.9, 0.2, 0.1], [1, 0.5, 0])
    return {"swap": MapSummary(**metrics, scans=6, intervals=intervals, deletion=deletion)}


def make_group_region_table(evidence, *, column="evidence", is_interpretable=True):
    """Return the mean of 6 participants' tables: a noisy region, a steady one and a small one."""
    regions = pd.DataFrame(
        {
            "label": [1, 2, 3],
            "name": ["Hippocampus", "Inferior Lateral Ventricle", "Rostral Anterior Cingulate"],
            "side": "left",
            "coverage": 1.0,
        }
    )
    values = [
        evidence * np.array([0.8 + noise / 50, 1 + noise, 0.01 + noise / 5000])
        for noise in np.linspace(-2, 2, 6)
    ]
    tables = [regions.assign(evidence=value, log_odds=8 * value) for value in values]
    return average_region_tables(tables, column=column, is_interpretable=is_interpretable)


def write_evaluation(
    output_directory,
    scans,
    model="net",
    *,
    architecture="alexnet-2dc",
    recipe="default",
    channels=21,
    **changes,
):
    """Write a model's group-level results for `scans`, and return its `GroupFiles`."""
    files = GroupFiles(output_directory, model)
    test_scans = scans[scans.split == "test"]
    test_scans = test_scans.assign(
        label=test_scans.diagnosis == "AD", sex=(test_scans.sex == "M").astype(float)
    )
    rows = test_scans.assign(uncalibrated=test_scans.probability**2, voxels=test_scans.age / 100)
    history = [
        {"epoch": epoch, "train_loss": 1 / epoch, "validation_loss": 2 / epoch}
        for epoch in (1, 2, 3)
    ]
    fold = FoldTraining(
        history=history,
        best_epoch=3,
        temperature=1.0,
        intercept=0.0,
        prevalence=0.5,
        covariates=["age"],
        validation_loss=0.4,
        validation_auc=0.9,
    )
    options = MapOptions(
        explainers=("swap",),
        patch_size=20.0,
        patch_stride=10.0,
        heatmap_scale="probability",
        n_references=5,
        reference_draw="matched",
        quality_scans=6,
        random_seed=7,
    )
    card = _make_model_card(model, architecture, recipe, channels)
    evaluation = Evaluation(
        **struct_to_dict(evaluate_predictions(rows, seed=0)),
        explanations=_make_map_summaries() if len(test_scans) else {},
        explanation_options=options,
        external=False,
        overlap_checked=True,
        simulated_cohort=False,
        model=card,
        training=[fold],
        preprocessing=card.preprocessing,
        model_in_output=False,
        name=model,
        architecture=architecture,
        simulated=False,
    )
    write_record(files.metrics, replace(evaluation, **changes), key=None)
    write_table(files.get_table_path("scans"), scans, task=card.task)
    for diagnosis, value in (("AD", 0.3), ("CN", -0.2)) if len(test_scans) else ():
        info = make_map_info("swap", diagnosis=diagnosis, people=3)
        write_image(
            files.get_mean_map_path("swap", diagnosis, SPACE),
            CUBE.make_image(make_single_patch_map(value)),
            info,
        )
        write_table(files.get_regions_path("swap", diagnosis), make_group_region_table(value))
    return files
