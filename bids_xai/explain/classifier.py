"""Wrap a torch module as a function from images to a class's log-odds, or to a quantity."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from bids_xai.engine import LOGITS_REQUIRED_MESSAGE, OutputActivationFinder
from bids_xai.errors import UsageError
from bids_xai.models.imported import ImportedNetwork
from bids_xai.models.network import Ensemble, Network
from bids_xai.torch_compat import FULL_PRECISION, get_script_arguments, unwrap_compiled_module

CPU_BATCH_VOXELS = 2**21
"""Larger batches overflow the CPU cache and are no faster."""
GPU_BATCH_VOXELS = 2**23


class Classifier:
    """Calls a model on its device and in its dtype, with covariates only if it accepts them.

    Args:
        model: Maps images (N, C, X, Y, Z), and optionally age and sex (N, 2), to logits
            (N, classes), or to one logit or quantity. A final softmax or sigmoid is skipped.
        target: The class whose log-odds against the rest are computed. By default a stored
            model's own target, or else 1 of two classes. A single output is the logit of class 1,
            so 0 negates it.
        output: The index or key of the logits, if the model returns a list, a tuple or a dict.
    """

    def __init__(
        self, model: nn.Module, *, target: int | None = None, output: int | str | None = None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"The model must be a torch.nn.Module; got {type(model).__name__}.")
        if target is not None and (not isinstance(target, Integral) or target < 0):
            raise UsageError(f"target is the index of a class, from 0; got {target!r}.")
        # The wrapper hides the signature of `forward`, and runs it in other threads.
        while type(model) in (nn.DataParallel, nn.parallel.DistributedDataParallel):
            model = model.get_submodule("module")
        self.model = model
        if target is None and isinstance(model, Network | ImportedNetwork | Ensemble):
            target = model.target_index
        self.target = target
        self.output = output
        weights = (
            tensor
            for tensor in chain(model.parameters(), model.buffers())
            if tensor.is_floating_point()
        )
        first_weight = next(weights, torch.empty(0))
        self.device = first_weight.device
        self.dtype = first_weight.dtype
        self.takes_covariates = _accepts_argument_count(model, 2)
        self.needs_covariates = not _accepts_argument_count(model, 1)
        self.may_have_output_activation = True
        self.logits_checked = False

    def to_device(self, values: Tensor) -> Tensor:
        """Return `values` on the model's device and in its dtype."""
        return values.to(self.device, self.dtype)

    def get_batch_size(self, image: Tensor) -> int:
        """Return how many images of the size of `image` fit in one batch."""
        max_voxel_count = CPU_BATCH_VOXELS if self.device.type == "cpu" else GPU_BATCH_VOXELS
        return max(1, max_voxel_count // image.numel())

    def __call__(self, images: Tensor, covariates: Tensor | None) -> Tensor:
        """Return the log-odds (N,) of `images`; `covariates` are age and sex, (2,) or (N, 2)."""
        return self.compute_log_odds(
            self.compute_logits(images, covariates).reshape(len(images), -1)
        )

    def compute_logits(self, images: Tensor, covariates: Tensor | None) -> Tensor:
        """Return the selected output for `images` and `covariates`, in the model's shape.

        A final softmax or sigmoid is skipped.
        """
        arguments: list[Tensor | None] = [self.to_device(images)]
        if covariates is not None and self.takes_covariates:
            arguments.append(self.to_device(covariates).expand(len(images), 2))
        elif self.needs_covariates:
            arguments.append(None)
        if not self.may_have_output_activation:
            return self._select_output(self.model(*arguments), len(images))
        with OutputActivationFinder() as finder:
            outputs = self.model(*arguments)
        selected_output = self._select_output(outputs, len(images))
        logits = finder.find_logits(selected_output)
        self.may_have_output_activation = bool(finder.activations)
        return logits

    def compute_log_odds(self, logits: Tensor) -> Tensor:
        """Return the target's log-odds against the other classes, from `logits` (..., classes)."""
        class_count = logits.shape[-1]
        target = 1 if self.target is None else self.target
        if self.target is None and class_count > 2:
            raise UsageError(
                f"The model has {class_count} outputs. Say with target= which class to explain."
            )
        if target >= max(class_count, 2):
            raise UsageError(
                f"target is a class from 0 to {max(class_count, 2) - 1}; got {target}."
            )
        if class_count == 1:
            return logits[..., 0] if target else -logits[..., 0]
        if not self.logits_checked and _are_probabilities(logits):
            raise UsageError(LOGITS_REQUIRED_MESSAGE)
        self.logits_checked = True
        other_logits = torch.cat([logits[..., :target], logits[..., target + 1 :]], dim=-1)
        return logits[..., target] - other_logits.logsumexp(dim=-1)

    def _select_output(self, outputs: Any, batch_size: int) -> Tensor:
        """Return the logits tensor among the model's `outputs`, and validate its shape."""
        if isinstance(outputs, list | tuple | Mapping):
            keys = list(outputs) if isinstance(outputs, Mapping) else list(range(len(outputs)))
            key: Any = keys[0] if self.output is None and len(keys) == 1 else self.output
            try:
                outputs = outputs[key]
            except (LookupError, TypeError):
                raise UsageError(
                    f"The model returns a {type(outputs).__name__}. Say with output= which of "
                    f"{keys} holds the logits; got {self.output!r}."
                ) from None
        elif self.output is not None:
            raise UsageError(
                f"output={self.output!r} chooses from a list, a tuple or a dict, but the model "
                f"returns a {type(outputs).__name__}."
            )
        if not isinstance(outputs, Tensor) or not _is_logits_shape(outputs.shape, batch_size):
            actual = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise UsageError(
                f"The model must return logits of shape (N, classes) or (N,) for N = {batch_size} "
                f"images; got {actual}."
            )
        return outputs

    @contextmanager
    def use_evaluation_mode(self) -> Iterator[None]:
        """Disable dropout and reduced precision; restore each layer's mode on exit.

        A model that is already in evaluation mode is not modified, so threads can share it.
        """
        training_layers = [
            layer for layer in self.model.modules() if getattr(layer, "training", False)
        ]
        if training_layers:
            # An exported graph raises NotImplementedError from `eval`.
            with suppress(NotImplementedError):
                self.model.eval()
        try:
            with FULL_PRECISION, torch.autocast(self.device.type, enabled=False):
                yield
        finally:
            for layer in training_layers:
                layer.training = True


def _accepts_argument_count(model: nn.Module, argument_count: int) -> bool:
    """Return whether `model.forward` accepts `argument_count` positional arguments."""
    forward = unwrap_compiled_module(model).forward  # The wrapper accepts any arguments.
    arguments = get_script_arguments(forward)
    if arguments is not None:
        return (
            sum(not argument.has_default_value() for argument in arguments)
            <= argument_count
            <= len(arguments)
        )
    try:
        inspect.signature(forward).bind(*range(argument_count))
    except TypeError:
        return False
    return True


def _is_logits_shape(shape: torch.Size, batch_size: int) -> bool:
    """Return whether `shape` is (batch_size, classes), ignoring axes of length 1.

    Such axes may follow the classes, as after global pooling, or may have been squeezed out.
    """
    if len(shape) < 2:
        return shape.numel() == batch_size or (batch_size == 1 and shape.numel() > 0)
    return shape[0] == batch_size and shape[1] > 0 and shape[2:].numel() == 1


def _are_probabilities(values: Tensor) -> bool:
    """Return whether each row is positive and sums to 1, such as a mean of softmax outputs."""
    return bool((values > 0).all() and ((values.sum(dim=-1) - 1).abs() < 1e-6).all())
