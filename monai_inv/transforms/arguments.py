"""Arguments that hold a value for each axis, or for each key."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from monai_inv.errors import GeometryError, MonaiInvError
from monai_inv.geometry.matrices import Shape

Size = Sequence[int] | int
Numbers = Sequence[float] | float
Ranges = Sequence[tuple[float, float] | float] | float | None


def as_tuple(value: Any) -> tuple:
    """A number, a sequence, an array or a tensor, as a tuple of Python values. None is empty."""
    if type(value) is tuple:
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, (list, tuple, range)):
        return tuple(item.tolist() if hasattr(item, "tolist") else item for item in value)
    return () if value is None else (value,)


def per_axis(name: str, value: Any, ndim: int) -> tuple:
    if type(value) in (int, float):
        return (value,) * ndim
    values = as_tuple(value)
    if len(values) == ndim:
        return values
    if len(values) == 1 and np.ndim(value) == 0:
        return values * ndim
    raise GeometryError(
        f"`{name}` must be one value, or one for each of the {ndim} spatial axes, got {value!r}. "
        "The image must be (channels, *spatial): is its channel axis missing?"
    )


def size_or(name: str, size: Any, default: Shape) -> Shape:
    """`size` for each axis, with the `default` wherever it is None or not positive."""
    if size is None:
        return default
    try:
        return tuple([int(n) if n and n > 0 else own for n, own in zip(per_axis(name, size, len(default)), default)])
    except (TypeError, OverflowError):
        raise GeometryError(f"`{name}` must be whole numbers of voxels, got {size!r}.") from None


def axes_of(name: str, axes: Any, ndim: int) -> tuple[int, ...]:
    """Spatial axes, counted from 0 or from the end. None is all of them."""
    given = tuple(range(ndim)) if axes is None else as_tuple(axes)
    found = tuple([int(axis) % ndim for axis in given if axis in range(-ndim, ndim)])
    if len(set(found)) != len(given):
        raise GeometryError(
            f"`{name}` must name different spatial axes from 0 to {ndim - 1}, got {axes!r}. "
            "The channel axis does not count: is it missing?"
        )
    return found


def interval(name: str, value: Any) -> tuple[float, float]:
    """A (low, high) pair, or `x` for (-x, x)."""
    values = as_tuple(value)
    if len(values) not in (1, 2):
        raise GeometryError(f"`{name}` must be a number or a (low, high) pair, got {value!r}.")
    return (-abs(values[0]), abs(values[0])) if len(values) == 1 else values


def one_for_each_key(name: str, value: Any, keys: Sequence[Hashable]) -> list:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    values = list(value) if isinstance(value, (list, tuple)) else [value] * len(keys)
    if len(values) != len(keys):
        raise MonaiInvError(f"`{name}` must be one value, or one for each of the keys {keys}, got {value!r:.80}.")
    return values


def require_dictionary(data: Any, keys: Sequence[Hashable], fix: str = "", prefix: str = "") -> None:
    if type(data) is not dict and not isinstance(data, Mapping):
        problem = f"{prefix}expected a dictionary with the keys {keys}, got {type(data).__name__}."
        raise MonaiInvError(f"{problem} {fix}".rstrip())
