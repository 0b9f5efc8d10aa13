"""The public healthy heads that serve as references of the Swap Test, in groups by age.

The groups are fixed, so that each has norms of its own for the evidence of a region, and so that
the network's activations of its heads are cached across scans.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from bids_xai.models.public_files import PublicFiles

IXI_URL = (
    "https://raw.githubusercontent.com/CBICA/NiChart_Project/"
    "c40d6a136adb03b03ac67203fdabd6716c9b4197/test_data/processed/IXI/t1/"
)
IXI_CREDIT = (
    "Heads from the IXI dataset (brain-development.org/ixi-dataset), downsampled by CBICA, "
    "University of Pennsylvania; CC BY-SA 3.0 (creativecommons.org/licenses/by-sa/3.0)."
)


class HealthyHead(NamedTuple):
    file_name: str
    age: float
    sex: str
    sha256: str

    @property
    def participant_id(self) -> str:
        return self.file_name.split("-")[0]


@dataclass(frozen=True)
class HealthyGroup:
    """Healthy heads of similar age."""

    heads: tuple[HealthyHead, ...]
    """In the order in which they are paired with a model's folds."""

    @property
    def name(self) -> str:
        """The age range in whole years, such as "55-72"."""
        ages = [head.age for head in self.heads]
        return f"{min(ages):.0f}-{max(ages):.0f}"

    @property
    def mean_age(self) -> float:
        return fmean(head.age for head in self.heads)

    @property
    def files(self) -> PublicFiles:
        return PublicFiles(
            title=f"the healthy reference heads aged {self.name}",
            name="ixi",
            url=IXI_URL,
            credit=IXI_CREDIT,
            checksums={head.file_name: head.sha256 for head in self.heads},
        )


DEFAULT_GROUP = HealthyGroup(
    (
        HealthyHead(
            "IXI211-HH-1568_T1.nii.gz",
            55.1,
            "M",
            "48f4bdaa07cee97035ab0a83e8be1784cfebdf440cdcf4b84c896e868e6cfcf7",
        ),
        HealthyHead(
            "IXI255-HH-1882_T1.nii.gz",
            57.7,
            "F",
            "510a14602c0d80a1423ccd0b2a5e089a7755185c936ab34321bc2799a373f3c0",
        ),
        HealthyHead(
            "IXI260-HH-1805_T1.nii.gz",
            60.9,
            "M",
            "688950a16adde154810edbad5da5c1f01cada50b554fbd5c9b1d9d1c735aa27b",
        ),
        HealthyHead(
            "IXI357-HH-2076_T1.nii.gz",
            63.5,
            "F",
            "3cc0b001f5d7d567d37156438f02f4e20109272c92475f0f210e3c3c3833ed25",
        ),
        HealthyHead(
            "IXI482-HH-2178_T1.nii.gz",
            72.1,
            "F",
            "0e152183657ea32aa90f605f6192429d179f4b3a6c0d8f24c995e1b1e46b5829",
        ),
    )
)
"""For an unknown age, and for any age whose own group is not in the cache."""
YOUNGER_GROUP = HealthyGroup(
    (
        HealthyHead(
            "IXI083-HH-1357_T1.nii.gz",
            30.9,
            "M",
            "a5e2bcd9dc96e5aeae55d449afa36130ee0ff5e255fb5998e166b0c59f27a04c",
        ),
        HealthyHead(
            "IXI097-HH-1619_T1.nii.gz",
            35.0,
            "F",
            "f4e146659237e4742b2e8593fa9ef486d2fbd1f482c9a0e22808513c73addd98",
        ),
        HealthyHead(
            "IXI148-HH-1453_T1.nii.gz",
            40.6,
            "F",
            "1a45ab7f2a804f1625d54c77955394063d604b415959f9f9c6f84980cdf839a1",
        ),
        HealthyHead(
            "IXI168-HH-1607_T1.nii.gz",
            43.8,
            "M",
            "aff03e89544bb3065baf4e343dbf4a5fc70a51658ce3a642bcaa9d40a7de8570",
        ),
        HealthyHead(
            "IXI263-HH-1684_T1.nii.gz",
            25.2,
            "F",
            "9a3c96f35986199e8665ab4f67eef35d83df66bb306a02678a06d53d31367967",
        ),
    )
)
OLDER_GROUP = HealthyGroup(
    (
        HealthyHead(
            "IXI204-HH-1651_T1.nii.gz",
            74.6,
            "F",
            "c1ac23f71cc2e57c25cacdb3b9ea52dac2d4c47d4038fe0d5b6a95cac1abeed1",
        ),
        HealthyHead(
            "IXI327-HH-1999_T1.nii.gz",
            73.6,
            "M",
            "4663f2c5fea84f764e62abe5659d48ef9dd398762b3040d2d993f0dabdd0120b",
        ),
        HealthyHead(
            "IXI448-HH-2393_T1.nii.gz",
            79.4,
            "M",
            "6e06182cd7141579df12327d5982909ae8e5d8f9ca04ac801c34622685520770",
        ),
        HealthyHead(
            "IXI518-HH-2239_T1.nii.gz",
            75.8,
            "F",
            "ea05f1b91c8ed06a9729a47a251c614d6fa58334f3ab71c2c2b17d40387639c6",
        ),
        HealthyHead(
            "IXI538-HH-2411_T1.nii.gz",
            81.9,
            "F",
            "f5b1f3087513cf0ce4cb038a5066e4e7eefe0142553a8a4da9e32eed39081cf5",
        ),
    )
)
OPTIONAL_GROUPS = (OLDER_GROUP, YOUNGER_GROUP)
HEALTHY_GROUPS = (DEFAULT_GROUP, *OPTIONAL_GROUPS)


def choose_healthy_group(groups: Sequence[HealthyGroup], age: float | None) -> HealthyGroup:
    """Return the one of `groups` whose mean age is nearest to `age`; for None, the default group.

    >>> [choose_healthy_group(HEALTHY_GROUPS, age).name for age in (30, 60, 89, None)]
    ['25-44', '55-72', '74-82', '55-72']
    """
    if age is None:
        return DEFAULT_GROUP
    return min(groups, key=lambda group: abs(group.mean_age - age))
