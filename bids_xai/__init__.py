"""Estimate Alzheimer's disease from MRI, and show where in the brain the evidence lies."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bids_xai.api.analysis import ScanAnalysis, analyse_scan
    from bids_xai.api.gradient_maps import compute_gradient_map
    from bids_xai.api.importing import import_model
    from bids_xai.api.maps import plot_map, region_table
    from bids_xai.api.models import load_input, load_model
    from bids_xai.api.patch_tests import occlusion_test, swap_test
    from bids_xai.api.preprocessing import Preprocessed, preprocess_scan
    from bids_xai.api.scan_results import DiffusionTensor, Explanation, Volumes
    from bids_xai.api.training import CohortResults, ModelResult, train_models
    from bids_xai.api.volumetry import measure_volumes
    from bids_xai.core.finding import Finding
    from bids_xai.core.volumes import Measurement
    from bids_xai.explain.heatmap import Heatmap
    from bids_xai.models.network import build_model
    from bids_xai.outputs.records import Check, Evaluation, MapInfo, Prediction
    from bids_xai.preprocess.interface import QcResult

    __version__: str

__all__ = [
    "Check",
    "CohortResults",
    "DiffusionTensor",
    "Evaluation",
    "Explanation",
    "Finding",
    "Heatmap",
    "MapInfo",
    "Measurement",
    "ModelResult",
    "Prediction",
    "Preprocessed",
    "QcResult",
    "ScanAnalysis",
    "Volumes",
    "analyse_scan",
    "build_model",
    "compute_gradient_map",
    "import_model",
    "load_input",
    "load_model",
    "measure_volumes",
    "occlusion_test",
    "plot_map",
    "preprocess_scan",
    "region_table",
    "swap_test",
    "train_models",
]
_EXPORT_MODULES = {
    "Check": "bids_xai.outputs.records",
    "CohortResults": "bids_xai.api.training",
    "DiffusionTensor": "bids_xai.api.scan_results",
    "Evaluation": "bids_xai.outputs.records",
    "Explanation": "bids_xai.api.scan_results",
    "Finding": "bids_xai.core.finding",
    "Heatmap": "bids_xai.explain.heatmap",
    "MapInfo": "bids_xai.outputs.records",
    "Measurement": "bids_xai.core.volumes",
    "ModelResult": "bids_xai.api.training",
    "Prediction": "bids_xai.outputs.records",
    "Preprocessed": "bids_xai.api.preprocessing",
    "QcResult": "bids_xai.preprocess.interface",
    "ScanAnalysis": "bids_xai.api.analysis",
    "Volumes": "bids_xai.api.scan_results",
    "analyse_scan": "bids_xai.api.analysis",
    "build_model": "bids_xai.models.network",
    "compute_gradient_map": "bids_xai.api.gradient_maps",
    "import_model": "bids_xai.api.importing",
    "load_input": "bids_xai.api.models",
    "load_model": "bids_xai.api.models",
    "measure_volumes": "bids_xai.api.volumetry",
    "occlusion_test": "bids_xai.api.patch_tests",
    "plot_map": "bids_xai.api.maps",
    "preprocess_scan": "bids_xai.api.preprocessing",
    "region_table": "bids_xai.api.maps",
    "swap_test": "bids_xai.api.patch_tests",
    "train_models": "bids_xai.api.training",
}
"""Imported on first access, so that the command starts without torch."""

# Hidden from type checkers, which would otherwise accept any attribute name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("bids_xai.core.version").VERSION
        if name not in _EXPORT_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_EXPORT_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
