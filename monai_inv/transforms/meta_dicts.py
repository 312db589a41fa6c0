"""Keeping the metadata that an item holds beside an image, as `<key>_meta_dict`, true to that image."""

from collections.abc import Hashable, Mapping

import numpy as np

from monai_inv.geometry import matrices
from monai_inv.tensors import affine_of, with_affine


def update_meta_dicts(item: dict, key: Hashable, earlier_meta: Mapping, affine: np.ndarray) -> None:
    """Replace the dictionaries of `item` that describe `item[key]`, whose metadata was `earlier_meta`.

    Besides `<key>_meta_dict`, that is any that is the image's own, as `LoadImaged` stores it under any `meta_keys`.
    """
    names = [name for name, value in item.items() if value is earlier_meta or name == f"{key}_meta_dict"]
    for name in names:
        meta = item[name]
        if meta is earlier_meta and hasattr(item[key], "meta"):
            item[name] = item[key].meta
        elif isinstance(meta, Mapping) and (own := affine_of(meta)) is not None and own.ndim == affine.ndim == 2:
            earlier = affine_of(earlier_meta)
            is_same_space = "original_affine" in earlier_meta or np.array_equal(earlier, own)  # type: ignore[arg-type]
            item[name] = with_affine(meta, affine if is_same_space else _move_alike(own, earlier, affine))


def _move_alike(affine: np.ndarray, before: np.ndarray | None, after: np.ndarray) -> np.ndarray:
    """`affine` after the change that took `before` to `after`. For a plain array, it is the only true affine."""
    size = max(len(affine), len(after))
    before = matrices.identity(size) if before is None else matrices.resized(before, size)
    return matrices.resized(affine, size) @ np.linalg.inv(before) @ matrices.resized(after, size)
