"""Loading through MONAI's readers: what they would get wrong without a word, and why they fail."""

import copy
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from monai.data import ImageReader, NrrdReader
from monai.data.utils import orientation_ras_lps
from monai.utils import ensure_tuple

from monai_inv.errors import GeometryError, import_extra
from monai_inv.io.metadata import loaded_shape
from monai_inv.io.paths import FORMATS_HINT, has_suffix

_ITK_SUFFIXES = (".mha", ".mhd", ".nhdr", ".hdr", ".img", ".tif", ".tiff")
# How pydicom, ITK and Pillow say that a file is not theirs. The first two get every file that no reader claims.
_NOT_RECOGNISED = ("'DICM' prefix is missing", "Could not create IO object", "cannot identify image file")
_SIGNS_TO_LPS = {
    **dict.fromkeys(("right-anterior-superior", "ras"), (-1, -1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las"), (1, -1, 1)),
    **dict.fromkeys(("left-posterior-superior", "lps"), (1, 1, 1)),
}
_SAME_PLACE_IN_SLICES = 0.25  # above the rounding of a scanner's positions; one missing slice moves others by more


class ExactNrrdReader(NrrdReader):
    """Keeps the file's dtype and converts every anatomical space. MONAI's rounds to float32 and converts only one."""

    @classmethod
    def in_place_of(cls, reader: ImageReader) -> ImageReader:
        """This reader with the options of `reader` if that is MONAI's for NRRD, and otherwise `reader`."""
        if type(reader) is not NrrdReader:
            return reader
        return cls(reader.channel_dim, reader.dtype, reader.index_order, reader.affine_lps_to_ras, **reader.kwargs)

    def get_data(self, img: Any) -> tuple[np.ndarray, dict]:
        images, uncast = ensure_tuple(img), copy.copy(self)
        for header in (image.header for image in images):
            if signs := _SIGNS_TO_LPS.get(header.get("space", "").lower()):
                header.update({key: header[key] * signs for key in ("space directions", "space origin")})
                header["space"] = "left-posterior-superior"
        uncast.dtype = np.result_type(*(image.array for image in images))
        return NrrdReader.get_data(uncast, img)


def why_unreadable(paths: Sequence[Path], error: Exception) -> str:
    """The cause and the fix, for a reader's `error` on `paths`."""
    cause = str(error).partition("\n")[0].rstrip(".")
    if any(path.is_dir() for path in paths):
        return (
            f"a folder must hold the files of one DICOM series, and this one does not load as such ({cause}). Name a "
            f"file in it, or the folder of one series. {FORMATS_HINT}"
        )
    if not any(phrase in cause for phrase in _NOT_RECOGNISED):
        return f"it is damaged, or no installed reader knows it ({cause}). Export it again as NIfTI. {FORMATS_HINT}"
    if any(has_suffix(path, _ITK_SUFFIXES) for path in paths) and not importlib.util.find_spec("itk"):
        return f"its format needs itk, which is not installed. {FORMATS_HINT}"
    return (
        "it is no image in a format that an installed reader knows. Expected a file such as .nii.gz, .nrrd, .dcm or "
        f".png, or a folder of DICOM files. Check that this is the scan, with its own extension. {FORMATS_HINT}"
    )


def require_slices_in_place(path: Path, meta: Mapping) -> None:
    """Refuse a DICOM volume whose affine puts a slice where its files have none. The readers assume even steps."""
    is_dicom, shape = path.is_dir() or has_suffix(path, (".dcm",)), loaded_shape(meta)
    if not is_dicom or len(shape) < 3 or not importlib.util.find_spec("pydicom"):
        return
    recorded = np.unique(np.array(list(_slice_positions(path)), np.float64), axis=0)
    if len(recorded) < 2:  # a film of one plane, or no positions at all
        return
    affine = np.asarray(meta["affine"])
    step, origin = (affine if meta.get("space") == "LPS" else orientation_ras_lps(affine))[:3, 2:].T
    shift = max(np.linalg.norm(recorded - origin - k * step, axis=1).min() for k in range(shape[2]))
    if shift > _SAME_PLACE_IN_SLICES * np.linalg.norm(step):
        raise GeometryError(
            f"its slices would lie up to {shift:.3g} mm from their recorded positions, as when one is missing, series "
            "are mixed, the gantry was tilted, or a multi-frame file is read without itk. Convert it to NIfTI first, "
            "or name a `reader` to take it as that reader does."
        )


def _slice_positions(path: Path) -> Iterator[Sequence[float]]:
    """In LPS millimetres, of each file and each frame at `path`."""
    pydicom = import_extra("pydicom", "formats")
    for file in path.iterdir() if path.is_dir() else [path]:
        if file.is_file() and pydicom.misc.is_dicom(file):
            dataset = pydicom.dcmread(file, stop_before_pixels=True)
            frames = dataset.get("PerFrameFunctionalGroupsSequence", [])
            planes = [plane for frame in frames for plane in frame.get("PlanePositionSequence", [])] or [dataset]
            yield from filter(None, (plane.get("ImagePositionPatient") for plane in planes))
