"""A model directory: model.json and safetensors files. Loading it never runs code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from bids_xai.errors import BadDataError
from bids_xai.files import compute_file_digest
from bids_xai.models.card import CARD_FILE, GRAPH_FILE, ModelCard, write_card
from bids_xai.models.imported import ImportedNetwork, StoredGraph
from bids_xai.models.limits import get_input_shape, make_model_error
from bids_xai.models.network import Network
from bids_xai.models.validation import (
    check_axes,
    check_graph,
    check_graph_tensors,
    check_network_cost,
    check_state_dict,
)

AnyNetwork = Network | ImportedNetwork
LOAD_ERRORS = (
    OSError,
    RuntimeError,
    SafetensorError,
    TypeError,
    ValueError,
    LookupError,
    ArithmeticError,
    msgspec.DecodeError,
)


def save_model(model_directory: Path, card: ModelCard, networks: Sequence[AnyNetwork]) -> ModelCard:
    """Write a model to a new directory.

    Args:
        model_directory: The directory to create.
        card: The model's card. Its checksums are replaced.
        networks: The network of each fold.

    Returns:
        The card, with the checksums of the written files.
    """
    model_directory.mkdir()
    for fold, network in enumerate(networks, 1):
        weights = {
            key: value.clone(memory_format=torch.contiguous_format)
            for key, value in network.state_dict().items()
        }
        (model_directory / f"fold-{fold}.safetensors").write_bytes(save(weights))
        if isinstance(network, ImportedNetwork):
            (model_directory / GRAPH_FILE).write_bytes(msgspec.json.encode(network.graph))
    card = replace(
        card,
        checksums={
            path.name: compute_file_digest(path) for path in sorted(model_directory.iterdir())
        },
    )
    write_card(model_directory, card)
    return card


def load_networks(model_directory: Path, card: ModelCard) -> list[AnyNetwork]:
    """Validate a model's files, and build its networks. None of them is run.

    Args:
        model_directory: The directory that contains the model's files.
        card: Its card, from `read_card`.

    Returns:
        The network of each fold, in evaluation mode.

    Raises:
        BadDataError: If a file is invalid or exceeds a limit of `models.limits`.
    """
    paths = [model_directory / f"fold-{fold}.safetensors" for fold in range(1, card.folds + 1)]
    if card.imported is None:
        return [_load_builtin(path, card).eval() for path in paths]
    graph = read_graph(model_directory)
    networks: list[AnyNetwork] = [_load_imported(path, card, graph).eval() for path in paths]
    with _attribute_errors_to(model_directory / CARD_FILE):
        if card.imported.has_feature_maps and graph.last_feature_map is None:
            raise ValueError(f"has_feature_maps is true, but {GRAPH_FILE} has no last_feature_map")
    return networks


def read_graph(model_directory: Path) -> StoredGraph:
    """Return the graph of the imported model in `model_directory`, with its axes checked."""
    path = model_directory / GRAPH_FILE
    with _attribute_errors_to(path):
        graph = msgspec.json.decode(path.read_bytes(), type=StoredGraph)
        check_axes(graph.axes, graph.flipped)
    return graph


@contextmanager
def _attribute_errors_to(path: Path) -> Iterator[None]:
    try:
        yield
    except BadDataError:
        raise
    except LOAD_ERRORS as error:
        raise make_model_error(path, error) from error


def _read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Copy the tensors, so that none is a memory map of a file that may change."""
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


def _load_imported(path: Path, card: ModelCard, graph: StoredGraph) -> ImportedNetwork:
    with _attribute_errors_to(path):
        tensors = _read_tensors(path)
        check_graph_tensors(tensors)
    with _attribute_errors_to(path.with_name(GRAPH_FILE)):
        check_graph(graph, card.network, tensors, fold_count=card.folds)
        return ImportedNetwork(card.network, graph, tensors)


def _load_builtin(path: Path, card: ModelCard) -> Network:
    # On the meta device, a card that claims a huge network allocates nothing.
    with _attribute_errors_to(path.with_name(CARD_FILE)), torch.device("meta"):
        network = Network(card.network)
    with _attribute_errors_to(path):
        tensors = _read_tensors(path)
        check_state_dict(network, tensors)
        network.load_state_dict(tensors, assign=True)
    with _attribute_errors_to(path.with_name(CARD_FILE)):
        check_network_cost(network, get_input_shape(card.network, card.input))
    return network
