"""Find the logits of a network that ends in a softmax or a sigmoid."""

from typing import Any, NamedTuple

from torch import Tensor

from bids_xai.engine.graph.nodes import (
    Interceptor,
    bind_arguments,
    get_mutated_tensors,
    get_operator_name,
)
from bids_xai.engine.memory import shares_memory
from bids_xai.errors import UsageError

SOFTMAXES = {"_softmax", "_log_softmax", "softmax", "log_softmax"}
SIGMOIDS = {"sigmoid", "sigmoid_", "log_sigmoid_forward", "log_sigmoid"}
MAX_OUTPUT_SIZE = 2**16
"""In elements. A larger tensor is a feature map, and is not retained."""
LOGITS_REQUIRED_MESSAGE = (
    "The model returns probabilities whose logits cannot be found. Return the logits."
)


class OutputActivation(NamedTuple):
    output: Tensor
    logits: Tensor | None
    """None if they were overwritten, or if a softmax did not run over the classes."""


class OutputActivationFinder(Interceptor):
    """Records each softmax and sigmoid call. Inverting the output would lose saturated logits."""

    def __init__(self) -> None:
        super().__init__()
        self.activations: list[OutputActivation] = []

    def intercept(self, operator: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = get_operator_name(operator)
        result = operator(*args, **kwargs)
        if self.activations:
            for tensor in get_mutated_tensors(operator, bind_arguments(operator, args, kwargs)):
                self.activations = [
                    activation
                    for activation in self.activations
                    if not shares_memory(activation.output, tensor)
                ]
        if name in SOFTMAXES | SIGMOIDS and args[0].numel() <= MAX_OUTPUT_SIZE:
            logits = args[0]
            is_over_classes = (
                name in SIGMOIDS or logits.shape[args[1]] * len(logits) >= logits.numel()
            )
            output = result if isinstance(result, Tensor) else result[0]
            self.activations.append(
                OutputActivation(output, logits if is_over_classes and name[-1] != "_" else None)
            )
        return result

    def find_logits(self, output: Tensor) -> Tensor:
        """Return the input of the softmax or sigmoid that produced `output`, or else `output`."""
        for activation in self.activations:
            if shares_memory(activation.output, output):
                is_full_output = (
                    output.numel() == activation.output.numel() and output.is_contiguous()
                )
                if activation.logits is None or not is_full_output:
                    raise UsageError(LOGITS_REQUIRED_MESSAGE)
                return activation.logits.reshape(output.shape)
        return output
