"""The model of Qiu et al. 2022: its files, its reported results and its weight conversion.

`--help` imports this module, so torch is imported only when the weights are loaded.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from bids_xai.core.input_spec import InputSpec
from bids_xai.core.task import BinaryTask
from bids_xai.models.card import ModelCard
from bids_xai.models.public_files import PublicFiles
from bids_xai.models.publication import Distribution, Published
from bids_xai.models.spec import NetworkSpec

if TYPE_CHECKING:
    from bids_xai.models.network import Network

LAYERS_PER_BLOCK = 4
LAST_FEATURE_MAP_SHAPE = (160, 3, 4, 3)
QIU2022_SOURCE = (
    "https://raw.githubusercontent.com/vkola-lab/ncomms2022/"
    "e68d9b651e4200f56b5970458be417df82167a7b/"
)
QIU2022_WEIGHTS = PublicFiles(
    title="the weights of qiu2022",
    name="qiu2022",
    url=QIU2022_SOURCE + "checkpoint_dir/",
    credit="Weights of Qiu et al. 2022, Kolachalama laboratory; MIT licence.",
    licence=(
        QIU2022_SOURCE + "LICENSE",
        "8fecc85d340a47cae128095ff44893b89dce9633de0e2bc685f96e57bc4cb963",
    ),
    checksums={
        "CNN_baseline_new_cross0/COG_58.pth": (
            "35227808679e0b3910519fea07a7fa73d08f2fd52a81c19fbcd37e80828be373"
        ),
        "CNN_baseline_new_cross0/backbone_58.pth": (
            "24ce7f650572844881d7233745f0ca8778f7fadd1b5129541b0deadc85eb0976"
        ),
        "CNN_baseline_new_cross1/COG_39.pth": (
            "e3eaec321f18dc874d947b26982cf188f183a8c449f3d283941db21eedb34cc1"
        ),
        "CNN_baseline_new_cross1/backbone_39.pth": (
            "cdf980224801f97b2261abff5ca0ff16b6e341c2a0ba8f60b90bdc9497523e5c"
        ),
        "CNN_baseline_new_cross2/COG_62.pth": (
            "11dfed8892f874181911fc2a52944ac474880e418f64dbf7284f92fcfa8e7113"
        ),
        "CNN_baseline_new_cross2/backbone_62.pth": (
            "ab885baff2ce528e744392bf33278dba3bc18286a8702526b5bd6090aaa3eac3"
        ),
        "CNN_baseline_new_cross3/COG_51.pth": (
            "4090be3a5ee91f25902ea489adbac0bd7749c89e33e6df7d83809e67694cf0b5"
        ),
        "CNN_baseline_new_cross3/backbone_51.pth": (
            "c23d36d8a90575d56cdf45bb271ad7e9694264a5be70afc5e5a6b2f3e8b8d7c8"
        ),
        "CNN_baseline_new_cross4/COG_75.pth": (
            "c060495f1e6b990c2e8f5c1e77c89d9931ad01162af1d9ee4daffbd7764562b4"
        ),
        "CNN_baseline_new_cross4/backbone_75.pth": (
            "8026e6de86524b68b924e628da2ce1dfc60b1251f67142683da3999de8baffaa"
        ),
    },
)


def load_folds(weights_directory: Path) -> list["Network"]:
    """Return the network of each fold in `weights_directory`.

    Each fold has a subdirectory with two files: the convolutions and the dense layers.
    """
    paths = [weights_directory / name for name in QIU2022.files.checksums]
    fold_directories = sorted({path.parent for path in paths})
    return [
        _load_fold([path for path in paths if path.parent == directory])
        for directory in fold_directories
    ]


def _load_fold(paths: list[Path]) -> "Network":
    """Load one fold, mirrored for RAS images: the authors' first axis runs from right to left."""
    import torch  # noqa: PLC0415

    from bids_xai.models.network import Network  # noqa: PLC0415

    source_state_dict = {
        name: value
        for path in paths
        for name, value in torch.load(path, map_location="cpu", weights_only=True).items()
    }
    network = Network(QIU2022.card.network)
    state_dict = network.state_dict()
    for name, value in source_state_dict.items():
        block, layer, parameter_name = name.split(".")
        if block.startswith("block"):
            index = LAYERS_PER_BLOCK * (int(block[-1]) - 1) + {"conv": 0, "BN": 2}[layer]
            state_dict[f"features.{index}.{parameter_name}"] = (
                value.flip(2) if layer == "conv" else value
            )
        else:
            state_dict[f"dense.{2 * (int(block[-1]) - 1)}.{parameter_name}"] = value
    state_dict["dense.0.weight"] = (
        state_dict["dense.0.weight"].unflatten(1, LAST_FEATURE_MAP_SHAPE).flip(2).flatten(1)
    )
    state_dict["temperature"] = torch.tensor(1 / QIU2022.log_odds_slope)
    state_dict["intercept"] = torch.tensor(QIU2022.log_odds_intercept)
    network.load_state_dict(state_dict)
    network.features.to(memory_format=torch.channels_last_3d)
    return network.eval()


QIU2022 = Published(
    card=ModelCard(
        name="qiu2022",
        modality="T1w",
        task=BinaryTask(quantity="cognitive status: 0 for normal, 1 for MCI, 2 for dementia"),
        network=NetworkSpec("qiu2022", (1, 182, 218, 182)),
        folds=5,
        preprocessing=None,
        input=InputSpec("qiu2022", 1.0, intensity="qiu2022"),
        ages=(50, None),
        published="qiu2022",
        checksums=dict(QIU2022_WEIGHTS.checksums),
    ),
    files=QIU2022_WEIGHTS,
    load_folds=load_folds,
    citation="Qiu et al. 2022",
    trained_on="NACC",
    is_trained_on_mp2rage=False,
    score_title="Dementia score",
    meaning="A high score marks a pattern of dementia. It is not specific to Alzheimer's disease.",
    log_odds_slope=5.5,
    log_odds_intercept=-4.675,
    aucs={"ADNI": 0.923, "AIBL": 0.928, "OASIS-3": 0.889},
    distributions=(
        Distribution("CN", 2026, (0.23, 0.36, 0.50, 0.70, 1.07)),
        Distribution("MCI", 1237, (0.30, 0.50, 0.74, 1.05, 1.45)),
        Distribution("Other dementia", 173, (0.40, 0.74, 1.06, 1.33, 1.77)),
        Distribution("AD", 658, (0.56, 0.96, 1.27, 1.49, 1.83)),
    ),
    healthy_evidence=0.15,
    healthy_region_evidence=0.4,
    quality_scans=10,
)
