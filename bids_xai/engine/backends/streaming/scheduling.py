"""Stream windows through the stages, and batch those of equal shape at each convolution."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from bids_xai.engine.graph.nodes import Node
from bids_xai.engine.graph.selection import PatchWindows
from bids_xai.engine.graph.stages.convolution import Convolution, Operand
from bids_xai.engine.graph.stages.stage import SavedActivations, Stage, Window

MAX_PENDING_BYTES = 2**27
"""Above this, partial batches are flushed, so memory does not grow with the patch count."""


@dataclass
class Batch:
    stage: Convolution
    members: list[PatchWindows] = field(default_factory=list)
    operands: list[Operand] = field(default_factory=list)
    nbytes: int = 0


class Scheduler:
    """Schedules one sequence of patches against one batch of backgrounds."""

    def __init__(
        self,
        stages: Sequence[Stage],
        nodes_to_free: Sequence[Sequence[Node]],
        saved_activations: Sequence[SavedActivations],
    ) -> None:
        self.stages = stages
        self.nodes_to_free = nodes_to_free
        self.saved_activations = saved_activations
        self.ready: list[tuple[int, PatchWindows]] = []
        """Patch groups that can advance, each with the index of its next stage."""
        self.pending_batches: dict[tuple[int, Hashable], Batch] = {}
        self.pending_bytes = 0

    def run_stages(self, source: Iterable[PatchWindows]) -> Iterator[PatchWindows]:
        """Yield each item of `source` after the last stage, in arbitrary order."""
        source = iter(source)
        while True:
            if self.ready:
                start_index, member = self.ready.pop()
                if self._advance_to_convolution(start_index, member):
                    yield member
            elif self.pending_bytes > MAX_PENDING_BYTES:
                self._flush_batch(
                    max(self.pending_batches, key=lambda key: self.pending_batches[key].nbytes)
                )
            elif new_member := next(source, None):
                self.ready.append((0, new_member))
            elif self.pending_batches:
                # Flush the earliest stage first, since its outputs may fill later batches.
                self._flush_batch(min(self.pending_batches, key=lambda key: key[0]))
            else:
                return

    def _advance_to_convolution(self, start_index: int, member: PatchWindows) -> bool:
        """Run stages until a convolution enqueues `member`. Return True if all stages are done."""
        windows = member.windows
        for index in range(start_index, len(self.stages)):
            stage = self.stages[index]
            inputs: list[Window | None] = [windows.get(node) for node in stage.inputs]
            for node in self.nodes_to_free[index]:
                windows.pop(node, None)
            if isinstance(stage, Convolution):
                if inputs[0] and (operand := stage.prepare_operand(inputs[0])):
                    self._enqueue_operand(index, stage, member, operand)
                    return False
            elif any(inputs) and (
                output := stage.propagate_windows(inputs, self.saved_activations[index])
            ):
                windows[stage.output] = output
        return True

    def _enqueue_operand(
        self, index: int, stage: Convolution, member: PatchWindows, operand: Operand
    ) -> None:
        key = index, operand.batch_key
        batch = self.pending_batches.get(key) or self.pending_batches.setdefault(key, Batch(stage))
        batch.members.append(member)
        batch.operands.append(operand)
        nbytes = operand.delta.nbytes + sum(
            window.delta.nbytes for window in member.windows.values()
        )
        batch.nbytes += nbytes
        self.pending_bytes += nbytes
        if len(batch.members) >= stage.get_batch_size(operand):
            self._flush_batch(key)

    def _flush_batch(self, key: tuple[int, Hashable]) -> None:
        batch = self.pending_batches.pop(key)
        self.pending_bytes -= batch.nbytes
        for member, window in zip(
            batch.members, batch.stage.convolve_batch(batch.operands), strict=True
        ):
            member.windows[batch.stage.output] = window
            self.ready.append((key[0] + 1, member))
