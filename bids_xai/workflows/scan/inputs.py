"""Write, find and read the files of a network input."""

from pathlib import Path

import numpy as np

from bids_xai.core.input_spec import GradientTable, InputSpec
from bids_xai.errors import BadDataError
from bids_xai.files import get_sidecar_path, write_atomically
from bids_xai.models.card import ModelCard
from bids_xai.outputs.records import InputInfo
from bids_xai.outputs.storage import read_record
from bids_xai.preprocess.dwi.gradients import get_bvec_axes
from bids_xai.preprocess.dwi.protocol import match_protocol
from bids_xai.preprocess.interface import NetworkInput
from bids_xai.space.nifti import read_derivative, to_channels_first, write_image


def write_input(
    path: Path, result: NetworkInput, spec: InputSpec, sources: list[str]
) -> tuple[InputInfo, list[Path]]:
    """Write a network input, and for DWI its .bval and .bvec files.

    Args:
        path: The path of the image.
        result: The image and its channel metadata.
        spec: The specification that `result` was built from.
        sources: The BIDS URIs of the raw files.

    Returns:
        The sidecar record, which the caller writes, and the paths of the written files.
    """
    outputs = [write_image(path, result.image, None)]
    if channels := result.channels:
        gradients = channels.rotated_gradients
        stem = path.name.split(".")[0]
        bvecs = np.linalg.solve(
            get_bvec_axes(result.image.affine), np.transpose(gradients["bvecs"])
        )
        for extension, rows in (("bval", [gradients["bvals"]]), ("bvec", bvecs.round(6) + 0.0)):
            outputs.append(path.with_name(f"{stem}.{extension}"))
            with write_atomically(outputs[-1]) as temporary_path:
                np.savetxt(temporary_path, rows, fmt="%g")
    channel_metadata = vars(channels) if channels else {}
    return InputInfo(
        sources=sources, skull_stripped=spec.is_stripped, input=spec, **channel_metadata
    ), outputs


def find_input(path: Path, card: ModelCard) -> Path:
    """Find the network input that matches a model.

    Args:
        path: Any network input of the scan.
        card: The model's card.

    Returns:
        `path`, or the input of the same scan in its directory whose spec is `card.input`.

    Raises:
        BadDataError: If the scan has no such input.
    """

    def read_input_spec(image_path: Path) -> InputSpec | None:
        info = read_record(get_sidecar_path(image_path), InputInfo)
        return info.input if info else None

    if read_input_spec(path) == card.input or (
        read_input_spec(path) is None and card.preprocessing
    ):
        return path  # Format 1 has one input per scan and does not record its spec.
    scan_prefix = path.name.split("_desc-")[0].split("_space-")[0]
    for candidate_path in sorted(path.parent.glob(f"*_{card.modality}.nii.gz")):
        is_same_scan = candidate_path.name.startswith(
            (f"{scan_prefix}_space-", f"{scan_prefix}_desc-")
        )
        if is_same_scan and read_input_spec(candidate_path) == card.input:
            return candidate_path
    raise BadDataError(
        f"{path} is not the input that {card.name} takes, and none beside it is. Run participant "
        "level on this scan with that model first."
    )


def read_acquired_gradients(path: Path) -> GradientTable:
    """Return the acquired gradient table from the sidecar of the DWI input at `path`."""
    info = read_record(get_sidecar_path(path), InputInfo)
    if info is None or info.acquired_gradients is None:
        raise BadDataError(
            f"{get_sidecar_path(path)} is missing or damaged. Preprocess the series again."
        )
    return info.acquired_gradients


def read_input(
    path: Path, gradients: GradientTable | None, *, name: str
) -> tuple[np.ndarray, str | None]:
    """Read a network input.

    Args:
        path: The path of the image.
        gradients: The model's gradient table for DWI, otherwise None.
        name: The scan's name, for error messages.

    Returns:
        The voxels with shape (C, X, Y, Z), and the method by which DWI channels were matched to
        `gradients` (None if `gradients` is None).
    """
    image = to_channels_first(read_derivative(path))
    if gradients is None:
        return image, None
    return match_protocol(image, read_acquired_gradients(path), gradients, name=name)
