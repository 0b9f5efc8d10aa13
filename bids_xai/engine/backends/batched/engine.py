"""The batched backend, in which all windows of a stage have one shape.

Each window is padded to the largest, so a stage takes a few operator calls for a whole chunk of
patches. That costs more multiplications than streaming, but keeps a GPU busy.
"""

from collections.abc import Iterator, Mapping
from functools import reduce
from math import prod

import numpy as np
import torch
from torch import Tensor

from bids_xai.engine.backends.batched.inputs import PatchProjection, project_patches
from bids_xai.engine.backends.batched.stages import compute_delta
from bids_xai.engine.backends.batched.windows import (
    Boxes,
    Spans,
    WindowBatch,
    compute_affected_spans,
    extract_shared,
)
from bids_xai.engine.backends.windowed import Activations, FrontierBatch, WindowedBackend
from bids_xai.engine.graph.nodes import Node
from bids_xai.engine.graph.stages.linear import GlobalMean
from bids_xai.engine.patch_layout import BoxGrid, PatchLayout

MAX_CPU_CHUNK_VALUES = 2**24
MAX_GPU_CHUNK_VALUES = 2**26
"""The element count of the largest window tensor of a chunk. A stage holds a few at once."""


class BatchedBackend(WindowedBackend):
    """Runs each stage once for each chunk of patches."""

    def propagate_patches(
        self, deltas: Mapping[Node, Tensor], activations: Activations, patches: PatchLayout
    ) -> Iterator[FrontierBatch]:
        """Implement `WindowedBackend.propagate_patches`."""
        first_delta = next(iter(deltas.values()))
        pair_count = len(first_delta)
        projections = {
            selection.node: project_patches(selection, patches, first_delta.device)
            for selection in self.plan.selections
        }
        spans = {node: projection.spans for node, projection in projections.items()}
        for stage in self.plan.stages:
            input_spans = [spans[node] for node in stage.inputs]
            spans[stage.output] = compute_affected_spans(input_spans, stage.axes)

        means = {stage.output for stage in self.plan.stages if isinstance(stage, GlobalMean)}
        indices = self._list_patches(patches, projections)
        max_values = MAX_CPU_CHUNK_VALUES if first_delta.is_cpu else MAX_GPU_CHUNK_VALUES
        chunk_size = max(max_values // (pair_count * self._count_largest_window(spans)), 1)
        for start in range(0, len(indices), chunk_size):
            chunk = indices[start : start + chunk_size]
            boxes = {
                node: _fit_boxes(node_spans.select_patches(chunk), node)
                for node, node_spans in spans.items()
                if node not in means
            }
            windows = {
                node: _build_input_window(deltas[node], projection, chunk, boxes[node])
                for node, projection in projections.items()
            }
            # A patch that changes nothing keeps the background's output, bit for bit.
            has_change = torch.stack(
                [window.delta.flatten(1).any(dim=1) for window in windows.values()]
            )
            changed_rows = np.flatnonzero(has_change.any(dim=0).cpu().numpy())
            if len(changed_rows):
                self._run_stages(windows, boxes, activations)
                yield from self._add_backgrounds(
                    windows, activations, chunk, changed_rows, pair_count
                )

    def _list_patches(
        self, patches: PatchLayout, projections: Mapping[Node, PatchProjection]
    ) -> np.ndarray:
        """Return the indices of the patches to evaluate, with those of similar size together."""
        is_selected = self.field_of_view.compute_patch_mask(patches)
        if isinstance(patches, BoxGrid) and patches.selection_mask is not None:
            is_selected = is_selected & patches.selection_mask
        indices = np.flatnonzero(is_selected.numpy())
        spans = next(iter(projections.values())).spans.select_patches(indices)
        return indices[(spans.stops - spans.starts).clip(min=0).prod(axis=1).argsort(kind="stable")]

    def _count_largest_window(self, spans: Mapping[Node, Spans]) -> int:
        """Return the most values that one trial has in the input or output of any stage."""
        counts = []
        for stage in self.plan.stages:
            outputs = Boxes(np.zeros(len(stage.axes), int), spans[stage.output].shape)
            fields = outputs.compute_receptive_fields(stage.axes)
            counts.append(stage.output.shape[1] * prod(outputs.shape))
            counts.append(stage.inputs[0].shape[1] * prod(fields.shape))
        return max(counts)

    def _run_stages(
        self,
        windows: dict[Node, WindowBatch],
        boxes: Mapping[Node, Boxes],
        activations: Activations,
    ) -> None:
        """Replace the input `windows`, in place, with those at the frontier."""
        for index, stage in enumerate(self.plan.stages):
            inputs = [windows[node] for node in stage.inputs]
            for node in self.nodes_to_free[index]:
                del windows[node]
            no_axes = Boxes(inputs[0].boxes.origins[:, :0], [])
            output_boxes = boxes.get(stage.output, no_axes)
            delta = compute_delta(stage, inputs, output_boxes, activations[index])
            windows[stage.output] = WindowBatch(output_boxes, delta)

    def _add_backgrounds(
        self,
        windows: Mapping[Node, WindowBatch],
        activations: Activations,
        chunk: np.ndarray,
        changed_rows: np.ndarray,
        pair_count: int,
    ) -> Iterator[FrontierBatch]:
        """Yield the full feature maps at the frontier, for the `changed_rows` of `chunk`."""
        batch_size = max(self.dense_row_count // pair_count, 1)
        for start in range(0, len(changed_rows), batch_size):
            rows = changed_rows[start : start + batch_size]
            features = self.repeat_frontier(activations, len(rows), pair_count)
            for node, node_features in features.items():
                windows[node].add_to_features(node_features, rows)
            yield FrontierBatch(chunk[rows].tolist(), features)


def _fit_boxes(spans: Spans, node: Node) -> Boxes:
    return Boxes(spans.compute_origins(node.shape[2:]), spans.shape)


def _build_input_window(
    delta: Tensor, projection: PatchProjection, chunk: np.ndarray, boxes: Boxes
) -> WindowBatch:
    masks = projection.compute_masks(chunk, boxes)
    return WindowBatch(boxes, extract_shared(delta, boxes) * reduce(torch.logical_and, masks))
