"""Convert a user's torch module to a model directory."""

from collections.abc import Sequence
from copy import deepcopy
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bids_xai.api.graph_export import export_graph
from bids_xai.api.inputs import ImportedInput, describe_input
from bids_xai.api.orientation import NetworkGrid, set_network_grid
from bids_xai.api.volumes import ImageLike
from bids_xai.core.modality import T1W
from bids_xai.core.task import BinaryTask, MulticlassTask, RegressionTask, Task
from bids_xai.dataset.phenotype_parsing import normalise_class_name
from bids_xai.dataset.task_options import find_covariate
from bids_xai.engine import UnsupportedModelError, record_graph
from bids_xai.errors import CannotWriteError, UsageError
from bids_xai.explain.classifier import Classifier
from bids_xai.files import write_atomically
from bids_xai.models.card import NAME_PATTERN, Imported, ModelCard
from bids_xai.models.imported import DEFAULT_COVARIATES, RELU, ImportedNetwork, to_network_axes
from bids_xai.models.limits import check_file_sizes
from bids_xai.models.network import compute_scores
from bids_xai.models.published import PUBLISHED
from bids_xai.models.spec import IMPORTED, NetworkSpec
from bids_xai.models.storage import save_model
from bids_xai.models.validation import check_graph, check_graph_tensors
from bids_xai.space.templates import make_input_grid

TOLERANCE = 1e-4
"""The allowed error of the stored graph's output, relative to max(|module's output|, 1)."""


def import_model(
    module: nn.Module,
    folder: str | PathLike[str],
    *,
    input: ImageLike,
    intensity: str | None = None,
    skull_stripped: bool | None = None,
    classes: Sequence[str] | None = None,
    target: str | int | None = None,
    quantity: str | None = None,
    unit: str | None = None,
    column: str | None = None,
    bin_centres: Sequence[float] | None = None,
    output: int | str | None = None,
    covariates: bool = False,
    ages: tuple[float, float] | None = None,
) -> Path:
    """Store a T1w network as a model directory for `--model`, which loads without its code.

    Args:
        module: Maps images (N, 1, X, Y, Z) to logits, to one logit or to a quantity. It is not
            modified. A final softmax or sigmoid is removed.
        folder: A new directory. The letters and digits of its name become the model's name.
        input: The grid: "t1-linear", "t1-linear-uncropped", "fsl-1mm", "fsl-2mm", "cube",
            "mtl" or "brain"; or one of the network's training images in MNI space.
        intensity: How its images were scaled: "min-max", "z-score", "z-score-nonzero", "mean",
            "percentiles", "even" or "even-2". By default that of the named pipeline.
        skull_stripped: Whether its images were skull-stripped. By default as in the named pipeline.
        classes: The names of its outputs, in order. One logit is that of the second name.
        target: The name or index of the class to explain. Each of three or more classes gets its
            probability.
        quantity: For a regression model, what it estimates, such as "brain age".
        unit: The unit of the quantity, such as "years".
        column: The tables' column of the true classes or values. A quantity in years has "age".
        bin_centres: If the outputs are the logits of a quantity's bins, the value of each.
        output: The index or key of the logits, if the module returns a list, a tuple or a dict.
        covariates: Whether it takes a second argument (N, 2): age in years, and 1 for male.
        ages: The youngest and oldest ages that it was trained for. Others are flagged.

    Returns:
        The path of the model directory.

    Raises:
        UsageError: If an argument is invalid, or the module cannot be stored as a graph.
        CannotWriteError: If `folder` exists and is not empty.

    Examples:
        >>> module = nn.Sequential(nn.Conv3d(1, 2, 3), nn.AdaptiveAvgPool3d(1), nn.Flatten())
        >>> import_model(module, "mine", input="cube", classes=["AD", "CN"], target="AD").name
        'mine'
    """
    folder = Path(folder)
    name = _derive_model_name(folder)
    imported_input = describe_input(input, intensity, skull_stripped)
    task: Task
    if classes and not (quantity or bin_centres is not None):
        task, target_index = _make_classification_task(list(classes), target, column)
    elif quantity and unit and not classes:
        default_column = "age" if unit.lower().startswith("year") else None
        column = column or default_column
        task = RegressionTask(quantity, unit, column, find_covariate(column))
        target_index = None
    else:
        raise UsageError(
            "Give either classes= and target=, or quantity= and unit=; got "
            f"classes={classes!r}, quantity={quantity!r}, unit={unit!r}."
        )
    score_function = ScoreFunction(
        module, target_index, output, class_count=len(classes or ()), bin_centres=bin_centres
    )
    if covariates and not score_function.classifier.takes_covariates:
        raise UsageError("covariates=True, but the module takes no second argument.")
    input_shape = (1, *make_input_grid(imported_input.spec).shape)
    spec = NetworkSpec(IMPORTED, input_shape, output_count=task.output_count)
    network = _trace_network(score_function, spec, imported_input, covariates=covariates)
    card = ModelCard(
        name=name,
        modality=T1W.suffix,
        task=task,
        network=spec,
        folds=1,
        preprocessing=None,
        input=imported_input.spec,
        covariates=("age", "sex") if covariates else (),
        ages=ages,
        imported=Imported(
            title=getattr(
                score_function.classifier.model,
                "original_name",
                type(score_function.classifier.model).__name__,
            ),
            has_relu=any(call.operator == RELU for call in network.graph.calls),
            has_feature_maps=network.graph.last_feature_map is not None,
        ),
    )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(folder) as temporary_directory:
        save_model(temporary_directory, card, [network])
        check_file_sizes(temporary_directory.iterdir())
    set_network_grid(
        Classifier(module).model,
        NetworkGrid(make_input_grid(imported_input.spec), imported_input.orientation),
    )
    return folder


class ScoreFunction:
    """Reduces a module's outputs to the scores that `compute_scores` defines."""

    def __init__(
        self,
        module: nn.Module,
        target: int | None,
        output: int | str | None,
        *,
        class_count: int,
        bin_centres: Sequence[float] | None,
    ) -> None:
        unwrapped = Classifier(module).model
        self.classifier = Classifier(
            deepcopy(unwrapped).cpu().float(), target=target, output=output
        )
        self.bin_centres = None if bin_centres is None else torch.as_tensor(bin_centres).float()
        counts = [class_count or 1] if self.bin_centres is None else [len(self.bin_centres)]
        self.valid_output_counts = counts + [1] * (class_count == 2)

    def __call__(self, image: Tensor, covariates: Tensor | None) -> Tensor:
        classifier = self.classifier
        # For a quantity, a final sigmoid is part of the estimate, so it is not removed.
        classifier.may_have_output_activation &= (
            classifier.target is not None or self.bin_centres is not None
        )
        logits = classifier.compute_logits(image, covariates).reshape(1, -1)
        if logits.numel() not in self.valid_output_counts:
            raise UsageError(
                f"The module has {logits.numel()} outputs, and {self.valid_output_counts[0]} are "
                "named. Name each with classes=, or for the bins of a quantity give bin_centres=."
            )
        if self.bin_centres is not None:
            return (logits.softmax(dim=1) * self.bin_centres).sum(dim=1)
        log_odds = classifier.compute_log_odds(logits)  # also checks that these are logits
        return compute_scores(logits) if logits.numel() > 2 else log_odds


def _derive_model_name(model_directory: Path) -> str:
    """Return the model name for a new model directory, after checking that it is unused."""
    name = "".join(filter(NAME_PATTERN.fullmatch, model_directory.resolve().name))
    if not NAME_PATTERN.fullmatch(name) or name in PUBLISHED:
        raise UsageError(
            f"{model_directory} cannot name a model. Its name must have 1 to 64 letters and "
            f"digits, and differ from the published models' names; got {name!r}."
        )
    if model_directory.exists() and (model_directory.is_file() or any(model_directory.iterdir())):
        raise CannotWriteError(
            f"{model_directory} exists already. Delete it, or give a new directory."
        )
    return name


def _make_classification_task(
    classes: list[str], target: str | int | None, column: str | None
) -> tuple[Task, int]:
    """Return the classification task, and the index of `target` in `classes`."""
    target_index = classes.index(target) if target in classes else target
    if not (
        isinstance(target_index, int)
        and 0 <= target_index < len(classes)
        and len(set(classes)) == len(classes) > 1
    ):
        raise UsageError(
            f"Give two or more different classes, and one of them as target=; got {classes} and "
            f"{target!r}."
        )
    names = tuple(map(normalise_class_name, classes))
    if len(names) == 2:
        return BinaryTask(names[target_index], names[1 - target_index], column), target_index
    names = names if len(set(names)) == len(names) else tuple(classes)
    return MulticlassTask(names, column).with_target(names[target_index]), target_index


@torch.no_grad()
def _trace_network(
    score_function: ScoreFunction,
    spec: NetworkSpec,
    imported_input: ImportedInput,
    *,
    covariates: bool,
) -> ImportedNetwork:
    """Trace one forward pass, and verify the graph against the module on a second image."""
    generator = torch.Generator().manual_seed(0)
    trace_image, check_image = torch.rand(2, 1, *spec.input_shape, generator=generator)
    check_image[..., : check_image.shape[-1] // 3] = 0
    covariate_rows = [
        torch.tensor([row]) if covariates else None for row in (DEFAULT_COVARIATES, (82.0, 1))
    ]

    def reorient_input(image: Tensor) -> Tensor:
        return (
            to_network_axes(image, imported_input.axes, imported_input.flipped).contiguous().clone()
        )

    with score_function.classifier.use_evaluation_mode(), sdpa_kernel(SDPBackend.MATH):
        try:
            expected = score_function(reorient_input(check_image), covariate_rows[1]).flatten()
        except RuntimeError as error:
            raise UsageError(
                "The module fails on an image of shape "
                f"{tuple(reorient_input(check_image).shape)}: {error}\nCheck input=."
            ) from error
        try:
            graph, _ = record_graph(score_function, reorient_input(trace_image), covariate_rows[0])
            stored_graph, tensors = export_graph(graph, imported_input)
            check_graph_tensors(tensors)
            check_graph(stored_graph, spec, tensors)
            network = ImportedNetwork(spec, stored_graph, tensors)
        except (UnsupportedModelError, ValueError) as error:
            raise UsageError(
                f"The module cannot be stored without its code: {error}. swap_test can still "
                "explain it from Python."
            ) from error
        actual = compute_scores(network.eval()(check_image, covariate_rows[1])).flatten()
    if not ((actual - expected).abs() <= TOLERANCE * expected.abs().clamp(min=1)).all():
        raise UsageError(
            f"A copy of the module gives {actual.numpy()} where the module gives "
            f"{expected.numpy()}. It may draw random numbers, or keep a state. swap_test can "
            "still explain it from Python."
        )
    return network
