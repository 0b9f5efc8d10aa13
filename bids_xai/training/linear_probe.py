"""A model's convolutional layers with a new linear head, as a `Network` that `Trainer` accepts."""

from dataclasses import replace

import numpy as np
import torch
from msgspec.structs import replace as replace_fields
from torch import Tensor, nn

from bids_xai.errors import UsageError
from bids_xai.models.architectures import Architecture
from bids_xai.models.imported import Call, ImportedNetwork
from bids_xai.models.network import Network
from bids_xai.models.storage import AnyNetwork

LINEAR_INPUTS = {"addmm.default": "mat1", "mm.default": "self"}
HEADLESS = Architecture(lambda stack: None, (), covariates=False, outputs=1, scales_inputs=False)


def attach_linear_head(source: AnyNetwork, output_count: int = 2) -> Network:
    """Return a copy of `source`'s features and input scaling, with a zeroed head.

    The result has `output_count` outputs, whatever the task of `source`.
    """
    network: Network
    if isinstance(source, ImportedNetwork):
        network = GraphWithHead(source, output_count)
    else:
        network = Network(replace(source.spec, linear_head=True, output_count=output_count))
        copied_prefixes = ("features.", "input_", "channel_means")
        state = {
            name: tensor
            for name, tensor in source.state_dict().items()
            if name.startswith(copied_prefixes)
        }
        network.load_state_dict(state, strict=False)
    for weight in network.dense.parameters():
        nn.init.zeros_(weight)
    return network.eval()


def set_head(network: Network, weights: np.ndarray, intercept: np.ndarray) -> None:
    """Copy a `Ridge`'s `weights` and `intercept` to the linear head of `network`."""
    weight, bias = network.dense.parameters()
    weight.data.copy_(torch.as_tensor(weights.T))
    bias.data.copy_(torch.as_tensor(intercept))


def to_storable_network(network: Network) -> AnyNetwork:
    """Return `network` in a form that `save_model` can store."""
    return network.export_network() if isinstance(network, GraphWithHead) else network


def unfreeze_last_convolutions(network: Network, count: int) -> None:
    """Enable gradients from the `count`-th last convolution of `network.features` onward."""
    for weight in reversed(list(network.features.parameters())):
        weight.requires_grad_(count > 0)
        count -= weight.ndim > 2


class GraphWithHead(Network):
    """An imported network whose last linear layer is replaced by a new one."""

    def __init__(self, source: ImportedNetwork, output_count: int) -> None:
        nn.Module.__init__(self)
        self.spec = replace(source.spec, output_count=output_count)
        self.architecture = HEADLESS
        self.features = _extract_trunk(source)  # type: ignore[assignment]
        with torch.no_grad():
            width = self.features(torch.zeros(1, *source.spec.input_shape)).shape[1]
        self.dense = nn.Sequential(nn.Linear(width, self.spec.score_count))
        self.register_buffer("input_scale", torch.tensor(1.0))
        self.register_buffer("temperature", torch.tensor(1.0))
        self.register_buffer("intercept", torch.zeros(self.spec.score_count).squeeze())

    def export_network(self) -> ImportedNetwork:
        """Return a single graph, with the calibration folded into its last layer."""
        trunk = self.features
        head = self.dense[0]
        assert isinstance(trunk, ImportedNetwork) and isinstance(head, nn.Linear)
        call_count = len(trunk.graph.calls)
        weight = f"weighthead{call_count}"
        bias = f"constanthead{call_count}"
        head_arguments = {
            "self": {"constant": bias},
            "mat1": {"value": call_count - 1},
            "mat2": {"weight": weight},
        }
        tensors: dict[str, Tensor] = trunk.state_dict() | {
            weight: head.weight.detach().T / self.temperature,
            bias: head.bias.detach() / self.temperature + self.intercept,
        }
        graph = replace_fields(
            trunk.graph, calls=[*trunk.graph.calls, Call("addmm.default", head_arguments)]
        )
        return ImportedNetwork(self.spec, graph, tensors).eval()


def _extract_trunk(source: ImportedNetwork) -> ImportedNetwork:
    """Return `source` up to its last linear layer or, if it has none, its last convolution."""
    calls = source.graph.calls
    input_names = LINEAR_INPUTS | {"convolution.default": "input"}
    last_call = next((call for call in reversed(calls) if call.operator in input_names), None)
    end_index = (
        last_call.arguments[input_names[last_call.operator]].get("value") if last_call else None
    )
    if not isinstance(end_index, int):
        raise UsageError("This network has no layers below its last one. Fine-tune another model.")
    flatten = Call("reshape.default", {"self": {"value": end_index}, "shape": [1, -1]})
    calls = [*calls[: end_index + 1], flatten]
    feature_map = source.graph.last_feature_map
    state = source.state_dict()
    # List the tensors in order of use, on which `unfreeze_last_convolutions` relies.
    items = (item for call in calls for item in call.arguments.values())
    names = [
        name
        for item in items
        for element in (item if isinstance(item, list) else [item])
        if isinstance(element, dict) and (name := element.get("weight") or element.get("constant"))
    ]
    retained_feature_map = (
        feature_map if feature_map is not None and feature_map <= end_index else None
    )
    graph = replace_fields(source.graph, calls=calls, last_feature_map=retained_feature_map)
    tensors = {name: state[name].clone() for name in names}
    return ImportedNetwork(replace(source.spec, output_count=1), graph, tensors)
