"""Reading NIfTI and MGZ files: nibabel parses the header, and every byte of a gzip is checked."""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from isal import igzip, igzip_lib
from nibabel import Nifti1Header
from nibabel.freesurfer.mghformat import MGHError, MGHHeader
from nibabel.spatialimages import HeaderDataError
from nibabel.volumeutils import apply_read_scaling

from monai_inv.errors import MonaiInvError
from monai_inv.io.casting import cast_exactly, numpy_dtype
from monai_inv.io.header import (
    HEADER_CLASSES,
    check_affine,
    encode_header,
    header_affine,
    header_for_grid,
    header_shape,
)
from monai_inv.io.paths import GZIP_SUFFIXES, MGH_SUFFIXES, has_suffix, naming

MAX_BYTES = 16 * 2**30
_BEST_GZIP_RATIO = 1032  # deflate spends at least two bits on 258 bytes
_CHUNK_BYTES = 2**19  # stays in cache between isal's buffer and ours
_MGH_HEADER_BYTES = 284
_GZIP_ERRORS: tuple[Any, ...] = (EOFError, igzip.BadGzipFile, igzip_lib.IsalError)
_DAMAGED = "Copy or export the file again."
_MISNAMED = "Check its extension (.gz means compressed), or copy or export the file again."


class Scan(NamedTuple):
    """A loaded file. `write_nifti(path, *scan)` writes it back."""

    voxels: np.ndarray
    """`(C, *spatial)`. The file's axes after the third are folded into C."""
    affine: np.ndarray
    """4x4, voxel indices to RAS millimetres."""
    header: str
    """The header's geometry, as JSON."""


class _Layout(NamedTuple):
    geometry: Nifti1Header
    affine: np.ndarray
    dtype: np.dtype
    offset: int
    scaling: tuple[float | None, float | None] = (None, None)


def read_nifti(path: str | os.PathLike, dtype: Any = None, max_bytes: int = MAX_BYTES) -> Scan:
    """Read a `.nii`, `.nii.gz`, `.mgh` or `.mgz` file.

    Args:
        path: the file.
        dtype: what to cast the voxels to; a cast that would change a label is an error. By default the file's own,
            or float64 where it has a slope or an intercept.
        max_bytes: refuse a file whose voxels would take more memory than this.
    """
    with naming(path, "read"):
        with open_decompressed(path) as stream:
            layout = _mgh_layout(stream) if has_suffix(path, MGH_SUFFIXES) else _nifti_layout(stream)
            shape = header_shape(layout.geometry)
            _check_size(path, layout, dtype, max_bytes)
            stored = _read_voxels(stream, layout, math.prod(shape))
        voxels = cast_exactly(apply_read_scaling(stored, *layout.scaling), dtype)
    channel_last = voxels.reshape((*shape[:3], -1), order="F")
    return Scan(np.moveaxis(channel_last, -1, 0), layout.affine, encode_header(layout.geometry))


@contextmanager
def open_decompressed(path: str | os.PathLike) -> Iterator[BinaryIO]:
    """The file's bytes, through gzip if its name says so."""
    opener: Any = igzip.open if has_suffix(path, GZIP_SUFFIXES) else open
    try:
        with opener(path, "rb") as stream:
            yield stream
    except _GZIP_ERRORS as error:
        raise MonaiInvError(f"its gzip data is truncated or corrupt ({error}). {_MISNAMED}") from error


def read_header(stream: BinaryIO) -> Nifti1Header:
    """The NIfTI-1 or NIfTI-2 header at the start of `stream`, in either byte order, with nothing repaired."""
    start = stream.read(4)
    for header_class in HEADER_CLASSES.values():
        size = header_class.sizeof_hdr
        for order in "<>":
            if start == struct.pack(f"{order}i", size) and len(block := start + stream.read(size - 4)) == size:
                header = header_class(block, endianness=order, check=False)
                if header["magic"] == header_class.single_magic:
                    return header
    raise MonaiInvError(f"it does not start with a whole NIfTI header. {_MISNAMED}")


def _nifti_layout(stream: BinaryIO) -> _Layout:
    header = read_header(stream)
    try:
        dtype, scaling = header.get_data_dtype(), header.get_slope_inter()
        offset = max(int(header["vox_offset"]), header.single_vox_offset)
    except (HeaderDataError, KeyError, OverflowError, ValueError) as error:
        raise MonaiInvError(f"its datatype, scaling or vox_offset is invalid ({error}). {_DAMAGED}") from error
    if dtype.kind not in "iufc":
        kind = header.get_value_label("datatype")
        raise MonaiInvError(f"its voxels must be numbers, got the datatype {kind}. Store colours along a fourth axis.")
    return _Layout(header, header_affine(header), dtype, offset, scaling)


def _mgh_layout(stream: BinaryIO) -> _Layout:
    block = stream.read(_MGH_HEADER_BYTES)
    try:
        header = MGHHeader(block[: MGHHeader.template_dtype.itemsize].ljust(MGHHeader.template_dtype.itemsize, b"\0"))
        dtype, affine = header.get_data_dtype(), header.get_affine().astype(np.float64)
    except (HeaderDataError, KeyError, MGHError) as error:
        raise MonaiInvError(f"it does not start with an MGH header ({error}). {_DAMAGED}") from error
    check_affine(affine, 3)
    if min(shape := header.get_data_shape()) < 1:
        raise MonaiInvError(f"its axes must have a positive size, got {header['dims']}. {_DAMAGED}")
    return _Layout(header_for_grid(shape, affine), affine, dtype, _MGH_HEADER_BYTES)


def _check_size(path: str | os.PathLike, layout: _Layout, dtype: Any, max_bytes: int) -> None:
    shape = header_shape(layout.geometry)
    claim = f"its header claims {shape} voxels of {layout.dtype.name}"
    on_disk = os.path.getsize(path)
    capacity = on_disk * (_BEST_GZIP_RATIO if has_suffix(path, GZIP_SUFFIXES) else 1)
    if layout.offset + math.prod(shape) * layout.dtype.itemsize > capacity:
        raise MonaiInvError(f"{claim}, more than its {on_disk} bytes can hold: it is truncated or corrupt. {_DAMAGED}")
    scaled_itemsize = 0 if layout.scaling in ((None, None), (1, 0)) else 8
    itemsize = max(layout.dtype.itemsize, scaled_itemsize, 0 if dtype is None else numpy_dtype(dtype).itemsize)
    if (needed := math.prod(shape) * itemsize) > max_bytes:
        raise MonaiInvError(f"{claim}, which need {needed} bytes. If that is right, raise `max_bytes` ({max_bytes}).")


def _read_voxels(stream: BinaryIO, layout: _Layout, count: int) -> np.ndarray:
    stream.seek(layout.offset)
    buffer = np.empty(count * layout.dtype.itemsize, np.uint8)
    for start in range(0, len(buffer), _CHUNK_BYTES):
        chunk = buffer[start : start + _CHUNK_BYTES]
        if stream.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
            raise MonaiInvError(f"it is truncated: it ends before its {count} voxels do. {_DAMAGED}")
    while stream.read(_CHUNK_BYTES):  # a gzip's checksum comes last
        pass
    return buffer.view(layout.dtype)
