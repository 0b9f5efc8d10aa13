"""Random networks of the supported layers, compared with full forward passes."""

import random

import pytest
import torch
from engine_checks import Apply, assert_matches_full_forward, get_backend, randomize_weights
from torch import nn
from torch.nn import functional

from bids_xai.engine import memory
from bids_xai.engine.backends.batched import engine as batched
from bids_xai.engine.backends.streaming import scheduling
from bids_xai.engine.graph.stages import nonlinear
from bids_xai.engine.kernels import convolution


def build_random_layer(rng, shape):
    """Return a layer or block for `shape` (1, channels, ...). torch may reject its arguments."""
    channels = shape[1]
    spatial_axis_count = len(shape) - 2
    conv = getattr(nn, f"Conv{spatial_axis_count}d")

    def sample_per_axis(low, high):
        return tuple(rng.randint(low, high) for _ in range(spatial_axis_count))

    def build_same_convolution(outputs=channels):
        return conv(
            channels, outputs, sample_per_axis(1, 4), padding="same", dilation=sample_per_axis(1, 2)
        )

    def build_convolution():
        groups = rng.choice([g for g in (1, 1, 2, channels) if channels % g == 0])
        steps = (
            rng.choice([1, sample_per_axis(1, 3)]),
            sample_per_axis(0, 3),
            rng.choice([1, sample_per_axis(1, 3)]),
        )
        outputs = groups * rng.randint(1, 3)
        bias = rng.random() < 0.5
        return conv(channels, outputs, sample_per_axis(1, 5), *steps, groups, bias)

    def build_pooling(kind, **options):
        kernel = sample_per_axis(1, 3)
        padding = [rng.randint(0, length // 2) for length in kernel]
        layer = getattr(nn, f"{kind}Pool{spatial_axis_count}d")
        return layer(
            kernel, sample_per_axis(1, 3), padding, ceil_mode=rng.random() < 0.5, **options
        )

    scale = torch.rand(shape[rng.randint(1, len(shape) - 1) :]) + 0.5
    pad_amounts = sample_per_axis(-1, 2)
    return rng.choice(
        [
            *[build_convolution] * 4,
            lambda: build_pooling("Max", dilation=sample_per_axis(1, 2)),
            lambda: nn.Sequential(nn.ReLU(), build_pooling("Max")),
            lambda: build_pooling("Avg", count_include_pad=rng.random() < 0.5),
            lambda: build_pooling("Avg", divisor_override=3),
            lambda: getattr(nn, f"BatchNorm{spatial_axis_count}d")(channels),
            lambda: rng.choice([nn.ReLU, nn.ELU, nn.SiLU, nn.Hardswish, nn.ReLU6])(inplace=True),
            lambda: rng.choice([nn.GELU(), nn.Tanh(), nn.PReLU(channels), nn.LeakyReLU(0.2)]),
            lambda: Apply(lambda x, f: f(x).add_(x).relu_(), build_same_convolution()),
            lambda: Apply(
                lambda x, f, g: torch.sub(f(x), g(x), alpha=0.5),
                build_same_convolution(),
                build_same_convolution(),
            ),
            lambda: Apply(
                lambda x, f: torch.cat([x, f(x).relu(), x], dim=1), build_same_convolution(2)
            ),
            lambda: Apply(lambda x, f: x * f(x).sigmoid(), build_same_convolution(1)),
            lambda: Apply(lambda x: (x - scale.to(x)) / scale.to(x)),
            lambda: Apply(lambda x: torch.cat([scale.to(x) - x, torch.ones_like(x[:, :1])], dim=1)),
            lambda: Apply(lambda x: torch.maximum(x.tanh() * scale.to(x), -scale.to(x) / 4)),
            lambda: Apply(lambda x: functional.pad(x, (*pad_amounts, *pad_amounts), value=0.3)),
            lambda: Apply(lambda x: x[:, :, 1:, :-1]),
        ]
    )()


def build_random_network(rng, shape, dense_layer):
    input_selection = rng.choice(
        [
            nn.Identity(),
            Apply(lambda x: x.flip(2)[..., 1:, ::2].transpose(2, 4)),
            Apply(lambda x: x.movedim(3, 2)[:, :, 1::3].flatten(1, 2)),
        ]
    )
    features = input_selection(torch.randn(1, *shape))
    conv = getattr(nn, f"Conv{features.ndim - 2}d")
    kernel, stride = rng.choice([(3, 1), (5, 2), (7, 2), (7, 3)])
    layers = [input_selection, conv(features.shape[1], 4, kernel, stride, rng.randint(2, 3))]
    features = layers[1](features)
    while len(layers) < 9:
        layer = build_random_layer(rng, features.shape).eval()
        if dense_layer and len(layers) == 5:
            layer = dense_layer(features.shape[1])
        try:
            output = layer(features.clone())
        except (RuntimeError, ValueError):
            continue
        if min(output.shape[2:]) >= 2 and output.isfinite().all():
            layers.append(layer)
            features = output
    head = rng.choice([nn.Flatten(), Apply(lambda x: x.mean(dim=list(range(2, x.ndim))))])
    return randomize_weights(nn.Sequential(*layers, head, nn.Linear(head(features).shape[1], 2)))


def build_gate(channels):
    def excite(x, layer):
        weights = layer(x.flatten(2).mean(dim=2)).sigmoid()
        return x * weights.view(*weights.shape, *[1] * (x.ndim - 2))

    return Apply(excite, nn.Linear(channels, channels))


def build_attention(channels):
    def attend(x, layer):
        tokens = x.flatten(2).transpose(1, 2)
        return x + layer(tokens, tokens, tokens)[0].transpose(1, 2).reshape(x.shape)

    return Apply(attend, nn.MultiheadAttention(channels, 1, batch_first=True))


def build_group_norm(channels):
    return nn.GroupNorm(1, channels)


def build_instance_norm(channels):
    return Apply(lambda x: functional.instance_norm(x, eps=0.1))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.usefixtures("each_backend", "each_device")
@pytest.mark.parametrize("seed", range(120))
def test_random_graph_matches_full_forward(seed, monkeypatch):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    # Fill uninitialised memory with NaN, so that it cannot be zero by chance.
    original_new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda *args: original_new_empty(*args).fill_(torch.nan)
    )
    if seed % 2:  # Force the code paths for large layers.
        monkeypatch.setattr(convolution, "MIN_TOOM_COOK_PRODUCTS", 0)
        monkeypatch.setattr(convolution, "MIN_WINOGRAD_PLANE_SIZE", 0)
        monkeypatch.setattr(memory, "SLAB_VALUES", 500)
        monkeypatch.setattr(nonlinear, "MAX_SAVED_OUTPUT_BYTES", 0)
        monkeypatch.setattr(batched, "MAX_CPU_CHUNK_VALUES", 20_000)
        monkeypatch.setattr(batched, "MAX_GPU_CHUNK_VALUES", 20_000)
        monkeypatch.setattr(scheduling, "MAX_PENDING_BYTES", 20_000)
    shape = (rng.choice([1, 1, 2]), *(rng.randint(12, 19) for _ in range(3)))
    dense_layer = (
        [build_gate, build_attention, build_group_norm, build_instance_norm][seed % 4]
        if seed % 5 == 0
        else None
    )
    with torch.no_grad():
        model = build_random_network(rng, shape, dense_layer)
    size = [rng.randint(4, 10) for _ in range(3)]
    stride = [length - rng.randint(0, 1) for length in size]
    backend = get_backend(
        assert_matches_full_forward(model, shape, size, stride, require_nonzero_effect=False)
    )
    assert backend
    if not dense_layer:
        # Only the head is dense, unless every window has grown into a whole feature map.
        assert backend.plan.dense_nodes[0].name in ("view", "_unsafe_view", "addmm", "convolution")
        assert backend.plan.first_unsupported_node is None
