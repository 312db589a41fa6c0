"""Linear interpolation of eight points at once, in an image or in a displacement field."""

from typing import Any

import numpy as np

from monai_inv.resample.cpu.access import gather, gather_pairs
from monai_inv.resample.cpu.jit import inlined
from monai_inv.resample.cpu.lanes import converted, floor, lane, multiply_add, where
from monai_inv.resample.cpu.taps import clamp


@inlined
def cell_of(position: Any, last: float, last_cell: float) -> tuple:
    """The first index of the cell that holds `position`, which is clamped to [0, last], and the fraction beyond it."""
    position = clamp(position, 0.0, last)
    cell = floor(where(position < last_cell, position, last_cell))
    return cell, position - cell


@inlined
def as_tuple(lanes: Any) -> tuple:
    first_half = (lane(lanes, 0), lane(lanes, 1), lane(lanes, 2), lane(lanes, 3))
    return first_half + (lane(lanes, 4), lane(lanes, 5), lane(lanes, 6), lane(lanes, 7))  # noqa: RUF005


@inlined
def _lerp(a: Any, b: Any, fraction: Any) -> Any:
    return multiply_add(fraction, b - a, a)


@inlined
def _line(source: np.ndarray, start: int, offsets: tuple, step: int, fraction: Any, kind: type) -> Any:
    if step == 1:
        near, far = gather_pairs(source, start, offsets)
    elif step == -1:
        far, near = gather_pairs(source, start - 1, offsets)
    else:
        near, far = gather(source, start, offsets), gather(source, start + step, offsets)
    return _lerp(converted(near, kind), converted(far, kind), fraction)


@inlined
def trilinear(source: np.ndarray, start: int, offsets: tuple, steps: tuple, fractions: tuple, kind: type) -> Any:
    """In the float type `kind`, within the cells at `offsets`, whose corners lie `steps` apart along each axis.

    It is fastest if the last step is 1 or -1.
    """
    value = fractions[0]
    for plane in range(2 if steps[0] else 1):
        near = _line(source, start + plane * steps[0], offsets, steps[2], fractions[2], kind)
        far = _line(source, start + plane * steps[0] + steps[1], offsets, steps[2], fractions[2], kind)
        value = _lerp(value, _lerp(near, far, fractions[1]), fractions[0]) if plane else _lerp(near, far, fractions[1])
    return value
