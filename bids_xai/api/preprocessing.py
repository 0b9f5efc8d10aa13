"""Preprocess one raw T1w scan to a network's input, in memory."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from nibabel import Nifti1Image, squeeze_image

from bids_xai.api.inputs import describe_input
from bids_xai.api.orientation import get_graph_orientation
from bids_xai.api.volumes import ImageLike, load_image, reorient_image
from bids_xai.core.input_spec import OTHER_PIPELINES, Preprocessing
from bids_xai.core.modality import T1W
from bids_xai.errors import BadDataError, UsageError
from bids_xai.explain.heatmap import Heatmap
from bids_xai.models.predictor import open_card
from bids_xai.models.storage import read_graph
from bids_xai.preprocess.interface import QcResult
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.space.grid import Grid
from bids_xai.space.template_source import resolve_space
from bids_xai.space.transforms import Transform


@dataclass(frozen=True)
class Preprocessed:
    """A raw T1w scan as a network's input, from `preprocess_scan`.

    Attributes:
        image: The network's input, in template space, with its axes in that network's order. It
            suits both your own module and the one from `load_model`.
        mask: The brain mask, in scan space.
        transform: The affine between the scan and the template, with the methods `to_template`
            and `to_scan`.
        check: The result of the registration check and the image check.

    Examples:
        ```py
        scan = bids_xai.preprocess_scan("sub-01_T1w.nii.gz", "qiu2022")
        heatmap = bids_xai.occlusion_test(bids_xai.load_model("qiu2022"), scan.image)
        scan.to_scan(heatmap).to_filename("on_the_scan.nii.gz")
        ```
    """

    image: Nifti1Image
    mask: Nifti1Image
    transform: Transform
    check: QcResult

    def to_scan(self, heatmap: Heatmap | ImageLike) -> Nifti1Image:
        """Resample a map from template space to the scan's grid, by nearest neighbour.

        Args:
            heatmap: From an explainer, an image or its path.

        Returns:
            The map on the grid of `mask`.

        Raises:
            UsageError: If `heatmap` has no affine.
        """
        image = heatmap.image if isinstance(heatmap, Heatmap) else load_image(heatmap)
        return self.transform.to_scan(squeeze_image(image), Grid.from_image(self.mask), order=0)


@contextmanager
def open_pipeline(
    scan: ImageLike, preprocessing: Preprocessing, *, allow_failure: bool
) -> Iterator[tuple[T1wPipeline, QcResult]]:
    """Yield the pipeline of a raw scan and its checks. A failure raises unless `allow_failure`."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scan) if isinstance(scan, str | PathLike) else Path(scratch, "scan.nii")
        if not isinstance(scan, str | PathLike):
            load_image(scan).to_filename(path)
        pipeline = T1wPipeline([path], preprocessing, device="cpu", scratch=Path(scratch))
        qc_result = pipeline.inspect_scan().qc_result
        if not (qc_result.passed or allow_failure):
            raise BadDataError(f"{path.name} failed its checks. {qc_result.reason}")
        yield pipeline, qc_result


def preprocess_scan(
    scan: ImageLike,
    model: str | PathLike[str] | None = None,
    *,
    input: ImageLike | None = None,
    intensity: str | None = None,
    skull_stripped: bool | None = None,
    template: str | None = None,
    allow_failure: bool = False,
) -> Preprocessed:
    """Strip, register, check and scale a raw T1w scan, as the command does.

    Args:
        scan: A NIfTI image, or its path.
        model: Make the input of this model: its directory, or "qiu2022". For an imported model
            the axes are in the order of the user's own network, and otherwise in RAS order.
        input: Or make this input, as for `import_model`, with its axes in that grid's order.
            With neither, the input is that of a model which would be trained now.
        intensity: As for `import_model`.
        skull_stripped: As for `import_model`.
        template: As for `--template`. A model that bids_xai trained specifies its own.
        allow_failure: Return a scan that fails quality control instead of raising an error.

    Returns:
        The input, with the brain mask, the transform and the quality control result.

    Raises:
        UsageError: If both `model` and `input` are given, or `model` takes diffusion series.
        NoInputError: If `scan` or `model` does not exist.
        BadDataError: If the scan cannot be read, or fails its checks.

    Examples:
        >>> raw = next(Path("BIDS/sub-01/anat").glob("*_T1w.nii.gz"))
        >>> preprocess_scan(raw, input="t1-linear", template="embedded").image.shape
        (169, 208, 179)
    """
    if model and input is not None:
        raise UsageError(f"Give model or input, not both; got model={model!r} and an input.")
    card = open_card(model) if model else None
    if card and card.modality != T1W.suffix:
        raise UsageError(f"{model} takes {card.modality} scans. Preprocess those with the command.")
    imported_input = None if input is None else describe_input(input, intensity, skull_stripped)
    orientation = imported_input.orientation if imported_input else None
    if model and card and card.imported:
        orientation = get_graph_orientation(read_graph(Path(model)))
    spec = card.input if card else imported_input.spec if imported_input else T1W.default_input
    preprocessing = card and card.preprocessing
    preprocessing = preprocessing or Preprocessing(T1W.suffix, "builtin", resolve_space(template))
    resolve_space(preprocessing.space)
    if preprocessing.preprocessor in OTHER_PIPELINES:
        warnings.warn(
            str(replace(preprocessing, preprocessor="builtin").describe_mismatch(preprocessing)),
            stacklevel=2,
        )
    with open_pipeline(scan, preprocessing, allow_failure=allow_failure) as (pipeline, qc_result):
        image = pipeline.build_network_input(spec).image
        alignment = pipeline.alignment
    image = image if orientation is None else reorient_image(image, orientation)
    return Preprocessed(image, alignment.mask, alignment.transform, qc_result)
