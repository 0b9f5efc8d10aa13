"""Training hyperparameters: each paper's, and defaults for a few hundred participants."""

from dataclasses import dataclass, replace

from bids_xai.errors import UsageError

RECIPES = ("default", "paper")


@dataclass(frozen=True)
class Recipe:
    name: str
    epochs: int
    batch_size: int
    learning_rate: float
    optimiser: str = "adam"
    """adam (with decoupled weight decay) or nesterov."""
    weight_decay: float = 0.0
    schedule: bool = False
    """Warm the learning rate up, then lower it along a cosine."""
    average_weights: bool = False
    balance: bool = False
    """Draw one scan per participant on average, half from each class within each site."""
    standardise: bool = False
    """Centre and scale the input, as `scaling.fit_standardisation` does."""
    smooth_start: bool = False
    dropout: bool = True
    label_smoothing: float = 0.0
    shift_voxels: int = 0
    mirror: bool = False
    """Exchange left and right in half of the draws."""
    intensity_range: float = 0.0
    """Each scan is multiplied by a factor within this much of one."""
    scanner_changes: float = 0.0
    """The strength of random changes of contrast and shading, for T1w."""
    elastic_voxels: float = 0.0
    patience: int | None = None
    """Stop after this many consecutive epochs with a worse validation loss; None disables it."""
    tolerance_se: float = 0.0
    """A loss counts as worse if it exceeds the minimum by this many standard errors."""
    mixed_precision: bool = True
    """Use a 16-bit dtype if the hardware supports it."""
    tuned_layers: int | None = None
    """In fine-tuning, the number of final convolutions to train after fitting the head."""


DEFAULT = Recipe(
    "default",
    epochs=40,
    batch_size=8,
    learning_rate=3e-4,
    weight_decay=0.05,
    schedule=True,
    average_weights=True,
    balance=True,
    standardise=True,
    smooth_start=True,
    dropout=False,
    label_smoothing=0.1,
    shift_voxels=1,
    intensity_range=0.02,
    scanner_changes=1.0,
    patience=15,
    tolerance_se=2.0,
)
DEFAULTS = {
    # Global pooling attenuates a local signal, so learning it needs many steps and nonlinear ReLUs.
    "qdl": replace(
        DEFAULT,
        batch_size=2,
        learning_rate=1e-3,
        smooth_start=False,
        shift_voxels=0,
        intensity_range=0.1,
        scanner_changes=0.0,
        elastic_voxels=1.0,
    )
}

AGE_DEFAULTS = {
    # Age shows in edges all over the brain, and alike on both sides. A nearly linear network
    # memorises the participants instead, so this one starts nonlinear and is augmented more.
    "alexnet-2dc": replace(
        DEFAULT,
        epochs=80,
        learning_rate=1e-3,
        smooth_start=False,
        shift_voxels=4,
        mirror=True,
        patience=None,
    )
}

FINE_TUNING = replace(
    DEFAULT,
    name="fine-tuning",
    epochs=8,
    batch_size=4,
    learning_rate=1e-4,
    weight_decay=0.0,
    standardise=False,
    smooth_start=False,
    scanner_changes=0.0,
    patience=4,
)

NIGRI = Recipe("paper", epochs=50, batch_size=64, learning_rate=1e-4)
PAPERS = {
    "vggnet-3d": replace(NIGRI, batch_size=5, learning_rate=2.7e-5),
    "resnet-3d": replace(NIGRI, batch_size=3, learning_rate=1e-3, optimiser="nesterov"),
    # Golkov et al. give no batch size, epoch limit or patience.
    "qdl": Recipe(
        "paper",
        epochs=200,
        batch_size=1,
        learning_rate=2e-5,
        intensity_range=0.5,
        elastic_voxels=1.0,
        patience=30,
    ),
}


def get_recipe(
    name: str,
    architecture: str,
    *,
    epochs: int | None = None,
    tuned_layers: int | None = None,
    estimates_age: bool = False,
) -> Recipe:
    """Return the training hyperparameters for `architecture`.

    Args:
        name: One of `RECIPES`.
        architecture: The network's architecture name.
        epochs: Overrides the recipe's epoch count.
        tuned_layers: If not None, selects `FINE_TUNING` with this many trainable convolutions.
        estimates_age: Whether the task is a regression on age.
    """
    if name not in RECIPES:
        raise UsageError(f"The recipe is one of {', '.join(RECIPES)}; got {name!r}.")
    if epochs is not None and epochs < 1:
        raise UsageError(f"Training takes at least one epoch; got {epochs}.")
    if tuned_layers is not None:
        return replace(FINE_TUNING, epochs=epochs or FINE_TUNING.epochs, tuned_layers=tuned_layers)
    defaults = DEFAULTS | AGE_DEFAULTS if estimates_age else DEFAULTS
    recipes_by_architecture, fallback = (PAPERS, NIGRI) if name == "paper" else (defaults, DEFAULT)
    recipe = recipes_by_architecture.get(architecture, fallback)
    return replace(recipe, epochs=epochs or recipe.epochs)
