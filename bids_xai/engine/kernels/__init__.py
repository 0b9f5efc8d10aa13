"""Direct, Winograd and Toom-Cook convolution, for inference and for training."""

from bids_xai.engine.geometry import Axis, compute_sliding_axes
from bids_xai.engine.kernels.convolution import compute_convolution
from bids_xai.engine.kernels.space_to_depth import SpaceToDepth, benefits_from_space_to_depth
from bids_xai.engine.kernels.toom_cook import MAX_TAPS
from bids_xai.engine.kernels.winograd import DirectConvolution, Gradients, WinogradConvolution
from bids_xai.engine.memory import to_channels_last

__all__ = [
    "MAX_TAPS",
    "Axis",
    "DirectConvolution",
    "Gradients",
    "SpaceToDepth",
    "WinogradConvolution",
    "benefits_from_space_to_depth",
    "compute_convolution",
    "compute_sliding_axes",
    "to_channels_last",
]
