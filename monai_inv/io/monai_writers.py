"""Saving through MONAI's writers. They drop what a format cannot hold without a word, so their work is checked."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
import torch
from monai.data import ITKReader, ITKWriter, NibabelWriter, PILWriter

from monai_inv.errors import GeometryError, MonaiInvError, import_extra
from monai_inv.geometry import Grid, matrices
from monai_inv.io.atomic import atomic_draft
from monai_inv.io.casting import cast_exactly, cast_for_storage
from monai_inv.io.header import as_4x4, pad_shape
from monai_inv.io.paths import FORMATS_HINT
from monai_inv.io.provenance import claim_files

_PICTURE_DTYPES = {
    **dict.fromkeys((".jpg", ".jpeg", ".bmp"), ("uint8",)),
    ".png": ("uint8", "uint16"),
    **dict.fromkeys((".tif", ".tiff"), ("uint8", "uint16", "int32", "float32")),
}
_DTYPES = {**_PICTURE_DTYPES, ".dcm": ("uint8", "uint16")}
_SAME_PLACE_IN_VOXELS = 0.01  # above the rounding of a header's numbers, far below what a viewer shows
_USE_NIFTI = "set `output_ext` to .nii.gz, which holds any image."


class WriterOptions(NamedTuple):
    """The keyword arguments for a writer's constructor, `set_data_array`, `set_metadata` and `write`."""

    init: dict[str, Any]
    data: dict[str, Any]
    meta: dict[str, Any]
    write: dict[str, Any]


def write_with_monai(
    path: Path,
    voxels: np.ndarray,
    affine: np.ndarray,
    meta: Mapping,
    writers: Sequence[type],
    options: WriterOptions,
    overwrite: bool,
) -> None:
    """Write channel-first `voxels` and their RAS `affine` atomically, with the first of `writers` that keeps both."""
    dtype, scale = options.init["output_dtype"], options.init["scale"]
    if scale is None:
        voxels = _in_dtype_of(path.suffix.lower(), cast_for_storage(voxels, dtype))
        dtype = voxels.dtype.type
    else:  # the writer maps [0, 1] to integers
        dtype = np.min_scalar_type(scale) if dtype is None or str(dtype) == "auto" else dtype
        cast_exactly(np.array([scale]), dtype)
    options = options._replace(init={**options.init, "output_dtype": dtype})
    failures: list[tuple[type, Exception]] = []
    for writer_class in dict.fromkeys(writers):
        try:
            with atomic_draft(path) as draft:
                _write(writer_class, draft, voxels, affine, meta, options)
                _require_kept(writer_class, draft, voxels, affine)
                claim_files(draft.parent, path.parent, overwrite)
            return
        except Exception as error:  # each writer's library has its own types
            if isinstance(error, OSError) and error.errno:  # the disk failed, so another writer would too
                raise
            failures.append((writer_class, error))
    if loss := next((error for _, error in failures if isinstance(error, MonaiInvError)), None):
        raise loss
    causes = "; ".join(f"{kind.__name__}: {' '.join(str(error).split()):.400}" for kind, error in failures)
    fix = "Check the disk's free space, or" if ITKWriter in writers else f"{FORMATS_HINT}; or"
    raise MonaiInvError(f"no installed writer could write it ({causes}). {fix} {_USE_NIFTI}") from failures[0][1]


def _in_dtype_of(suffix: str, voxels: np.ndarray) -> np.ndarray:
    """`voxels` in a dtype that the format has."""
    if suffix not in _DTYPES or voxels.dtype.name in _DTYPES[suffix]:
        return voxels
    for dtype in _DTYPES[suffix]:
        with contextlib.suppress(MonaiInvError):
            return cast_exactly(voxels, dtype)
    scaling = "For a picture of values from 0 to 1, pass scale=255. " if suffix in _PICTURE_DTYPES else ""
    raise MonaiInvError(
        f"{suffix} holds {' or '.join(_DTYPES[suffix])}, which would change these {voxels.dtype.name} values from "
        f"{voxels.min():g} to {voxels.max():g}. {scaling}Otherwise round and clip them, or {_USE_NIFTI}"
    )


def _write(
    writer_class: type, path: Path, voxels: np.ndarray, affine: np.ndarray, meta: Mapping, options: WriterOptions
) -> None:
    layout: dict[str, Any] = {"channel_dim": 0}
    is_off_plane = len(affine) > 3 and affine[2, [0, 1, -1]].any()
    if writer_class is ITKWriter and _is_flat(voxels) and is_off_plane and not _is_picture(writer_class, path, voxels):
        affine = as_4x4(affine, 2)
        if len(voxels) == 1:  # ITK's 2D images all lie at z = 0, so the slice becomes a volume of one
            voxels, layout = voxels[0], {"channel_dim": None, "squeeze_end_dims": False}
    writer = writer_class(**options.init)
    writer.set_data_array(data_array=voxels, **{**options.data, **layout})
    writer.set_metadata(meta_dict={**meta, "affine": torch.from_numpy(affine), "space": "RAS"}, **options.meta)
    if writer_class is PILWriter:  # Pillow misses a short write, as on a full disk, so it gets no real file
        content = io.BytesIO()
        content.name = path.name  # which tells the format
        writer.write(content, **options.write)
        path.write_bytes(content.getbuffer())
    else:
        writer.write(str(path), **options.write)


def _is_flat(voxels: np.ndarray) -> bool:
    return set(voxels.shape[3:]) <= {1}


def _is_picture(writer_class: type, path: Path, voxels: np.ndarray) -> bool:
    return issubclass(writer_class, PILWriter) or (path.suffix.lower() in _PICTURE_DTYPES and _is_flat(voxels))


def _require_kept(writer_class: type, path: Path, voxels: np.ndarray, affine: np.ndarray) -> None:
    """Refuse a file that lacks voxels, values or the affine. A picture is not meant to hold an affine."""
    if _is_picture(writer_class, path, voxels):
        if not _is_flat(voxels):
            raise GeometryError(
                f"a picture holds one plane, but the image has the shape {voxels.shape[1:]}. Pick a slice, as in "
                f"image[..., 0], or {_USE_NIFTI}"
            )
    elif writer_class in (ITKWriter, NibabelWriter):  # only its author can read what another writer makes
        stored, stored_affine = _read_with_itk(path) if writer_class is ITKWriter else _read_with_nibabel(path)
        if not np.array_equal(stored.squeeze(), np.moveaxis(voxels, 0, -1).squeeze(), equal_nan=True):
            raise MonaiInvError(
                f"this format would change its voxels, {voxels.dtype.name} of the shape {voxels.shape}. "
                f"Instead, {_USE_NIFTI}"
            )
        grid = Grid(pad_shape(voxels.shape[1:4]), as_4x4(affine, min(voxels.ndim - 1, 3)))
        corners = matrices.corners([0] * 3, np.array(grid.shape) - 1)
        shift = np.abs(matrices.map_points(matrices.resized(stored_affine, 4), corners) - grid.to_world(corners)).max()
        if grid.is_placed and shift > _SAME_PLACE_IN_VOXELS * min(grid.spacing):
            raise GeometryError(
                f"this format cannot hold its affine, {affine.round(4).tolist()}: voxels would move by up to "
                f"{shift:.3g} mm. Instead, {_USE_NIFTI}"
            )


def _read_with_itk(path: Path) -> tuple[np.ndarray, np.ndarray]:
    itk = import_extra("itk", "formats")
    # Vectors of doubles hold every image that ITK writes; left to choose, it fails on some.
    voxels, meta = ITKReader().get_data([itk.imread(path, itk.VariableLengthVector[itk.D])])
    return voxels, meta["affine"]


def _read_with_nibabel(path: Path) -> tuple[np.ndarray, np.ndarray]:
    image: Any = nibabel.load(path, mmap=False)
    return np.asarray(image.dataobj), image.affine
