"""Writing NIfTI files that lie where their source does."""

import functools
import io
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from isal import igzip_threaded
from nibabel import Nifti1Header

from monai_inv.convert import convert_data_type
from monai_inv.errors import GeometryError, MonaiInvError
from monai_inv.geometry import Step
from monai_inv.io.atomic import atomic_write
from monai_inv.io.casting import cast_for_storage
from monai_inv.io.header import (
    check_affine,
    decode_header,
    header_affine,
    header_for_grid,
    header_shape,
    pad_shape,
    same_grid,
)
from monai_inv.io.paths import GZIP_SUFFIXES, NIFTI_SUFFIXES, has_suffix, naming
from monai_inv.io.provenance import create_stamp, require_replaceable_nifti
from monai_inv.resample.runs import apply_steps
from monai_inv.tensors import unwrap

_GZIP_BLOCK_BYTES = 2**20


def write_nifti(
    path: str | os.PathLike,
    voxels: Any,
    affine: Any,
    header: str | None = None,
    dtype: Any = "auto",
    squeeze_end_dims: bool = True,
    source: str | os.PathLike | None = None,
) -> None:
    """Write a `.nii` or `.nii.gz` file, atomically.

    Args:
        path: the file. Missing folders are made.
        voxels: a channel-first array or tensor. Channels become the file's last axis.
        affine: voxel indices to RAS millimetres.
        header: the source's header, from `read_nifti` or `meta["nifti_header"]`. If `voxels` lie on its grid, the
            file gets its geometry unchanged; otherwise it gets `affine`, in the spaces that the header names.
        dtype: what to store. "auto" stores whole numbers as integers and other data as float32, and None keeps the
            dtype. A cast that would change a label is an error.
        squeeze_end_dims: drop trailing axes of size 1 that the source does not have.
        source: the input that this is the result for. A digest of its path goes in the file, and a file with the
            digest of another input is not replaced.
    """
    with naming(path, "write"):
        if not has_suffix(path, NIFTI_SUFFIXES):
            raise MonaiInvError("the name must end in .nii or .nii.gz. For other formats, use SaveImage.")
        create_own_stamp = None if source is None else functools.partial(create_stamp, source)
        parts = encode_nifti(voxels, affine, header, dtype, squeeze_end_dims, create_own_stamp)
        write_encoded(path, parts, lambda: require_replaceable_nifti(path, source, only_own=False))


def write_encoded(path: str | os.PathLike, parts: list[Any], before_replacing: Callable[[], None] | None) -> None:
    """Write what `encode_nifti` gave, atomically. `before_replacing` may raise to keep an existing file."""
    with atomic_write(path, before_replacing) as file:
        file.writelines([_compress(parts)] if has_suffix(path, GZIP_SUFFIXES) else parts)


def gzipped_nifti(voxels: Any, affine: Any, header: str | None, dtype: Any = "auto") -> memoryview:
    """What `write_nifti` would put in a `.nii.gz` file."""
    return _compress(encode_nifti(voxels, affine, header, dtype, squeeze=True))


def encode_nifti(
    voxels: Any,
    affine: Any,
    header: str | None,
    dtype: Any,
    squeeze: bool,
    describe: Callable[[Any, Any], bytes] | None = None,
) -> list[Any]:
    """The bytes of a file's header and of its voxels. `describe` gives the header's `descrip` from the two."""
    voxels = convert_data_type(unwrap(voxels, "voxels"), np.ndarray)[0]
    if not 2 <= voxels.ndim <= 7 or voxels.size == 0:
        raise GeometryError(f"expected a channel axis and 1 to 6 more, none empty, got the shape {voxels.shape}.")
    affine = _checked_affine(affine, voxels.ndim - 1)
    source = None if header is None else decode_header(header)
    if source is not None:
        _check_axes(voxels.shape, header_shape(source)[:3])
    geometry = _geometry(voxels.shape, affine, source, squeeze)
    stored = _in_file_order(cast_for_storage(voxels, dtype))
    geometry.set_data_dtype(stored.dtype)
    geometry.set_slope_inter(1, 0)
    geometry["vox_offset"] = geometry.single_vox_offset
    voxel_bytes = stored.reshape(-1).view(np.uint8).data
    geometry["descrip"] = b"" if describe is None else describe(geometry, voxel_bytes)
    return [geometry.binaryblock.ljust(geometry.single_vox_offset, b"\0"), voxel_bytes]


def _checked_affine(affine: Any, ndim: int) -> np.ndarray:
    matrix = np.asarray(convert_data_type(affine, np.ndarray, dtype=np.float64, wrap_sequence=True)[0])
    ndim = min(ndim, 3)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or len(matrix) <= ndim:
        raise GeometryError(f"expected one square affine for {ndim} axes, got the shape {matrix.shape}.")
    check_affine(matrix, ndim)
    return matrix


def _check_axes(shape: tuple[int, ...], source_shape: tuple[int, ...]) -> None:
    """Refuse a `shape` that has the source's volume one axis early or late, which would be saved scrambled."""
    if len(source_shape) < 3 or min(source_shape) == 1 or shape[1:4] == source_shape:
        return
    fixes = {
        shape[:3]: "Put a channel axis first, as in voxels[None].",
        shape[2:5]: "If it is a batch, save each item.",
    }
    if fix := fixes.get(source_shape):
        raise GeometryError(
            f"expected (channels, *spatial), got the shape {shape} for a source of {source_shape}. {fix}"
        )


def _geometry(shape: tuple[int, ...], affine: np.ndarray, source: Nifti1Header | None, squeeze: bool) -> Nifti1Header:
    """The header for channel-first voxels of `shape`: the source's own, if they lie on its grid."""
    spatial = shape[1:4]
    file_shape = (*pad_shape(shape[1:]), shape[0])
    if source is None or not same_grid(spatial, affine, header_shape(source)[:3], header_affine(source)):
        return header_for_grid(_squeezed(file_shape, 1) if squeeze else file_shape, affine, source)
    source_shape = header_shape(source)
    if squeeze:
        # Channels unfold into the source's further axes, but axes of the data's own are never regrouped.
        fits = math.prod(source_shape) == math.prod(shape) and shape[4:] == source_shape[3 : len(shape) - 1]
        file_shape = source_shape if fits else _squeezed(file_shape, min(len(source_shape), 3))
    if max(file_shape) > np.iinfo(source["dim"].dtype).max:
        return header_for_grid(file_shape, affine, source)
    source["dim"] = (len(file_shape), *file_shape, *(1,) * (7 - len(file_shape)))
    for axis in range(len(source_shape) + 1, len(file_shape) + 1):  # ITK refuses a step of 0 on an axis in use
        source["pixdim"][axis] = source["pixdim"][axis] or 1
    return source


def _squeezed(shape: tuple[int, ...], min_ndim: int) -> tuple[int, ...]:
    while len(shape) > min_ndim and shape[-1] == 1:
        shape = shape[:-1]
    return shape


def _in_file_order(voxels: np.ndarray) -> np.ndarray:
    """A contiguous array with the first spatial axis fastest and the channels slowest."""
    view = np.moveaxis(voxels, 0, -1).T
    if view.flags.c_contiguous or view.ndim != 4:
        return np.ascontiguousarray(view)
    return apply_steps(unwrap(voxels), (Step.permute(voxels.shape[1:], (2, 1, 0)),)).numpy()


def _compress(parts: list[Any]) -> memoryview:
    # Into memory, so that a full disk raises in this thread and not in one of isal's.
    compressed = io.BytesIO()
    with igzip_threaded.open(compressed, "wb", threads=torch.get_num_threads(), block_size=_GZIP_BLOCK_BYTES) as stream:
        stream.writelines(parts)
    return compressed.getbuffer()
