"""Evaluate a model on `background` with each patch replaced by that of `source_image`."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from bids_xai.engine import (
    Backend,
    Background,
    Box,
    FastKernelMode,
    ImagePair,
    Patch,
    ProgressCallback,
    UnsupportedModelError,
    convert_errors_to_unsupported,
    select_backend,
    trace_model,
)
from bids_xai.explain.classifier import Classifier
from bids_xai.explain.heatmap import Trials
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.model_inspection import get_builtin_networks, is_unmodified_builtin_model
from bids_xai.explain.partition import Partition

logger = logging.getLogger(__name__)

PROGRESS_DELAY_S = 3
CHECK_TOLERANCE = 2e-5
"""The allowed error in a logit, relative to the larger of 1 and the largest absolute logit."""

Forward = Callable[[Tensor, Tensor | None], Tensor]


class InputSignature(NamedTuple):
    """The properties of an input that a traced graph depends on."""

    shape: torch.Size
    has_covariates: bool


class PatchEvaluator:
    """Evaluates patches with the windowed engine, or with full forward passes as a fallback.

    The model must not change while this is in use. Give each thread its own PatchEvaluator.

    Args:
        model: Any network that `Classifier` takes.
        cache_bytes: The capacity of the cache for the activations of backgrounds with a key.
        target: The class to explain, as in `Classifier`.
        output: Which of several outputs holds the logits, as in `Classifier`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        cache_bytes: int = 0,
        target: int | None = None,
        output: int | str | None = None,
    ) -> None:
        self.classifier = Classifier(model, target=target, output=output)
        self.cache_bytes = cache_bytes
        self.backends: dict[InputSignature, Backend | None] = {}
        """The validated backend for each signature; None if it needs full forward passes."""
        self.supports_fast_kernels = self.supports_batches = True

    def get_note(self) -> str:
        """Return a note on the slices that a 2D+C network skips, or an empty string."""
        specs = dict.fromkeys(
            network.spec for network in get_builtin_networks(self.classifier.model)
        )
        return " ".join(
            f"The network sees one {spec.slice_plane} slice in {spec.slice_step}: "
            "a patch stands for the seen slices in it."
            for spec in specs
            if spec.slice_axis is not None and spec.slice_step > 1
        )

    def compute_log_odds(
        self, images: Tensor | Reference, covariates: Tensor | None = None
    ) -> Tensor:
        """Return the log-odds (N,) on the CPU, from full passes with the engine's kernels.

        Args:
            images: (N, C, X, Y, Z), or one image with its own age and sex.
            covariates: One age and sex (2,) for all the images.
        """
        if isinstance(images, Reference):
            return self.compute_log_odds(images.image[None], images.covariates)
        with self.classifier.use_evaluation_mode(), torch.inference_mode(False), torch.no_grad():
            batches = images.split(self.classifier.get_batch_size(images[0]))
            results = [self._forward_fast(self.classifier, batch, covariates) for batch in batches]
            return torch.cat(results).cpu()

    def compute_outputs(self, image: Tensor, covariates: Tensor | None) -> Tensor:
        """As `compute_log_odds`, but return all the outputs for one `image` (C, X, Y, Z)."""
        with self.classifier.use_evaluation_mode(), torch.inference_mode(False), torch.no_grad():
            forward = self.classifier.compute_logits
            return self._forward_fast(forward, image[None], covariates).flatten().cpu()

    def run_trials(
        self,
        backgrounds: Sequence[Reference],
        source_images: Sequence[Tensor],
        patches: Partition,
        *,
        removes: bool,
    ) -> Trials:
        """Evaluate the model on each background with each patch of each source image.

        Args:
            backgrounds: The images in which patches are replaced, with their covariates.
            source_images: The images (C, X, Y, Z) from which patches are copied.
            patches: The patches or regions to replace, one at a time.
            removes: Stored as `Trials.removes`.

        Returns:
            The trials, with one row for each pair of background and source image.
        """
        pairs = [
            ImagePair(background, source_image)
            for background in backgrounds
            for source_image in source_images
        ]
        signatures = [self._get_signature(pair.background) for pair in pairs]
        log_odds_by_row: dict[int, Tensor] = {}
        in_field_of_view = torch.zeros(patches.counts, dtype=torch.bool)
        trial_count = len(pairs) * len(patches)
        progress_bar = tqdm(
            total=trial_count, unit="patch", disable=None, delay=PROGRESS_DELAY_S, leave=False
        )
        with progress_bar, self.classifier.use_evaluation_mode(), torch.no_grad():
            for signature in dict.fromkeys(signatures):
                group = {
                    row: pair for row, pair in enumerate(pairs) if signatures[row] == signature
                }
                log_odds, group_field_of_view = self._run_group(
                    signature, list(group.values()), patches, progress_bar.update
                )
                log_odds_by_row.update(zip(group, log_odds.cpu(), strict=True))
                in_field_of_view |= group_field_of_view
        log_odds = torch.stack([log_odds_by_row[row] for row in range(len(pairs))])
        return Trials(
            patches,
            log_odds[:, 0],
            log_odds[:, 1:].unflatten(1, patches.counts),
            in_field_of_view,
            removes,
        )

    def _get_signature(self, background: Background) -> InputSignature:
        has_covariates = background.covariates is not None and self.classifier.takes_covariates
        return InputSignature(background.image.shape, has_covariates)

    def _run_group(
        self,
        signature: InputSignature,
        pairs: Sequence[ImagePair],
        patches: Partition,
        progress: ProgressCallback,
    ) -> tuple[Tensor, Tensor]:
        """Return the log-odds (pairs, 1 + patches), and the patches' field-of-view mask."""
        try:
            if signature not in self.backends:
                backend, logits = self._trace_and_run(signature, pairs, patches, progress)
            elif backend := self.backends[signature]:
                logits = _evaluate_by_windows(backend, pairs, patches, progress)
            if backend:
                in_field_of_view = backend.field_of_view.compute_patch_mask(patches)
                return self.classifier.compute_log_odds(logits), in_field_of_view
        except UnsupportedModelError as reason:
            self.backends[signature] = None
            logger.warning(
                "Each patch takes a whole forward pass of this network, which is slow: %s.", reason
            )
        log_odds = torch.stack(
            [self._evaluate_by_full_passes(pair, patches, progress) for pair in pairs]
        )
        return log_odds, torch.ones(patches.counts, dtype=torch.bool)

    def _trace_and_run(
        self,
        signature: InputSignature,
        pairs: Sequence[ImagePair],
        patches: Partition,
        progress: ProgressCallback,
    ) -> tuple[Backend | None, Tensor]:
        """Trace one trial, build a backend, and validate its logits against full passes."""
        patches_by_index = patches.get_patches()
        first_pair = pairs[0]
        # Start at the centre, which is the most likely to be in the field of view.
        indices_from_centre = sorted(
            patches_by_index,
            key=lambda index: _compute_centre_distance(patches_by_index[index].box, patches.shape),
        )
        traced_index = next(
            (
                index
                for index in indices_from_centre
                if _is_patch_different(first_pair, patches_by_index[index])
            ),
            indices_from_centre[0],
        )
        covariates = first_pair.background.covariates if signature.has_covariates else None
        image = self._build_swapped_images(first_pair, [patches_by_index[traced_index]])[0]
        plan, expected = trace_model(
            self.classifier.compute_logits, image, covariates, to_device=self.classifier.to_device
        )
        del image  # Free it before the backend allocates its activations.
        # Raises for an invalid target before the expensive part.
        self.classifier.compute_log_odds(expected)
        if plan.first_unsupported_node:
            logger.warning(
                "From its operator %s on, this network needs whole feature maps for each patch, "
                "which is slow.",
                plan.first_unsupported_node.name,
            )
        backend_type = select_backend(self.classifier.device)
        backend = backend_type(plan, self.classifier.to_device, cache_bytes=self.cache_bytes)
        logits = _evaluate_by_windows(backend, pairs, patches, progress)
        _check_logits(logits[0, 1 + traced_index], expected)
        had_effect = not logits[0, 1 + traced_index].equal(logits[0, 0])
        if not (had_effect and is_unmodified_builtin_model(self.classifier.model)):
            # An incomplete graph still matches the traced trial, so check other patches too.
            effects = (logits[-1, 1:] - logits[-1, :1]).abs().amax(dim=1)
            outermost_index = next(
                (index for index in reversed(indices_from_centre) if effects[index]),
                indices_from_centre[-1],
            )
            for index in {
                max(indices_from_centre, key=effects.tolist().__getitem__),
                outermost_index,
            }:
                images = self._build_swapped_images(pairs[-1], [patches_by_index[index]])
                expected = self.classifier.compute_logits(images, pairs[-1].background.covariates)
                _check_logits(logits[-1, 1 + index], expected.flatten())
        # The check of an identical patch covers no window.
        if _is_patch_different(first_pair, patches_by_index[traced_index]):
            self.backends[signature] = backend
        return backend, logits

    def _evaluate_by_full_passes(
        self, pair: ImagePair, patches: Partition, progress: ProgressCallback
    ) -> Tensor:
        """Return the log-odds (1 + patches,) of `pair`, with a full pass for each patch."""
        image = pair.background.image
        covariates = pair.background.covariates
        log_odds = self._forward_unoptimized(self.classifier, image[None], covariates).repeat(
            1 + len(patches)
        )
        differing_patches = {
            position + 1: patch
            for position, patch in patches.get_patches().items()
            if _is_patch_different(pair, patch)
        }
        progress(len(patches) - len(differing_patches))
        for batch in _split_into_batches(differing_patches, self.classifier.get_batch_size(image)):
            images = self._build_swapped_images(pair, [differing_patches[index] for index in batch])
            log_odds[batch] = self._forward_unoptimized(self.classifier, images, covariates)
            progress(len(batch))
        return log_odds

    def _build_swapped_images(self, pair: ImagePair, patch_list: Sequence[Patch]) -> Tensor:
        """Return the background with each patch swapped in, as (patches, C, X, Y, Z)."""
        images = self.classifier.to_device(pair.background.image).repeat(
            len(patch_list), 1, 1, 1, 1
        )
        for image, patch in zip(images, patch_list, strict=True):
            image[:, *patch.box] = _swap_patch(pair, patch)
        return images

    def _forward_fast(self, forward: Forward, images: Tensor, covariates: Tensor | None) -> Tensor:
        """Call `forward` with the fast kernels, or with torch's if those fail."""
        if self.supports_fast_kernels:
            try:
                with FastKernelMode():
                    return forward(images.clone(), covariates)
            except Exception:  # An error in the network itself is raised again below.
                self.supports_fast_kernels = False
        return self._forward_unoptimized(forward, images, covariates)

    def _forward_unoptimized(
        self, forward: Forward, images: Tensor, covariates: Tensor | None
    ) -> Tensor:
        """Call `forward` with torch's kernels. `images` is cloned against in-place writes."""
        if self.supports_batches and len(images) > 1:
            try:
                return forward(images.clone(), covariates)
            except Exception:  # An exported graph may take only a batch of one.
                self.supports_batches = False
        return torch.cat([forward(image.clone(), covariates) for image in images.split(1)])


def _evaluate_by_windows(
    backend: Backend, pairs: Sequence[ImagePair], patches: Partition, progress: ProgressCallback
) -> Tensor:
    """Return the logits (pairs, 1 + patches, classes) from `backend`."""
    with convert_errors_to_unsupported("replaying its graph"):
        logits = backend.evaluate_patches(pairs, patches, progress)
        logits = logits.reshape(len(pairs), 1 + len(patches), -1)
    if not logits.isfinite().all():  # The difference of two infinite activations is NaN.
        raise UnsupportedModelError("its windows gave values that are not finite")
    return logits


def _check_logits(logits: Tensor, expected: Tensor) -> None:
    error = float((logits - expected).abs().max())
    if not error <= CHECK_TOLERANCE * max(float(expected.abs().max()), 1):
        raise UnsupportedModelError(
            f"its windows and a whole pass differ by {error:.2g} in a logit"
        )


def _swap_patch(pair: ImagePair, patch: Patch) -> Tensor:
    """Return the contents of `patch.box` after the swap."""
    background = pair.background.image[:, *patch.box]
    source_image = pair.source_image[:, *patch.box].to(background.device)
    return (
        source_image
        if patch.mask is None
        else source_image.where(patch.mask.to(source_image.device), background)
    )


def _is_patch_different(pair: ImagePair, patch: Patch) -> bool:
    return bool((pair.background.image[:, *patch.box] != _swap_patch(pair, patch)).any())


def _compute_centre_distance(box: Box, shape: Sequence[int]) -> int:
    return sum(
        abs(span.start + span.stop - length) for span, length in zip(box, shape, strict=True)
    )


def _split_into_batches(indices: Iterable[int], size: int) -> Iterator[list[int]]:
    indices = iter(indices)
    while batch := list(islice(indices, size)):
        yield batch
