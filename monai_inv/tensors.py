"""In and out of `MetaTensor`, without its dispatch: each operation on one costs tens of microseconds."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_inv.convert import convert_data_type, is_numeric
from monai_inv.errors import MonaiInvError


def unwrap(data: Any, name: str = "data") -> torch.Tensor:
    """The voxels of a tensor, MetaTensor or array as a plain tensor, sharing memory where torch can."""
    if type(data) is torch.Tensor:
        return data
    if isinstance(data, torch.Tensor):
        return data.as_subclass(torch.Tensor)
    if isinstance(data, np.ndarray):
        if not is_numeric(data):
            raise MonaiInvError(f"`{name}` must hold numbers, got an array of {data.dtype}. Convert it with astype.")
        return convert_data_type(data, torch.Tensor)[0]
    fixes: dict[type, str] = {
        tuple: " If a model returned it, pick the element that holds the prediction.",
        list: " Pass its items one at a time.",
        dict: " Pass one of its values, or use the dictionary form of the transform.",
        str: " Load the file first, with LoadImage.",
    }
    fix = fixes.get(type(data), "")
    raise MonaiInvError(f"`{name}` must be a tensor or a NumPy array, got {type(data).__name__}.{fix}")


def wrap(
    voxels: torch.Tensor, affine: np.ndarray | None, meta: Mapping, entries: Iterable = (), ndim: int | None = None
) -> MetaTensor:
    """A MetaTensor over plain `voxels`, with its own copies of `affine`, `meta` and the entry list.

    `ndim`, the number of spatial axes, defaults to that of channel-first voxels.
    """
    affine = np.eye(4) if affine is None else affine
    ndim = ndim or max(1, min(voxels.ndim, affine.shape[-1]) - 1)
    return attach(voxels, with_affine(meta, affine, ndim), list(entries), ndim, is_batch=affine.ndim == 3)


def with_affine(meta: Mapping, affine: np.ndarray, ndim: int = 3) -> dict:
    """A copy of `meta` with its own copy of `affine`, and with the `pixdim` of its first `ndim` axes."""
    result = {"space": "RAS", **meta, "affine": torch.from_numpy(affine.astype(np.float64))}
    if "pixdim" in meta and affine.ndim == 2 and ndim < len(affine):
        pixdim = convert_data_type(meta["pixdim"], np.ndarray, wrap_sequence=True)[0].copy()
        if pixdim.shape == (8,):  # as in a NIfTI header
            pixdim[1 : 1 + ndim] = np.linalg.norm(affine[:-1, :ndim], axis=0)
            result["pixdim"] = torch.from_numpy(pixdim) if isinstance(meta["pixdim"], torch.Tensor) else pixdim
    return result


def attach(voxels: torch.Tensor, meta: dict, entries: list, spatial_ndim: int, is_batch: bool) -> MetaTensor:
    """A MetaTensor over plain `voxels` that owns `meta` and `entries`, without the cost of its constructor."""
    image: Any = voxels.as_subclass(MetaTensor)
    image.__dict__.update(
        _meta=meta, _applied_operations=entries, _pending_operations=[], _is_batch=is_batch, _spatial_ndim=spatial_ndim
    )
    return image


def with_entries(image: MetaTensor, entries: list) -> MetaTensor:
    """The same voxels, with their own metadata and with `entries` as their trace."""
    twin = attach(unwrap(image), dict(image.meta), entries, image.spatial_ndim, image.is_batch)
    twin.pending_operations.extend(image.pending_operations)
    return twin


def affine_of(meta: Mapping[str, Any]) -> np.ndarray | None:
    affine = meta.get("affine")
    if type(affine) is torch.Tensor:
        return affine.numpy(force=True)
    return None if affine is None else convert_data_type(affine, np.ndarray, wrap_sequence=True)[0]
