"""The model card (model.json): a stored model's metadata and inputs. Readable without torch."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from bids_xai.core.input_spec import GradientTable, InputSpec, Preprocessing
from bids_xai.core.modality import MODALITIES
from bids_xai.core.task import BinaryTask, Task, decode_task
from bids_xai.errors import BadDataError, NoInputError, UsageError
from bids_xai.files import (
    compute_digest,
    compute_file_digest,
    read_json,
    to_builtins,
    write_json,
    write_text,
)
from bids_xai.models import limits
from bids_xai.models.spec import IMPORTED, SLICE_AXES, WITHOUT_RELU, NetworkSpec

FORMAT_VERSION = 2
CARD_FILE = "model.json"
NAME_PATTERN = re.compile(r"[A-Za-z0-9]{1,64}")
GRAPH_FILE = "graph.json"
PRIVATE_NOTICE_FILE = "PRIVATE.txt"
PRIVATE_NOTICE = """\
This model is as private as the scans that it was trained on: its weights reveal who was in the
cohort. Do not share this directory, or put it in a container image that you share.
To write a copy for sharing, run: bids_xai --export-model THIS_DIRECTORY NEW_DIRECTORY
"""
FILE_NAME_PATTERN = re.compile(r"[a-z0-9-]+\.safetensors|graph\.json")
FORMAT_1_AGE_SDS = 2
CARD_ERRORS = (
    *(OSError, ValueError, KeyError, TypeError, AttributeError, ArithmeticError),
    UsageError,  # an invalid task
)

Option = str | int | float | bool | None


@dataclass(frozen=True)
class TrainingInputs:
    """All inputs that determine a model's weights. Each digest covers the full cohort."""

    options: dict[str, Option]
    scans: str
    phenotypes: str
    split: str | None


@dataclass(frozen=True)
class Provenance:
    inputs: TrainingInputs
    recipe: dict[str, Option]
    people: int
    scans: int
    software: dict[str, str]


@dataclass(frozen=True)
class ScoreHistogram:
    """A model's test result, and the distribution of its scores over the test participants."""

    people: int
    auc: float | None
    """For three or more classes, the mean of each one's against the rest. None for a quantity."""
    edges: list[float]
    counts: dict[str, list[int]]
    """By class, or under "all" where a class has too few participants."""
    auc_within_site: float | None = None
    auc_interval: tuple[float, float] | None = None
    mean_absolute_error: float | None = None
    error_interval: tuple[float, float] | None = None
    constant_error: float | None = None
    """The mean absolute error of always answering the median."""
    beats_a_constant: bool | None = None

    @property
    def is_at_chance(self) -> bool:
        """Whether the test failed to show that the model beats chance, or a constant answer."""
        return self.auc_interval[0] <= 0.5 if self.auc_interval else self.beats_a_constant is False


@dataclass(frozen=True)
class AgeBias:
    """The line that a model's brain-age gap follows with the true age, in years."""

    slope: float
    intercept: float


@dataclass(frozen=True)
class Imported:
    """Metadata of a network that `import_model` stored."""

    title: str
    """The name of its class."""
    has_relu: bool
    has_feature_maps: bool


@dataclass(frozen=True)
class AttackResult:
    """The AUC with which an attack separates training from test participants."""

    auc: float
    interval: tuple[float, float]
    """The 95% confidence interval."""


@dataclass(frozen=True, kw_only=True)
class PrivacyAudit:
    """What `--export-model` measured on the test participants, and the limits that it applied."""

    method: str
    test_participant_count: int
    attacks: dict[str, AttackResult]
    """On the exported weights, by the attack's name."""
    original_attacks: dict[str, AttackResult]
    test_auc: float | None = None
    original_test_auc: float | None = None
    max_attack_auc: float
    max_test_auc_loss: float | None = None
    test_error: float | None = None
    """A regression has mean absolute errors in place of the test AUCs."""
    original_test_error: float | None = None
    max_test_error_increase: float | None = None


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """A model's settings and aggregate metrics."""

    name: str
    modality: str
    task: Task = BinaryTask()
    network: NetworkSpec
    folds: int
    preprocessing: Preprocessing | None
    """None for a model that takes any preprocessor's mask and affine."""
    input: InputSpec
    gradients: GradientTable | None = None
    """For DWI, the b-value and direction of each channel, as acquired."""
    covariates: tuple[str, ...] = ()
    threshold: float = 0.5
    prevalence: float = 0.5
    """The share of the explained class that the probabilities assume."""
    class_prevalences: tuple[float, ...] = ()
    """The share of each class, if there are three or more."""
    age_bias: tuple[AgeBias, ...] = ()
    """For a trained model of age, each fold's bias on participants outside its test set."""
    simulated: bool = False
    ages: tuple[float, float | None] | None = None
    """The youngest and oldest ages for which it was trained."""
    test_scores: ScoreHistogram | None = None
    site_warning: str | None = None
    """Set if site predicts the label in its cohort, and performance drops within sites."""
    provenance: Provenance | None = None
    published: str | None = None
    """Its key in `models.published.PUBLISHED`, if it is one of those."""
    imported: Imported | None = None
    tuned_from: str | None = None
    """The name of the model that it was fine-tuned from."""
    source_is_private: bool | None = None
    """`is_private` of the `tuned_from` model. Releases before 0.3.0 did not record it."""
    privacy_audit: PrivacyAudit | None = None
    """Set only in a copy that `--export-model` wrote."""
    checksums: dict[str, str] = field(default_factory=dict)

    @property
    def is_private(self) -> bool:
        """Whether group level fitted its weights to a cohort, and it is not an exported copy."""
        is_external = bool(self.published or self.imported) and not self.tuned_from
        return not is_external and self.privacy_audit is None

    @property
    def has_directory(self) -> bool:
        """Whether its weights are in a model directory, and are not downloaded."""
        return self.published is None

    @property
    def pairs_folds(self) -> bool:
        """Whether its Swap Test gives each fold one reference, and not all references."""
        return self.published is not None

    @property
    def always_needs_public_heads(self) -> bool:
        """Whether it needs the public healthy reference scans even if the user has references."""
        return self.published is not None

    @property
    def channel_subset(self) -> bool:
        """Whether it takes only some of the channels that its cohort had."""
        return bool(self.gradients and self.gradients.get("subset"))

    @property
    def is_foreign(self) -> bool:
        """Whether its layers are those of a published or an imported network."""
        return self.network.architecture not in MODALITIES[self.modality].architectures

    @property
    def refines_by_default(self) -> bool:
        """Whether its default explainers include the refined Swap Test.

        The refinement has been validated only on the built-in architectures and published weights.
        """
        return self.published is not None or not self.is_foreign

    @property
    def has_relu(self) -> bool:
        if self.imported:
            return self.imported.has_relu
        return self.network.architecture not in WITHOUT_RELU

    @property
    def has_feature_maps(self) -> bool:
        return self.imported is None or self.imported.has_feature_maps

    def with_target(self, name: str | None) -> "ModelCard":
        """Return the card whose scores and maps are for the class `name`; None changes nothing."""
        task = self.task.with_target(name) if name else self.task
        if task == self.task:
            return self
        prevalences = self.class_prevalences
        return replace(
            self,
            task=task,
            prevalence=prevalences[task.target_index] if prevalences else self.prevalence,
            # The histogram is of the stored target's probability.
            test_scores=self.test_scores and replace(self.test_scores, edges=[], counts={}),
        )

    def correct_age_gap(self, gap: float, age: float, fold: int | None) -> float | None:
        """Remove from `gap` the bias at `age` of `fold` (1-based), or of the folds' ensemble."""
        lines = self.age_bias if fold is None else self.age_bias[fold - 1 : fold]
        biases = [line.slope * age + line.intercept for line in lines]
        return gap - sum(biases) / len(biases) if biases else None

    @property
    def digest(self) -> str:
        """A digest of the weights that is independent of the model's name."""
        return compute_digest(self.checksums)


def write_card(model_directory: Path, card: ModelCard) -> None:
    """Write `card` to model.json in `model_directory`, with the current format version."""
    write_json(model_directory / CARD_FILE, {"format_version": FORMAT_VERSION, **to_builtins(card)})


def write_private_notice(model_directory: Path) -> None:
    """Mark `model_directory` as private, unless it is marked already.

    The notice has no checksum in the card, so the model's digest does not change.
    """
    path = model_directory / PRIVATE_NOTICE_FILE
    if not path.exists():
        write_text(path, PRIVATE_NOTICE)


def make_damaged_error(path: Path, cause: object) -> BadDataError:
    """Return the error for the model file `path`, which is unreadable because of `cause`."""
    return BadDataError(f"{path}: the model is damaged ({cause}). Copy its directory again.")


def read_card(model_directory: Path, *, verify: bool = True) -> ModelCard:
    """Read and validate a model card of any released format version.

    Args:
        model_directory: The directory that contains model.json.
        verify: Whether to check the sizes and checksums of the model's other files too.

    Returns:
        The card, upgraded to the current format.
    """
    path = model_directory / CARD_FILE
    if not path.is_file():
        raise NoInputError(f"{path} is missing. Give a model directory, such as OUT/models/qdl.")
    try:
        limits.check_file_sizes([path])
        content = read_json(path)
        if (version := content["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise BadDataError(
                f"{path} has format version {version!r}, and this bids_xai reads up to "
                f"{FORMAT_VERSION}. A newer bids_xai wrote it: upgrade."
            )
        content = upgrade_card(content) if version == 1 else content
        card = msgspec.convert(content, ModelCard, dec_hook=decode_task)
        # The task decides: a card from before `output_count` was stored may be a regression's.
        card = replace(card, network=replace(card.network, output_count=card.task.output_count))
        _validate_card(card)
        if version > 1 or card.imported:
            channel_count = len(card.gradients["bvals"]) if card.gradients else 1
            limits.check_network_input(card.network, card.input, channel_count)
        limits.check_file_sizes(model_directory / name for name in card.checksums if verify)
        for name, checksum in card.checksums.items() if verify else ():
            if compute_file_digest(model_directory / name) != checksum:
                raise make_damaged_error(
                    model_directory / name, "its checksum is not the one in model.json"
                )
    except BadDataError:
        raise
    except RecursionError as error:
        raise make_damaged_error(path, "its JSON is nested too deeply") from error
    except CARD_ERRORS as error:
        raise make_damaged_error(path, f"{type(error).__name__}: {error}") from error
    return card


def upgrade_card(card: dict[str, Any]) -> dict[str, Any]:
    """Convert a format 1 `card` to the current format.

    Format 1 supported only AD against CN and stored no age range, so the range is derived from the
    mean and standard deviation of age.
    """
    preprocessing = card["preprocessing"]
    ages = None
    if age_statistics := card["typical"].get("age"):
        age_margin = FORMAT_1_AGE_SDS * max(age_statistics["sd"], 1)
        ages = (
            round(age_statistics["mean"] - age_margin),
            round(age_statistics["mean"] + age_margin),
        )
    provenance = card["provenance"] or None
    return card | {
        "modality": preprocessing["modality"],
        "input": preprocessing,
        "ages": ages,
        "provenance": provenance,
    }


def _validate_card(card: ModelCard) -> None:
    """Raise ValueError if `card` has an invalid name, file name, network or fold count."""
    if not set(card.covariates) <= {"age", "sex"}:
        raise ValueError(f"unknown covariates {card.covariates}")
    if len(card.class_prevalences) not in (0, len(card.task.classes)):
        raise ValueError(f"class_prevalences does not match the classes {card.task.classes}")
    # These become parts of file names, so those of an untrusted model are restricted.
    names = [
        card.name,
        card.input.label,
        *([card.preprocessing.space] if card.preprocessing else []),
    ]
    if not all(map(NAME_PATTERN.fullmatch, names)):
        raise ValueError(f"name, input and space must be letters and digits only; got {names}")
    if not all(FILE_NAME_PATTERN.fullmatch(name) for name in card.checksums):
        raise ValueError(
            "checksums must list only safetensors files and graph.json in the model directory; "
            f"got {list(card.checksums)}"
        )
    spec = card.network
    valid_architectures = MODALITIES[card.modality].architectures
    if spec.linear_head:
        valid_architectures = (
            *valid_architectures,
            MODALITIES[card.modality].published_model or "",
        )
    if card.imported:
        valid_architectures = (IMPORTED,)
        if GRAPH_FILE not in card.checksums:
            raise ValueError(f"checksums does not list {GRAPH_FILE}")
    if (
        card.published
        or spec.architecture not in valid_architectures
        or spec.slice_plane not in SLICE_AXES
    ):
        raise ValueError(f"unknown network {spec}")
    limits.check_folds(card.folds, card.checksums)
    limits.check_network_size(spec, card.input)
