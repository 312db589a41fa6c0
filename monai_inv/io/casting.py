"""Changes of dtype that keep every label's value."""

from typing import Any

import numpy as np
from monai.utils import get_equivalent_dtype

from monai_inv.errors import MonaiInvError

_LABEL_DTYPES = (np.uint8, np.int16, np.uint16, np.int32)


def numpy_dtype(dtype: Any) -> np.dtype:
    """The numeric NumPy dtype for a NumPy or torch dtype, or its name."""
    try:
        result = np.dtype(get_equivalent_dtype(dtype, np.ndarray))
        if result.kind in "biufc":
            return result
    except (TypeError, ValueError):
        pass
    raise MonaiInvError(f"expected a numeric dtype that NumPy has, such as np.uint8 or np.float32, got {dtype!r}.")


def cast_exactly(voxels: np.ndarray, dtype: Any) -> np.ndarray:
    """`voxels` as `dtype` (None keeps theirs), in native byte order.

    The one change of value allowed is that fractional data is rounded to a narrower float.
    """
    target = (voxels.dtype if dtype is None else numpy_dtype(dtype)).newbyteorder("=")
    integers_to_floats = voxels.dtype.kind in "iu" and target.kind in "fc"
    # NumPy calls int64 to float64 safe, and compares the two as floats.
    if np.can_cast(voxels.dtype, target) and not (integers_to_floats and voxels.itemsize == 8):
        return voxels.astype(target, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = (voxels if target.kind == "c" else voxels.real).astype(target)
        if integers_to_floats:
            changed = cast.real.astype(voxels.dtype) != voxels
        elif target.kind in "fc" and np.can_cast(voxels.dtype, target, "same_kind") and not is_whole(voxels):
            changed = np.isinf(cast) & np.isfinite(voxels)
        else:
            changed = cast != voxels
    if changed.any():
        first = np.unravel_index(changed.argmax(), changed.shape)
        raise MonaiInvError(
            f"a cast from {voxels.dtype.name} to {target.name} would change {voxels[first]} to {cast[first]}. "
            "Ask for a dtype that holds the values (None keeps theirs), or round and clip them first."
        )
    return cast


def cast_for_storage(voxels: np.ndarray, dtype: Any) -> np.ndarray:
    """As `cast_exactly`, but "auto" picks: integers for whole numbers, whatever holds them now, else float32."""
    stored = _cast_automatically(voxels) if str(dtype) == "auto" else cast_exactly(voxels, dtype)
    return stored.astype({"bool": np.uint8, "float16": np.float32}.get(stored.dtype.name, stored.dtype), copy=False)


def _cast_automatically(voxels: np.ndarray) -> np.ndarray:
    # Many viewers cannot open 64-bit integers, so these are narrowed like floats.
    if voxels.dtype.kind == "c" or (voxels.dtype.kind != "f" and voxels.itemsize < 8):
        return cast_exactly(voxels, None)
    low, high = float(voxels.min()), float(voxels.max())
    fitting = next((kind for kind in _LABEL_DTYPES if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max), None)
    if fitting is None:
        return cast_exactly(voxels, None if is_whole(voxels) else np.float32)
    if low.is_integer() and high.is_integer():
        labels = voxels.astype(fitting)
        if (labels == voxels).all():
            return labels
    return voxels.astype(np.float32, copy=False)


def is_whole(voxels: np.ndarray) -> bool:
    return voxels.dtype.kind not in "fc" or bool((np.rint(voxels) == voxels).all())
