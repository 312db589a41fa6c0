"""MONAI's metadata dictionary: making it for a NIfTI file, as `NibabelReader` does, and reading its fields."""

from collections.abc import Mapping, Sequence
from typing import Any

import nibabel.orientations
import numpy as np
from monai.data import NibabelReader
from monai.data.utils import is_no_channel

from monai_inv.convert import convert_data_type
from monai_inv.errors import GeometryError, MonaiInvError
from monai_inv.io.header import GEOMETRY_FIELDS, HEADER_KEY, decode_header, header_shape, same_grid
from monai_inv.io.reading import read_nifti

_OPTIONS_WITHOUT_EFFECT = {"mmap", "keep_file_open"}


def read_with_meta(paths: Sequence[str], options: NibabelReader, dtype: Any, max_bytes: int) -> tuple[np.ndarray, dict]:
    """The voxels of `paths`, stacked as channels if there are several, and the first one's metadata."""
    if unknown := sorted(set(options.kwargs) - _OPTIONS_WITHOUT_EFFECT):
        raise MonaiInvError(
            f"cannot read {paths[0]}: {unknown} are neither arguments of LoadImage nor options for this format "
            "(channel_dim, squeeze_non_spatial_dims, as_closest_canonical). Correct or remove them."
        )
    arrays, metas = zip(*(_read_one(path, options, dtype, max_bytes) for path in paths))
    meta = metas[0]
    if len(paths) == 1:
        return arrays[0], meta
    grids = [(loaded_shape(item), item["affine"]) for item in metas]
    for path, array, (shape, affine) in zip(paths, arrays, grids):
        if array.ndim != arrays[0].ndim or not same_grid(shape, affine, *grids[0]):
            raise GeometryError(
                f"cannot stack {path} on {paths[0]}: it has the shape {array.shape} and the affine {affine.tolist()}, "
                f"not {arrays[0].shape} and {meta['affine'].tolist()}. Load them apart and use ResampleToMatch."
            )
    if is_no_channel(meta["original_channel_dim"]):
        return np.stack(arrays), {**meta, "original_channel_dim": 0}
    return np.concatenate(arrays, axis=meta["original_channel_dim"]), meta


def meta_array(meta: Mapping, key: str, default: Any) -> np.ndarray:
    """A numeric field, whatever a reader or collation made of it."""
    value = meta.get(key)
    if value is None or isinstance(value, str):  # MONAI writes "none" and "no_channel"
        value = default
    return convert_data_type(value, np.ndarray, dtype=np.float64, wrap_sequence=True)[0]


def loaded_shape(meta: Mapping) -> tuple[int, ...]:
    """The spatial shape of the image's file; empty if it has none."""
    return tuple(int(size) for size in meta_array(meta, "spatial_shape", ()).reshape(-1))


def _read_one(path: str, options: NibabelReader, dtype: Any, max_bytes: int) -> tuple[np.ndarray, dict]:
    scan = read_nifti(path, dtype, max_bytes)
    header = decode_header(scan.header)
    voxels = np.moveaxis(scan.voxels, 0, -1).reshape(header_shape(header), order="F")
    if options.squeeze_non_spatial_dims:
        voxels = voxels.squeeze(tuple(axis for axis in range(3, voxels.ndim) if voxels.shape[axis] == 1))
    channel_dim = options.channel_dim
    if channel_dim is None:
        channel_dim = -1 if voxels.ndim > 3 else float("nan")
    spatial_shape = list(voxels.shape)
    if not is_no_channel(channel_dim):
        if channel_dim not in range(-voxels.ndim, voxels.ndim):
            raise GeometryError(
                f"cannot read {path}: `channel_dim` must be 'no_channel' or an axis of {voxels.shape}, "
                f"got {channel_dim!r}."
            )
        del spatial_shape[channel_dim]
    affine = scan.affine.copy()
    if options.as_closest_canonical:
        if voxels.ndim < 3:
            raise GeometryError(f"cannot read {path}: `as_closest_canonical` needs 3 axes. Use Orientation instead.")
        orientation = nibabel.orientations.io_orientation(affine)
        affine = affine @ nibabel.orientations.inv_ornt_aff(orientation, voxels.shape)
        voxels = nibabel.orientations.apply_orientation(voxels, orientation)
    # One dtype per key, so that NIfTI-1 and NIfTI-2 files collate.
    meta: dict[str, Any] = {
        name: header[name].astype(np.float32 if header[name].dtype.kind == "f" else np.int64)
        for name in GEOMETRY_FIELDS
    }
    meta["pixdim"][1:4] = np.linalg.norm(scan.affine[:3, :3], axis=0)
    meta["original_pixdim"] = meta["pixdim"].copy()
    meta["pixdim"][1:4] = np.linalg.norm(affine[:3, :3], axis=0)
    return voxels, {
        **meta,
        "affine": affine,
        "original_affine": scan.affine,
        "as_closest_canonical": options.as_closest_canonical,
        "spatial_shape": np.array(spatial_shape[:3]),
        "space": "RAS",
        "original_channel_dim": channel_dim,
        "filename_or_obj": path,
        HEADER_KEY: scan.header,
    }
