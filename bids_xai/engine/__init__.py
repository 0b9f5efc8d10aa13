"""Patch evaluation for any torch module.

`trace_model` builds a `Plan` from one forward pass, and a `Backend` executes it for each patch of a
`PatchLayout`. Other packages import only from this module and from `bids_xai.engine.kernels`.

1. The forward pass is recorded as a graph of ATen operators. The graph also gives the field of
   view: the voxels that the network does not crop, skip or pool away.
2. Each background runs through the graph once, and its activations are saved.
3. A patch changes only its receptive field, so only the difference from the background is
   propagated, in a window that grows with each layer. A region's window is its bounding box. A
   patch that is equal in both images has an effect of exactly 0.
4. From the first operator that needs a full feature map, trials run in batches of full maps.

    plan, _ = trace_model(lambda images, _: model(images), image.clone(), None, to_device=to_device)
    backend = select_backend(device)(plan, to_device, cache_bytes=0)
    with torch.no_grad():
        logits = backend.evaluate_patches([ImagePair(background, source_image)], patches, progress)

Each of `backends`, `graph` and `kernels` may import only the later ones, and the engine imports
only `errors` and `torch_compat` from the rest of bids_xai. The explainers call it through
`explain.patch_evaluator.PatchEvaluator`, which falls back to full passes on
`UnsupportedModelError`.
"""

from bids_xai.engine.backends.batched.engine import BatchedBackend
from bids_xai.engine.backends.protocol import Backend, Background, ImagePair, ProgressCallback
from bids_xai.engine.backends.selection import select_backend
from bids_xai.engine.backends.streaming.engine import StreamingBackend
from bids_xai.engine.geometry import Box
from bids_xai.engine.graph.fast_pass import FastKernelMode
from bids_xai.engine.graph.field_of_view import FieldOfView
from bids_xai.engine.graph.nodes import (
    Graph,
    Node,
    UnsupportedModelError,
    convert_errors_to_unsupported,
)
from bids_xai.engine.graph.output_activation import LOGITS_REQUIRED_MESSAGE, OutputActivationFinder
from bids_xai.engine.graph.plan import Plan, trace_model
from bids_xai.engine.graph.recording import record_graph
from bids_xai.engine.patch_layout import BoxGrid, MaskedBoxes, Patch, PatchLayout

__all__ = [
    "LOGITS_REQUIRED_MESSAGE",
    "Backend",
    "Background",
    "BatchedBackend",
    "Box",
    "BoxGrid",
    "FastKernelMode",
    "FieldOfView",
    "Graph",
    "ImagePair",
    "MaskedBoxes",
    "Node",
    "OutputActivationFinder",
    "Patch",
    "PatchLayout",
    "Plan",
    "ProgressCallback",
    "StreamingBackend",
    "UnsupportedModelError",
    "convert_errors_to_unsupported",
    "record_graph",
    "select_backend",
    "trace_model",
]
