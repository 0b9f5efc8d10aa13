"""A whole Swap Test against Captum and against a batched channels-last loop, on one thread.

    python benchmarks/explain.py [NETWORK[:PATCH] ...]

The public `swap_test` is timed in a separate process, with tracing and verification: its first
call, in which torch also compiles its kernels, and a second one on new images unless the first took
long. A peer costs the same for every patch, so it is warmed up, timed on some patches and scaled.
Time does not depend on the weights. The images are noise, so that no patch is equal in two of them
and skipped. `explain_published.py` times qiu2022.

Each peer runs at its fastest batch size.
"""

import runpy
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
from captum.attr import Occlusion
from timing import get_peak_memory_mb, measure_cpu_seconds, print_table
from torch import Tensor, nn

from bids_xai import build_model, swap_test
from bids_xai.engine.kernels import to_channels_last
from bids_xai.explain.patches import Patches
from bids_xai.models.network import Network

EXTERNAL_NETWORKS = runpy.run_path(
    str(Path(__file__).parents[1] / "tests/engine/foreign_networks.py")
)
CUBE = (1, 100, 100, 100)
CLINICA = (1, 169, 208, 179)
BIOBANK = (1, 160, 192, 160)
PATCH_COUNTS = (1, 2, 4, 5, 10, 20, 25, 50, 100)
PEER_SECONDS = 0.8
SECOND_CALL_SECONDS = 4


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    batches: tuple[int, ...]
    """The batch sizes that the peers may choose from."""
    references: int
    patch_sizes: tuple[int, ...] = (20,)
    """In voxels. A voxel is 1 mm, and for qdl about 2 mm."""


CASES = {
    "alexnet-2dc": Case(partial(build_model, "alexnet-2dc"), CUBE, (1, 2, 5, 25, 100), 5, (20, 10)),
    "vgg16-2dc": Case(partial(build_model, "vgg16-2dc"), CUBE, (1, 5, 25), 5, (20, 10)),
    "alexnet-3d": Case(partial(build_model, "alexnet-3d"), CUBE, (1, 2, 5, 25), 5, (20, 10)),
    "vgg16-3d": Case(partial(build_model, "vgg16-3d"), CUBE, (1, 2), 5, (20, 10)),
    "vggnet-3d": Case(partial(build_model, "vggnet-3d"), CUBE, (1, 2), 5),
    "resnet-3d": Case(partial(build_model, "resnet-3d"), CUBE, (1, 2), 1),
    "qdl": Case(partial(build_model, "qdl"), (46, 128, 128, 48), (1,), 1),
    "conv5-fc3": Case(
        partial(EXTERNAL_NETWORKS["build_conv5_fc3"], CLINICA[1:]), CLINICA, (1, 2), 1
    ),
    "sfcn": Case(partial(EXTERNAL_NETWORKS["SFCN"], BIOBANK[1:], class_count=2), BIOBANK, (1,), 1),
    "resnet18": Case(EXTERNAL_NETWORKS["ResNet"], CUBE, (1,), 1),
    "densenet121": Case(EXTERNAL_NETWORKS["DenseNet"], CUBE, (1, 2), 1),
}

Forward = Callable[[Tensor], Tensor | list[Tensor]]
Peer = Callable[[nn.Module, Tensor, Tensor, int, int], Callable[[], object]]


def make_inputs(name: str, reference_count: int) -> tuple[nn.Module, Tensor, Tensor]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    images = torch.rand(1 + reference_count, *CASES[name].shape)
    return CASES[name].build().eval(), images[0], images[1:]


def time_swap_test(name: str, size: int) -> tuple[list[float], float]:
    model, image, references = make_inputs(name, CASES[name].references)
    seconds: list[float] = []
    while len(seconds) < 2 and sum(seconds) < SECOND_CALL_SECONDS:
        image.uniform_(), references.uniform_()
        seconds.append(
            measure_cpu_seconds(lambda: swap_test(model, image, references, patch_size=size))
        )
    return seconds, get_peak_memory_mb()


def compute_probability(forward: Forward, images: Tensor) -> Tensor:
    logits = forward(images)
    return (logits[0] if isinstance(logits, list) else logits).flatten(1).softmax(dim=1)[:, 1]


def make_captum_job(
    model: nn.Module, image: Tensor, reference: Tensor, batch_size: int, count: int
) -> Callable[[], object]:
    """Return a job that runs `Occlusion` with `count` windows; their shape has no cost."""
    axis_length = image.shape[1]
    window, steps = (
        (len(image), length, *image.shape[2:]) for length in (axis_length - count + 1, 1)
    )
    occlusion = Occlusion(partial(compute_probability, model))
    return lambda: occlusion.attribute(
        reference[None], window, steps, image[None], perturbations_per_eval=batch_size
    )


def make_loop_job(
    model: nn.Module, image: Tensor, reference: Tensor, batch_size: int, count: int
) -> Callable[[], object]:
    """Return a job that runs batches of swapped images with channels-last convolutions."""
    background = reference[None] if takes_slices(model) else to_channels_last(reference[None])
    return partial(
        swap_in_batches, optimise_layout(model), image[None], background, batch_size, count
    )


def make_sliced_loop_job(
    model: Network, image: Tensor, reference: Tensor, batch_size: int, count: int
) -> Callable[[], object]:
    """Return the loop optimised for 2D+C: slices are selected and scaled once, before timing."""
    optimised = optimise_layout(model)
    source_image, background = (
        model.standardise_input(model.select_input(volume[None])) for volume in (image, reference)
    )

    def forward(slices: Tensor) -> Tensor:
        return optimised.compute_logits(optimised.pool_features(optimised.features(slices)))

    return partial(
        swap_in_batches, forward, source_image, to_channels_last(background), batch_size, count
    )


def takes_slices(model: nn.Module) -> bool:
    return isinstance(model, Network) and model.spec.slice_axis is not None


def optimise_layout(model: nn.Module) -> nn.Module:
    layout = torch.channels_last if takes_slices(model) else torch.channels_last_3d
    optimised = deepcopy(model)
    for layer in optimised.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            layer.to(memory_format=layout)
    return optimised


def swap_in_batches(
    forward: Forward, source_image: Tensor, background: Tensor, batch_size: int, count: int
) -> None:
    box = [slice(20)] * (source_image.ndim - 2)
    for _ in range(count // batch_size):
        images = torch.cat([background] * batch_size)
        images[..., *box] = source_image[..., *box]
        compute_probability(forward, images)


@torch.no_grad()
def measure_seconds_per_patch(peer: Peer, name: str) -> tuple[float, int]:
    """Return the seconds per patch at the peer's fastest batch size, and that size."""
    model, image, (reference,) = make_inputs(name, 1)
    timings = []
    for batch_size in CASES[name].batches:
        batch_seconds = measure_cpu_seconds(peer(model, image, reference, batch_size, batch_size))
        counts = [count for count in PATCH_COUNTS if count % batch_size == 0]
        count = max(
            [batch_size]
            + [count for count in counts if batch_seconds * count / batch_size < PEER_SECONDS]
        )
        passes = count + (peer is make_captum_job)  # It also runs the reference itself.
        timings.append(
            (
                measure_cpu_seconds(peer(model, image, reference, batch_size, count)) / passes,
                batch_size,
            )
        )
    return min(timings)


def generate_rows(choice: str) -> Iterator[list[object]]:
    name, *sizes = choice.split(":")
    case = CASES[name]
    # A q-space pass takes seconds, nearly all of them in the network, whoever calls it.
    peers = (
        None if name == "qdl" else make_captum_job,
        make_loop_job,
        make_sliced_loop_job if name.endswith("2dc") else None,
    )
    costs = [peer and measure_seconds_per_patch(peer, name) for peer in peers]
    for size in map(int, sizes or case.patch_sizes):
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            seconds, memory = executor.submit(time_swap_test, name, size).result()
        row: list[object] = [name, size, case.references, seconds[0], seconds[-1], round(memory)]
        for cost in costs:
            if cost is None:
                row += ["", ""]
                continue
            total = cost[0] * case.references * (1 + len(Patches(case.shape[1:], size)))
            row += [f"{total:.4g} (batch {cost[1]})", f"{total / seconds[-1]:.1f}x"]
        yield row


if __name__ == "__main__":
    header = ["Network", "Patch, voxels", "References", "First call, s", "Ours, s", "Peak, MB"]
    header += ["Captum, s", "Speed-up", "Loop, s", "Speed-up", "Sliced loop, s", "Speed-up"]
    print_table(header, (row for choice in sys.argv[1:] or CASES for row in generate_rows(choice)))
