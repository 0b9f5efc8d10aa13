"""The serialised form of an imported network: a JSON list of operator calls, and its weights."""

from collections.abc import Mapping
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn

from bids_xai.errors import UsageError
from bids_xai.models.network import pad_outputs
from bids_xai.models.operators import find_operator
from bids_xai.models.spec import NetworkSpec

IMAGE = "image"
COVARIATES = "covariates"
RELU = "relu.default"
DEFAULT_COVARIATES = (70.0, 0.5)
DTYPES = {
    str(dtype): dtype
    for dtype in (
        *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
        *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
    )
}
CONTIGUOUS_ARGUMENTS = {
    "native_group_norm.default": ("input", "weight", "bias"),
    "native_batch_norm.default": ("weight", "bias", "running_mean", "running_var"),
}
"""A graph may pass any view for these, and a kernel must not read past its memory."""


class Call(Struct, frozen=True, omit_defaults=True):
    """One operator call. Later calls refer to its result by its index in the graph.

    An argument is a JSON value, a list, or an object with one key: "value" for the image, the
    covariates or an earlier call; "weight" or "constant" for a stored tensor; "dtype"; or "number"
    for a non-finite float, which JSON cannot represent.
    """

    operator: str
    arguments: dict[str, Any]
    result: int | None = None
    """The index of the result to use, if the operator has several."""


class StoredGraph(Struct, frozen=True, kw_only=True):
    """A graph from one image to its scores, as `network.compute_scores` defines them."""

    axes: tuple[int, int, int]
    """For each network axis, the corresponding axis of an RAS image."""
    flipped: tuple[int, ...]
    """The network axes whose direction is opposite to RAS."""
    calls: list[Call]
    last_feature_map: int | None
    """The index of the call to which Grad-CAM applies."""


class ImportedNetwork(nn.Module):
    """Maps RAS images (N, C, X, Y, Z), and optionally age and sex (N, 2), to (N, outputs).

    These are logits, of which the first is zero, or one quantity.
    """

    target_index: int | None = None
    """As `Network.target_index`."""

    def __init__(
        self, spec: NetworkSpec, graph: StoredGraph, tensors: Mapping[str, Tensor]
    ) -> None:
        super().__init__()
        self.spec = spec
        self.graph = graph
        for call in graph.calls:
            find_operator(call.operator)
        for name, tensor in tensors.items():
            if name.startswith("weight"):
                self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
            else:
                self.register_buffer(name, tensor)
        # Captum registers its hooks on modules, so these calls need to be modules.
        self.last_feature_layer = nn.Identity()
        self.relus = nn.ModuleDict(
            {
                str(index): nn.ReLU()
                for index, call in enumerate(graph.calls)
                if call.operator == RELU
            }
        )
        self.last_uses = {
            value: index for index, call in enumerate(graph.calls) for value in get_input_keys(call)
        }

    def scale_scans(self, images: Tensor) -> Tensor:
        """Return `images` unchanged: an imported network has no per-scan scaling."""
        return images

    def to_image_axes(self, feature_map: Tensor) -> Tensor:
        """Return `feature_map` (N, C, ...) with its spatial axes in the image's order."""
        restored = feature_map.flip([2 + axis for axis in self.graph.flipped])
        return restored.movedim((2, 3, 4), tuple(2 + axis for axis in self.graph.axes))

    def forward(self, images: Tensor, covariates: Tensor | None = None) -> Tensor:
        if tuple(images.shape[1:]) != self.spec.input_shape:
            raise UsageError(
                f"This network takes images of shape (N, C, X, Y, Z) with (C, X, Y, Z) = "
                f"{self.spec.input_shape}; got {tuple(images.shape)}."
            )
        defaults = images.new_tensor(DEFAULT_COVARIATES).expand(len(images), 2)
        covariates = (
            defaults if covariates is None else covariates.where(~covariates.isnan(), defaults)
        )
        images = to_network_axes(images, self.graph.axes, self.graph.flipped)
        if len(images) == 1:
            outputs = self._run_graph(images, covariates)
        else:  # The graph's shapes are those of one image.
            outputs = torch.cat(list(map(self._run_graph, images.split(1), covariates.split(1))))
        return pad_outputs(outputs, self.spec.output_count)

    def _run_graph(self, image: Tensor, covariates: Tensor) -> Tensor:
        values: dict[int | str, Tensor] = {IMAGE: image, COVARIATES: covariates}
        for index, call in enumerate(self.graph.calls):
            arguments = {
                name: self._decode_argument(raw_argument, values)
                for name, raw_argument in call.arguments.items()
            }
            for name in CONTIGUOUS_ARGUMENTS.get(call.operator, ()):
                if arguments[name] is not None:
                    arguments[name] = arguments[name].contiguous()
            if call.operator == RELU:
                result = self.relus[str(index)](arguments["self"])
            else:
                result = find_operator(call.operator)(**arguments)
            result = result if call.result is None else result[call.result]
            if index == self.graph.last_feature_map:
                result = self.last_feature_layer(result)
            values[index] = result
            for value in get_input_keys(call):
                if self.last_uses[value] == index:
                    del values[value]
        return result.reshape(1, -1)

    def _decode_argument(self, argument: Any, values: Mapping[int | str, Tensor]) -> Any:
        match argument:
            case list():
                return [self._decode_argument(raw_argument, values) for raw_argument in argument]
            case {"value": value}:
                return values[value]
            case {"weight": name}:
                return self.get_parameter(name)
            case {"constant": name}:
                return self.get_buffer(name)
            case {"dtype": name}:
                return DTYPES[name]
            case {"number": text}:
                return float(text)
        return argument


def get_input_keys(call: Call) -> set[int | str]:
    """Return the keys of the graph inputs and earlier results that `call` reads."""
    arguments = (
        argument if isinstance(argument, list) else [argument]
        for argument in call.arguments.values()
    )
    items = (item for argument in arguments for item in argument)
    return {item["value"] for item in items if isinstance(item, dict) and "value" in item}


def to_network_axes(images: Tensor, axes: tuple[int, ...], flipped: tuple[int, ...]) -> Tensor:
    """Return RAS `images` (N, C, X, Y, Z) permuted by `axes`, then reversed along `flipped`."""
    if axes != (0, 1, 2):
        images = images.permute(0, 1, *(2 + axis for axis in axes))
    return images.flip([2 + axis for axis in flipped]) if flipped else images
