"""Stored models and their inputs, for use from Python."""

from os import PathLike
from pathlib import Path

import torch
from nibabel import Nifti1Image
from torch import Tensor, nn

from bids_xai.api.orientation import NetworkGrid, get_graph_orientation, set_network_grid
from bids_xai.models.imported import ImportedNetwork
from bids_xai.models.predictor import Predictor
from bids_xai.space.grid import Grid
from bids_xai.workflows.scan.inputs import find_input, read_input


def load_model(path: str | PathLike[str]) -> nn.Module:
    """Load a model, calibrated and in evaluation mode. No code in its directory is run.

    Args:
        path: A model directory, or "qiu2022" for the published model.

    Returns:
        The network, or the ensemble of its folds: a module from images (N, C, X, Y, Z), and
        optionally age and sex (N, 2), to logits (N, classes), in the order of the model's classes.
        Of two, class 1 is the positive one. A model of a quantity gives that, (N, 1).
        The images are in RAS order, for an imported model too: use `load_input`, or
        `nibabel.as_closest_canonical` on an image. Age is in years, and sex is 0 for female and 1
        for male; a missing one counts as the training mean.

    Raises:
        NoInputError: If there is no model at `path`, or a published one cannot be downloaded.
        BadDataError: If the model's files are damaged.

    Examples:
        >>> model = load_model("OUT/models/alexnet2dc")
        >>> model(torch.zeros(1, 1, 100, 100, 100)).shape
        torch.Size([1, 2])
    """
    return Predictor.open(path).get_module()


def load_input(preproc: str | PathLike[str], model: str | PathLike[str]) -> Tensor:
    """Read a preprocessed scan as a model takes it.

    For DWI this matches the channels to the model's gradient table, and divides by the scan's mean.

    Args:
        preproc: The scan's `desc-preproc` file. If the model takes another of the scan's inputs,
            that one is read.
        model: As for `load_model`.

    Returns:
        The image (C, X, Y, Z), in RAS order, as `load_model`'s module takes it. `swap_test` and
        `occlusion_test` know this tensor's grid, and reorient it for the user's own network.

    Raises:
        NoInputError: If `model` does not exist.
        BadDataError: If the scan has no input for `model`, or a file is damaged.

    Examples:
        >>> path = next(Path("OUT/sub-01/anat").glob("*_desc-preproc_T1w.nii.gz"))
        >>> load_input(path, "OUT/models/alexnet2dc").shape
        torch.Size([1, 100, 100, 100])
    """
    predictor = Predictor.open(model)
    path = find_input(Path(preproc), predictor.card)
    image, _ = read_input(path, predictor.card.gradients, name=str(path))
    tensor = predictor.scale_image(torch.from_numpy(image))
    network = predictor.networks[0]
    orientation = (
        get_graph_orientation(network.graph) if isinstance(network, ImportedNetwork) else None
    )
    set_network_grid(
        tensor, NetworkGrid(Grid.from_image(Nifti1Image.from_filename(path)), orientation)
    )
    return tensor
