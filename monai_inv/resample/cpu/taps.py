"""One coordinate along one axis: its padding rule, and the voxels and weights that give its value."""

from typing import Any

import numpy as np

from monai_inv.resample.cpu.jit import inlined, keep_compact, routine
from monai_inv.resample.cpu.lanes import floor, magnitude, rint, where

# Coordinates this close to a tie or to an edge count as on it.
TOLERANCE = 1e-6

NONE, CONSTANT, STRICT, ZEROS, BORDER, REFLECTION, MIRROR, WRAP = range(8)
PADDING_CODES = {
    "none": NONE,
    "constant": CONSTANT,
    "strict": STRICT,
    "zeros": ZEROS,
    "border": BORDER,
    "reflection": REFLECTION,
    "mirror": MIRROR,
    "wrap": WRAP,
}

NEAREST, LINEAR, LABEL, CUBIC, BICUBIC, AREA, SPLINE = range(7)  # a B-spline's code is SPLINE plus its order
MODE_CODES = {"nearest": NEAREST, "linear": LINEAR, "label": LABEL, "cubic": CUBIC, "bicubic": BICUBIC, "area": AREA}
TAP_COUNTS = {"nearest": 1, "linear": 2, "label": 2, "cubic": 4, "bicubic": 4}
MODE_CODES |= {f"spline{order}": SPLINE + order for order in range(2, 6)}
TAP_COUNTS |= {f"spline{order}": order + 1 for order in range(2, 6)}


@inlined
def clamp(value: Any, low: float, high: float) -> Any:
    value = where(value > low, value, low)  # NaN becomes `low`, which is safe to index with
    return where(value < high, value, high)


@inlined
def is_inside(position: Any, low: float, high: float, padding: int) -> Any:
    """Up to the outer voxels' edges for "constant", and up to their centres for "strict"."""
    margin = TOLERANCE if padding == STRICT else 0.5 + TOLERANCE
    return (position >= low - margin) & (position <= high + margin)


def evaluate_bspline(distance: Any, order: int) -> Any:
    """The B-spline of `order`, up to 5, at a `distance` that is not negative: a number, an array or a tensor."""
    total, factor = distance * 0, 1.0
    for term in range(3):
        reach = (order + 1) / 2 - term - distance
        total = total + factor * (reach * (reach > 0)) ** order
        factor *= (term - order - 1) / (term + 1)
    for divisor in range(2, order + 1):
        total = total / divisor
    return total


_evaluate_bspline = routine(evaluate_bspline)


@inlined
def folded(position: Any, low: float, high: float, padding: int) -> Any:
    """`position` brought into [low, high]: by folding or tiling where `padding` says so, and then by clamping."""
    if padding >= REFLECTION:
        margin = 0.0 if padding == MIRROR and high > low else 0.5
        length = high - low + 2 * margin
        period = length if padding == WRAP else 2 * length
        distance = position - (low - margin)
        distance = distance - period * floor((distance + 1e-9) * (1 / period))
        position = (low - margin) + where(distance <= length, distance, period - distance)
    return clamp(position, low, high)


@inlined
def nearest(position: Any, parity: float) -> Any:
    """The nearest index. Ties, to within the tolerance, go to the one that is even once `parity` is added."""
    half = floor(position) + 0.5
    return rint(where(magnitude(position - half) <= TOLERANCE, half, position) + parity) - parity


@routine
def find_taps(position: float, axis: tuple, mode: int, edge: int, indices: np.ndarray, weights: np.ndarray) -> int:
    """Write the taps for `position` along an `axis` of (length, parity, width), and return how many there are.

    No tap has weight 0, so that NaN and infinity spread only where they count.
    """
    keep_compact()
    length, parity, width = axis
    last = length - 1.0
    if edge == BORDER and mode != BICUBIC and mode != AREA:
        position = clamp(position, 0.0, last)
    if mode == NEAREST:
        first, span = nearest(position, parity), 1
    elif mode == AREA:
        first = floor(position + (1 - width) / 2 + TOLERANCE)
        span = int(-floor(TOLERANCE - position - (1 + width) / 2) - first)
    elif mode > SPLINE:
        span = mode - SPLINE + 1
        first = floor(position + 1 - span / 2)
    elif magnitude(position - rint(position)) < 1e-7:
        first, span = rint(position), 1
    else:
        span = 4 if mode >= CUBIC else 2
        first = floor(position) + 1 - span // 2
    count = 0
    for tap in range(span):
        index = first + tap
        distance = magnitude(index - position)
        if span == 1 or mode == AREA:
            weight = 1 / span
        elif mode > SPLINE:
            weight = _evaluate_bspline(distance, span - 1)
        elif span == 2:
            weight = 1 - distance
        else:
            slope = -0.5 if mode == CUBIC else -0.75  # Catmull-Rom reproduces a ramp; torch's "bicubic" does not
            inner = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
            weight = inner if distance <= 1 else slope * (distance - 1) * (distance - 2) * (distance - 2)
        if (edge != ZEROS or 0 <= index <= last) and (mode < SPLINE or weight > 1e-30):
            indices[count] = int(folded(index, 0.0, last, edge))
            weights[count] = weight
            count += 1
    if span == count == 2:
        # Summed lighter first, from weights that add up to exactly 1, a constant comes out as exactly that constant.
        if weights[0] > weights[1]:
            indices[0], indices[1] = indices[1], indices[0]
            weights[1] = weights[0]
        weights[0] = 1 - weights[1]
    return count
