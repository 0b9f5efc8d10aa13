"""The streaming backend, in which each patch has a window of its own shape.

It does the fewest multiplications, in many small operator calls, which suits a CPU.
"""

from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor

from bids_xai.engine.backends.streaming.scheduling import Scheduler
from bids_xai.engine.backends.windowed import Activations, FrontierBatch, WindowedBackend
from bids_xai.engine.geometry import crop_to_box
from bids_xai.engine.graph.nodes import Node
from bids_xai.engine.graph.selection import PatchWindows, generate_input_windows
from bids_xai.engine.patch_layout import PatchLayout


class StreamingBackend(WindowedBackend):
    """Streams windows through the stages, and batches those that have the same shape."""

    def propagate_patches(
        self, deltas: Mapping[Node, Tensor], activations: Activations, patches: PatchLayout
    ) -> Iterator[FrontierBatch]:
        """Implement `WindowedBackend.propagate_patches`."""
        pair_count = len(next(iter(deltas.values())))
        scheduler = Scheduler(self.plan.stages, self.nodes_to_free, activations)
        members = scheduler.run_stages(
            generate_input_windows(self.plan.selections, deltas, patches)
        )
        for batch in _split_into_batches(members, self.dense_row_count // pair_count):
            patch_counts = [len(member.patch_indices) for member in batch]
            features = self.repeat_frontier(activations, sum(patch_counts), pair_count)
            for node, rows in features.items():
                for member, member_rows in zip(batch, rows.split(patch_counts), strict=True):
                    if window := member.windows.get(node):
                        crop_to_box(member_rows, window.box).add_(window.delta)
            indices = [index for member in batch for index in member.patch_indices]
            yield FrontierBatch(indices, features)


def _split_into_batches(
    members: Iterable[PatchWindows], min_patch_count: int
) -> Iterator[list[PatchWindows]]:
    batch = []
    patch_count = 0
    for member in members:
        if member.windows:
            batch.append(member)
            patch_count += len(member.patch_indices)
        if batch and patch_count >= min_patch_count:
            yield batch
            batch = []
            patch_count = 0
    if batch:
        yield batch
