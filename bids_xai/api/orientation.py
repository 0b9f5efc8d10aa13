"""Give each network its input in the axis order that it was trained on.

An orientation is nibabel's (3, 2) array: for each voxel axis, the RAS axis and its direction.
"""

from typing import NamedTuple

import numpy as np
from nibabel.orientations import axcodes2ornt, inv_ornt_aff, io_orientation, ornt_transform
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bids_xai.explain.classifier import Classifier
from bids_xai.models.imported import ImportedNetwork, StoredGraph, to_network_axes
from bids_xai.space.grid import Grid

RAS = axcodes2ornt("RAS")
GRID_TOLERANCE_MM = 1e-3


class NetworkGrid(NamedTuple):
    grid: Grid
    """In RAS order."""
    orientation: np.ndarray | None
    """The imported network's axis order; None if the model was not imported."""


# Neither a tensor nor a module has an affine. Entries are garbage-collected with their keys.
_NETWORK_GRIDS = WeakIdKeyDictionary()


def set_network_grid(owner: nn.Module | Tensor, network_grid: NetworkGrid) -> None:
    """Record the grid of `owner`: a module that was imported, or a tensor from `load_input`."""
    _NETWORK_GRIDS[owner] = network_grid


def get_network_grid(owner: object) -> NetworkGrid | None:
    """Return what `set_network_grid` recorded for `owner`, if anything."""
    return _NETWORK_GRIDS.get(owner) if isinstance(owner, nn.Module | Tensor) else None


def get_graph_orientation(graph: StoredGraph) -> np.ndarray:
    """Return the orientation of the images on which the network of `graph` was trained."""
    directions = [-1 if index in graph.flipped else 1 for index in range(3)]
    return np.column_stack([graph.axes, directions])


def reorients_input(model: nn.Module) -> bool:
    """Whether `model` holds an imported network whose own axis order is not RAS."""
    return any(
        isinstance(module, ImportedNetwork)
        and not np.array_equal(get_graph_orientation(module.graph), RAS)
        for module in model.modules()
    )


class ReorientedNetwork(nn.Module):
    """Calls `network` on images whose axes nibabel's `transform` has permuted and flipped."""

    def __init__(self, network: nn.Module, transform: np.ndarray) -> None:
        super().__init__()
        self.classifier = Classifier(network)
        self.network = self.classifier.model
        self.axes = tuple(np.argsort(transform[:, 0]).tolist())
        self.flipped = tuple(np.flatnonzero(transform[list(self.axes), 1] < 0).tolist())

    def forward(self, images: Tensor, covariates: Tensor | None = None) -> object:
        images = to_network_axes(images, self.axes, self.flipped).contiguous()
        is_available = covariates is not None and self.classifier.takes_covariates
        if is_available or self.classifier.needs_covariates:
            return self.network(images, covariates)
        return self.network(images)


def adapt_network(network: nn.Module, image: object, grid: Grid | None) -> nn.Module:
    """Return a module that takes images on `grid`, and gives them to `network` in its axis order.

    Args:
        network: The module to explain.
        image: The argument from which the voxels were read.
        grid: The grid of the voxels; None for a plain array.

    Returns:
        `network` itself if the orders agree, or if either is unknown.
    """
    if grid is None or (expected := _find_orientation(network, image, grid)) is None:
        return network
    transform = ornt_transform(io_orientation(grid.affine), expected)
    return network if np.array_equal(transform, RAS) else ReorientedNetwork(network, transform)


def _find_orientation(network: nn.Module, image: object, grid: Grid) -> np.ndarray | None:
    module = Classifier(network).model
    if (declared := get_network_grid(module)) is not None:
        # On any other grid, the affine may be a placeholder that says nothing about the axes.
        ras_affine = grid.affine @ inv_ornt_aff(io_orientation(grid.affine), grid.shape)
        if np.allclose(ras_affine, declared.grid.affine, atol=GRID_TOLERANCE_MM):
            return declared.orientation
    if any(isinstance(child, ImportedNetwork) for child in module.modules()):
        return RAS
    stored = get_network_grid(image)
    return None if stored is None else stored.orientation
