"""The registry of explainers. To add one, write a function and register it here and in `dispatch`.

The CLI, the workflows and the reports all read this registry. It does not import torch.
"""

from dataclasses import dataclass

SCALES = ("probability", "log-odds")
MIN_PATCH_SIZE_MM = 5.0
"""The smallest patch of the refined Swap Test."""
QUANTITY = "quantity"
"""The scale of a regression network: the unit of its single output."""


@dataclass(frozen=True, kw_only=True)
class Method:
    """The description and requirements of one explainer."""

    name: str
    title: str
    question: str
    """What the map answers, for a reader who has not read the paper."""
    citation: str
    reference: str
    """The citation's entry in a list of references."""
    adapted: bool = False
    """Whether it extends the cited method, and is not itself in that paper."""
    caution: str = ""
    """What this map cannot resolve, or how it misleads."""
    by_patch: bool = False
    """Whether it perturbs parts of the scan instead of computing gradients."""
    by_region: bool = False
    """Whether those parts are atlas regions."""
    refines: str | None = None
    """The name of the patch test whose trials it refines."""
    units: str = "arbitrary"
    """The unit of a gradient method's map. A patch test uses the requested scale."""
    signed: bool = True
    """False if it shows evidence for the positive class alone."""
    needs_references: bool = False
    """Whether it needs reference scans, and therefore registration."""
    against_first_visit: bool = False
    """Whether its reference is the participant's first visit. The Swap Test enables it."""
    needs_relu: bool = False
    uses_feature_maps: bool = False
    uses_voxel_gradients: bool = True
    revision: int = 1

    @property
    def source(self) -> str:
        return f"after {self.citation}" if self.adapted else self.citation


_SELVARAJU = (
    "Selvaraju RR, Cogswell M, Das A, et al. Grad-CAM: visual explanations from deep networks via "
    "gradient-based localization. ICCV 2017:618-626."
)
_NIGRI = (
    "Nigri E, Ziviani N, Cappabianco F, Antunes A, Veloso A. Explainable deep CNNs for MRI-based "
    "diagnosis of Alzheimer's disease. arXiv:2004.12204, 2020."
)
_METHODS = (
    Method(
        name="refined-swap",
        title="Refined Swap Test",
        question="Where, within the patches that move a reference brain's score, is the evidence?",
        caution="Its values are densities: their mean over a patch is that patch's effect, so a "
        "small part can exceed it.",
        citation="Nigri et al. 2020",
        reference=_NIGRI,
        adapted=True,
        by_patch=True,
        refines="swap",
        needs_references=True,
    ),
    Method(
        name="region-swap",
        title="Region Swap Test",
        question="How far does each whole region of the scan move the score of a reference brain?",
        citation="Nigri et al. 2020",
        reference=_NIGRI,
        adapted=True,
        caution="The atlas leaves out the white matter of the cerebrum, so that is not tested.",
        by_patch=True,
        by_region=True,
        needs_references=True,
    ),
    Method(
        name="swap",
        title="Swap Test",
        question="How far does each patch of the scan move the score of a reference brain?",
        citation="Nigri et al. 2020",
        reference=_NIGRI,
        by_patch=True,
        needs_references=True,
    ),
    Method(
        name="occlusion",
        title="Occlusion",
        question="How far does the score fall when a patch is blanked?",
        citation="Zeiler and Fergus 2014",
        reference="Zeiler M, Fergus R. Visualizing and understanding convolutional networks. "
        "ECCV 2014:818-833.",
        caution="No real brain has a blank patch, so this map can mislead, even about the side.",
        by_patch=True,
    ),
    Method(
        name="integrated-gradients",
        title="Integrated Gradients",
        question="What does each voxel add on the way from an empty image?",
        citation="Sundararajan et al. 2017",
        reference="Sundararajan M, Taly A, Yan Q. Axiomatic attribution for deep networks. "
        "ICML 2017:3319-3328.",
        caution="Integrated Gradients start from zero: dark voxels get little credit.",
        units="log-odds",
    ),
    Method(
        name="gradcam",
        title="Grad-CAM",
        question="Where do the network's last features respond?",
        citation="Selvaraju et al. 2017",
        reference=_SELVARAJU,
        caution="Grad-CAM is no finer than the network's last feature map.",
        uses_feature_maps=True,
        uses_voxel_gradients=False,
    ),
    Method(
        name="guided-gradcam",
        title="Guided Grad-CAM",
        question="Which edges count where Grad-CAM responds?",
        citation="Selvaraju et al. 2017",
        reference=_SELVARAJU,
        caution="Guided Grad-CAM draws edges, and shows evidence for one class only.",
        signed=False,
        needs_relu=True,
        uses_feature_maps=True,
    ),
    Method(
        name="guided-backprop",
        title="Guided backpropagation",
        question="Which edges excite the network?",
        citation="Springenberg et al. 2015",
        reference="Springenberg JT, Dosovitskiy A, Brox T, Riedmiller M. Striving for simplicity: "
        "the all convolutional net. ICLR Workshops 2015.",
        caution="Guided backpropagation draws edges, and shows evidence for one class only.",
        signed=False,
        needs_relu=True,
    ),
    Method(
        name="change",
        title="Change since the first visit",
        question="How far does each patch of this visit move the score of the person's first one?",
        citation="Nigri et al. 2020",
        reference=_NIGRI,
        adapted=True,
        caution="Another scanner, noise or a slightly different alignment also count as change.",
        by_patch=True,
        against_first_visit=True,
    ),
)
METHODS = {method.name: method for method in _METHODS}
"""In decreasing order of reliability: a report shows first the first one that was run."""
CHOICES = [name for name, method in METHODS.items() if not method.against_first_visit]
