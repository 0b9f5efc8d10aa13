"""Hardware-dependent training settings: the compute dtype, the micro-batch size and transfers."""

import numpy as np
import torch
from torch import Tensor, nn

from bids_xai.models.network import Network
from bids_xai.torch_compat import supports_cpu_bfloat16

VALUES_PER_PASS = 300_000_000
"""The maximum number of stored activations (1.2 GB in float32). Larger batches are split."""
VALUES_PER_THREAD = 40_000_000
"""On a CPU, small micro-batches are faster: page faults cost more than most layers do."""
GPU_BYTES_PER_VALUE = 40
"""GPU memory for each stored activation: it leaves room for gradients and the cached scans."""

LayerInputs = dict[nn.Module, torch.Size]


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`, without waiting for the device's queued work."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def trace_input_shapes(network: Network, example: Tensor) -> LayerInputs:
    """Return the input shape of each layer of `network.features` for one scan, `example`."""
    shapes: LayerInputs = {}
    hooks = [
        layer.register_forward_pre_hook(
            lambda module, inputs: shapes.update({module: inputs[0].shape})
        )
        for layer in network.features.modules()
    ]
    with torch.no_grad():
        network.features.eval()(example[None])
    for hook in hooks:
        hook.remove()
    return shapes


def compute_micro_batch_size(
    shapes: LayerInputs, device: torch.device, *, has_batch_norm: bool
) -> int:
    """Return the number of scans per forward pass, given the layers' input `shapes`.

    With `has_batch_norm`, it is the most that fit, since the statistics are computed per pass.
    """
    max_value_count = VALUES_PER_PASS
    if device.type == "cpu" and not has_batch_norm:
        max_value_count = min(max_value_count, VALUES_PER_THREAD * torch.get_num_threads())
    if device.type == "cuda" and not has_batch_norm:
        total_bytes = torch.cuda.mem_get_info(device)[1]
        max_value_count = max(max_value_count, total_bytes // GPU_BYTES_PER_VALUE)
    return max(1, max_value_count // sum(shape.numel() for shape in shapes.values()))


def select_compute_dtype(device: torch.device, shapes: LayerInputs) -> torch.dtype:
    """Return a 16-bit dtype if `device` supports it natively; emulation is slower than float32."""
    if device.type == "cuda":
        supports_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if supports_bfloat16 else torch.float16
    # In bfloat16, oneDNN (torch 2.13) returns a wrong weight gradient for a convolution
    # whose input is thinner than its kernel. Require twice the kernel size as a margin.
    has_thin_input = any(
        isinstance(layer, nn.Conv2d | nn.Conv3d) and min(shape[2:]) < 2 * layer.kernel_size[0]
        for layer, shape in shapes.items()
    )
    use_bfloat16 = device.type == "cpu" and supports_cpu_bfloat16() and not has_thin_input
    return torch.bfloat16 if use_bfloat16 else torch.float32
