"""The choice of a backend for a device."""

import torch

from bids_xai.engine.backends.batched.engine import BatchedBackend
from bids_xai.engine.backends.streaming.engine import StreamingBackend
from bids_xai.engine.backends.windowed import WindowedBackend


def select_backend(device: torch.device) -> type[WindowedBackend]:
    """Return the backend class for a network on `device`.

    A CPU is limited by multiplications, of which the streaming backend needs the fewest. An
    accelerator is limited by operator calls, of which the batched backend needs the fewest.
    """
    return StreamingBackend if device.type == "cpu" else BatchedBackend
