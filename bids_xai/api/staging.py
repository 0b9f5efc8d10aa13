"""Store an image or a file as a BIDS dataset of one scan, which the command's steps can read."""

import hashlib
import io
import re
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from nibabel import Nifti1Image
from nibabel.spatialimages import SpatialImage
from numpy.typing import ArrayLike

from bids_xai.api.options import StrPath
from bids_xai.api.volumes import ImageLike
from bids_xai.core.modality import DWI, T1W, Modality
from bids_xai.dataset.scans import Phenotype, Scan
from bids_xai.errors import NoInputError, UsageError
from bids_xai.files import compute_digest, write_atomically

BIDS_STEM_PATTERN = re.compile(r"(sub-[a-zA-Z0-9]+)(?:_(ses-[a-zA-Z0-9]+))?(?:_[\w+-]+)?")
MAX_LABEL_LENGTH = 64

GradientsLike = StrPath | ArrayLike


@dataclass(frozen=True)
class RawScan:
    """The content of a scan's files, and its BIDS name."""

    source: str
    """The user's path, or a description of an image in memory."""
    stem: str
    """The BIDS entities, such as "sub-01_ses-1"."""
    modality: Modality
    contents: dict[str, bytes]
    """By extension. The image is first, and its companions follow."""

    def compute_digest(self) -> str:
        """Return a digest of the name and the content."""
        digests = [hashlib.sha256(content).hexdigest() for content in self.contents.values()]
        return compute_digest(self.stem, digests)

    def write_dataset(self, root: Path, phenotype: Phenotype) -> Scan:
        """Write the files under `root`, and return their `Scan` with `phenotype`."""
        match = BIDS_STEM_PATTERN.fullmatch(self.stem)
        assert match
        participant_id, session_id = match.groups()
        directory = root / participant_id / (session_id or "") / self.modality.datatype
        paths = []
        for extension, content in self.contents.items():
            paths.append(directory / f"{self.stem}_{self.modality.suffix}{extension}")
            with write_atomically(paths[-1]) as temporary_path:
                temporary_path.write_bytes(content)
        image_path, *companions = paths
        return Scan(
            root,
            image_path.relative_to(root).as_posix(),
            participant_id,
            session_id,
            self.modality.suffix,
            tuple(companions),
            phenotype,
        )


def read_raw_scan(
    scan: ImageLike, bvals: GradientsLike | None, bvecs: GradientsLike | None
) -> RawScan:
    """Read the arguments `scan`, `bvals` and `bvecs` of `analyse_scan`.

    A BIDS file name is kept, because it seeds the choice of references.
    """
    if isinstance(scan, SpatialImage):
        file_name = scan.get_filename()
        path = Path(file_name) if file_name else None
        contents = {".nii": _encode_image(scan)}
    elif isinstance(scan, str | PathLike):
        path = Path(scan).expanduser()
        content = _read_file(path, "scan")
        if not path.name.endswith((".nii", ".nii.gz")):
            raise UsageError(f"{path} is not a .nii or .nii.gz file. Pass nibabel.load(path).")
        contents = {path.name[path.name.rindex(".nii") :]: content}
    else:
        raise UsageError(f"scan must be a nibabel image or a path; got {type(scan).__name__}.")
    base_name = path.name.removesuffix(".gz").removesuffix(".nii") if path else "image"
    source = str(path or "The image")
    arguments = {"bvals": bvals, "bvecs": bvecs}
    gradients = {}
    for (name, value), extension in zip(arguments.items(), DWI.companion_extensions, strict=True):
        if value is None and path and path.with_name(base_name + extension).exists():
            value = path.with_name(base_name + extension)
        if value is not None:
            gradients[extension] = _encode_gradients(value, name)
    modality = DWI if gradients or base_name.endswith(f"_{DWI.suffix}") else T1W
    if len(gradients) != len(modality.companion_extensions):
        raise UsageError(
            f"{source}: a diffusion series needs bvals and bvecs. Pass both, or put .bval and "
            ".bvec files of the same name in its directory."
        )
    stem = base_name.removesuffix(f"_{modality.suffix}")
    if not BIDS_STEM_PATTERN.fullmatch(stem):
        stem = f"sub-{re.sub('[^a-zA-Z0-9]', '', stem)[:MAX_LABEL_LENGTH] or 'image'}"
    return RawScan(source, stem, modality, contents | gradients)


def _read_file(path: Path, argument_name: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise NoInputError(
            f"{path}: cannot be read ({error.strerror}). Check the argument {argument_name}."
        ) from None


def _encode_image(image: SpatialImage) -> bytes:
    """Return `image` as a NIfTI file. Its header is kept, because the image check reads it."""
    if image.affine is None:
        raise UsageError("scan has affine=None, so its orientation is unknown. Give it an affine.")
    voxels = np.asarray(image.dataobj, dtype=np.float32)
    header = image.header if isinstance(image, Nifti1Image) else None
    return Nifti1Image(voxels, image.affine, header, dtype=np.float32).to_bytes()


def _encode_gradients(gradients: GradientsLike, argument_name: str) -> bytes:
    if isinstance(gradients, str | PathLike):
        return _read_file(Path(gradients).expanduser(), argument_name)
    buffer = io.BytesIO()
    try:
        np.savetxt(buffer, np.atleast_2d(np.asarray(gradients, dtype=float)))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{argument_name} must be a path or an array of numbers: {error}"
        ) from None
    return buffer.getvalue()
