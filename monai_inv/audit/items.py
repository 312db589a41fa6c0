"""The images in an item, which is one image, a dictionary, or a list of samples of which the first stands for all."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_inv.convert import convert_data_type
from monai_inv.geometry import Grid
from monai_inv.io.metadata import loaded_shape
from monai_inv.tensors import affine_of, unwrap, wrap


def fields_of(item: Any) -> Mapping:
    """The item as a dictionary. A bare image has the key None."""
    while isinstance(item, (list, tuple)) and item:
        item = item[0]
    return item if isinstance(item, Mapping) else {None: item}


def images_in(item: Any) -> dict[Hashable, Any]:
    return {key: value for key, value in fields_of(item).items() if _is_image(value)}


def _is_image(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and value.ndim in (3, 4) and value.size > 0
    return isinstance(value, torch.Tensor) and value.ndim in (3, 4) and value.numel() > 0 and not value.is_complex()


def copy_with(item: Any, replacements: Mapping[Hashable, np.ndarray]) -> Any:
    """A copy that a step may write into. Each of `replacements` takes the place of an image's voxels."""
    if isinstance(item, (list, tuple)) and item:
        parts = [copy_with(item[0], replacements), *copy.deepcopy(item[1:])]
        return parts if isinstance(item, list) else tuple(parts)
    if isinstance(item, Mapping):
        return {
            key: copy_with(value, {None: replacements[key]} if key in replacements else {})
            for key, value in item.items()
        }
    if None not in replacements:
        is_data = isinstance(item, (torch.Tensor, np.ndarray))
        return copy.deepcopy(item.detach() if torch.is_tensor(item) else item) if is_data else item
    array = np.array(np.broadcast_to(replacements[None], item.shape), order="C")
    if isinstance(item, np.ndarray):
        return array
    voxels = torch.from_numpy(array).to(item.device)
    if not isinstance(item, MetaTensor):
        return voxels
    return wrap(voxels, affine_of(item.meta), copy.deepcopy(item.meta), copy.deepcopy(item.applied_operations))


def voxels_of(image: Any) -> np.ndarray:
    return convert_data_type(unwrap(image), np.ndarray)[0]


def grid_of(image: Any) -> Grid:
    return Grid(image.shape[1:], affine_of(image.meta) if isinstance(image, MetaTensor) else None)


def lacks_channel_axis(image: Any) -> bool:
    """Whether it has the very shape of its file."""
    return loaded_shape(getattr(image, "meta", {})) == image.shape


def spatial_shape(image: Any) -> tuple[int, ...]:
    return tuple(image.shape if lacks_channel_axis(image) else image.shape[1:])


def entries_in(image: Any) -> Sequence[dict]:
    return image.applied_operations if isinstance(image, MetaTensor) else []


def since(image: Any, count: int) -> MetaTensor:
    """`image` without the first `count` entries of its trace."""
    meta = image.meta if isinstance(image, MetaTensor) else {}
    return wrap(unwrap(image), affine_of(meta), meta, entries_in(image)[count:])


def same_grid(first: Grid, second: Grid) -> bool:
    return first.shape == second.shape and first.distance_to(second) < 0.01 * min(first.spacing)


def is_unchanged(before: Any, after: Any) -> bool:
    return same_grid(grid_of(before), grid_of(after)) and np.array_equal(voxels_of(before), voxels_of(after))
