"""The publications that a methods paragraph can cite."""

from bids_xai.explain.methods import METHODS

REFERENCES = {
    "Beheshti et al. 2019": "Beheshti I, et al. Bias-adjustment in neuroimaging-based brain age "
    "frameworks: a robust scheme. NeuroImage: Clinical 2019.",
    "Fisch et al. 2024": "Fisch L, Zumdick S, Barkhau C, et al. deepbet: Fast brain extraction of "
    "T1-weighted MRI using Convolutional Neural Networks. Computers in Biology and Medicine "
    "2024;179:108845.",
    "Fonov et al. 2011": "Fonov V, Evans AC, Botteron K, et al. Unbiased average age-appropriate "
    "atlases for pediatric studies. NeuroImage 2011;54(1):313-327.",
    "Garyfallidis et al. 2014": "Garyfallidis E, Brett M, Amirbekian B, et al. Dipy, a library "
    "for the analysis of diffusion MRI data. Frontiers in Neuroinformatics 2014;8:8.",
    "Golkov et al. 2018": "Golkov V, Swazinna P, Schmitt MM, et al. q-Space deep learning for "
    "Alzheimer's disease diagnosis: global prediction and weakly-supervised localization. "
    "ISMRM 2018:1580.",
    "Guo et al. 2017": "Guo C, Pleiss G, Sun Y, Weinberger KQ. On calibration of modern neural "
    "networks. arXiv:1706.04599, 2017.",
    "Jenkinson and Smith 2001": "Jenkinson M, Smith S. A global optimisation method for robust "
    "affine registration of brain images. Medical Image Analysis 2001;5(2):143-156.",
    "Jenkinson et al. 2012": "Jenkinson M, Beckmann C, Behrens T, Woolrich M, Smith S. FSL. "
    "NeuroImage 2012;62(2):782-790.",
    "Korolev et al. 2017": "Korolev S, Safiullin A, Belyaev M, Dodonova Y. Residual and plain "
    "convolutional neural networks for 3D brain MRI classification. arXiv:1701.06643, 2017.",
    "Manera et al. 2020": "Manera AL, Dadar M, Fonov V, Collins DL. CerebrA, registration and "
    "manual label correction of Mindboggle-101 atlas for MNI-ICBM152 template. Scientific Data "
    "2020;7:237.",
    "Qiu et al. 2022": "Qiu S, Miller MI, Joshi PS, et al. Multimodal deep learning for "
    "Alzheimer's disease dementia assessment. Nature Communications 2022;13:3404.",
    "Van Leemput et al. 1999": "Van Leemput K, Maes F, Vandermeulen D, Suetens P. Automated "
    "model-based bias field correction of MR images of the brain. IEEE Transactions on Medical "
    "Imaging 1999;18(10):885-896.",
    "Thyreau et al. 2018": "Thyreau B, et al. Segmentation of the hippocampus by transferring "
    "algorithmic knowledge for large cohort processing. Medical Image Analysis 2018. "
    "doi:10.1016/j.media.2017.11.004.",
    "Vercauteren et al. 2009": "Vercauteren T, Pennec X, Perchant A, Ayache N. Diffeomorphic "
    "demons: efficient non-parametric image registration. NeuroImage 2009;45(1 Suppl):S61-S72.",
    "Zhang et al. 2001": "Zhang Y, Brady M, Smith S. Segmentation of brain MR images through a "
    "hidden Markov random field model and the expectation-maximization algorithm. IEEE "
    "Transactions on Medical Imaging 2001;20(1):45-57.",
} | {method.citation: method.reference for method in METHODS.values()}


def join_with_references(sentences: list[str]) -> tuple[str, list[str]]:
    """Return `sentences` as one paragraph, and the entries of `REFERENCES` that it cites."""
    text = " ".join(sentences)
    return text, [entry for key, entry in sorted(REFERENCES.items()) if key in text]
