"""The image check: detect artefacts and lesions that invalidate the score of a T1w scan."""

from bids_xai.core.finding import Finding
from bids_xai.preprocess.t1w.artefacts.check import check_image
from bids_xai.preprocess.t1w.artefacts.findings import ImageCheck
from bids_xai.preprocess.t1w.artefacts.header import check_header

__all__ = ["Finding", "ImageCheck", "check_header", "check_image"]
