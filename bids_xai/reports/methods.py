"""Generates a participant's methods paragraph from the settings recorded with the results."""

from bids_xai.anatomy.norms import load_norms
from bids_xai.core.input_spec import Preprocessing
from bids_xai.core.modality import MODALITIES
from bids_xai.outputs.records import MapInfo
from bids_xai.reports.bibliography import join_with_references
from bids_xai.reports.content import ScanSection, Volumes
from bids_xai.reports.formatting import format_list

WARP_SENTENCE = (
    "Regions are those of CerebrA (Manera et al. 2020), carried onto each scan by a diffeomorphic "
    "demons registration (Vercauteren et al. 2009) and fitted to the scan's tissue and fluid."
)
HIPPODEEP_SENTENCE = "The hippocampi were segmented with hippodeep (Thyreau et al. 2018)."
NORMS_SENTENCE = (
    "Centiles are from a regression on age, sex and head size in {count} healthy participants of "
    "the IXI dataset{adapted}."
)
ARCHITECTURE_CITATIONS = {
    "qdl": "Golkov et al. 2018",
    "vggnet-3d": "Korolev et al. 2017",
    "resnet-3d": "Korolev et al. 2017",
    "qiu2022": "Qiu et al. 2022",
}


def describe_participant_methods(scans: list[ScanSection]) -> tuple[str, list[str]]:
    """Return the methods paragraph of one participant's `scans`, and its references."""
    sentences = []
    for scan in (scan for scan in scans if scan.check.has_images):
        sentences += describe_preprocessing(scan.check.preprocessing)
        sentences += _describe_volumes(scan.volumes) if scan.volumes else []
        for result in scan.results:
            prediction = result.prediction
            citation = ARCHITECTURE_CITATIONS.get(prediction.architecture, "Nigri et al. 2020")
            source_clause = "" if prediction.imported else f", {citation}"
            tuning_clause = (
                f", fine-tuned from {prediction.tuned_from}" if prediction.tuned_from else ""
            )
            details = f"{prediction.architecture}{source_clause}{tuning_clause}"
            details = details.removeprefix(f"{prediction.model}, ")
            sentences.append(f"Scores are from the model {prediction.model} ({details}).")
            if maps := [
                evidence for evidence in result.maps if not evidence.method.against_first_visit
            ]:
                citations = [
                    f"{evidence.method.title} "
                    f"({evidence.method.source}{_describe_patch_size(evidence.info)})"
                    for evidence in maps
                ]
                sentences.append(f"Maps were made by {format_list(citations)}.")
    return join_with_references(list(dict.fromkeys(sentences)))


def _describe_volumes(volumes: Volumes) -> list[str]:
    if volumes.info is None:
        return []
    sentences = [WARP_SENTENCE]
    if volumes.info.hippocampus_method == "hippodeep":
        sentences.append(HIPPODEEP_SENTENCE)
    if not volumes.info.assessment.missing_norms_reason:
        control_count = volumes.info.control_count
        adaptation_clause = (
            f", adapted to {control_count} controls of the site" if control_count else ""
        )
        sentences.append(
            NORMS_SENTENCE.format(count=load_norms().participant_count, adapted=adaptation_clause)
        )
    return sentences


def _describe_patch_size(info: MapInfo) -> str:
    return f"; patches of {info.patch_size:g} mm" if info.patch_size else ""


def describe_preprocessing(preprocessing: Preprocessing) -> list[str]:
    """Return the sentences on the skull stripping, registration and motion of `preprocessing`."""
    modality = MODALITIES[preprocessing.modality]
    citation = " (Fonov et al. 2011)" if "2009" in preprocessing.space else ""
    sentences = [f"{modality.methods[preprocessing.preprocessor]} {preprocessing.space}{citation}."]
    if modality.is_series and preprocessing.correct_motion and preprocessing.preprocessor != "none":
        sentences.append(
            "Motion and eddy currents were corrected by an affine for each volume, unless a "
            "series came corrected; susceptibility distortion was not."
        )
    elif modality.is_series:
        sentences.append("Motion was not corrected here.")
    return sentences
