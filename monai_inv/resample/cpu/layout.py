"""An axis-aligned plan for a source of given strides: the box that is seen, and a table of taps for each axis.

The kernels see the output's axes in a working order (planes, rows, columns), in which the columns are what lies closest
together in the source. If the output's own last axis is another one, it is the rows, and tiles are stored transposed.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from monai_inv.resample.cpu.jit import keep_compact, kernel
from monai_inv.resample.cpu.tables import axis_tables
from monai_inv.resample.plan import Plan

# The rows of a survey, which has a column for each output axis.
_FIRST, _STOP, _UNSEEN, _STEP = range(4)


@dataclass(frozen=True, eq=False)
class Layout:
    """
    Attributes:
        holes: for each output axis, the unseen indices inside the box, or None.
        shape: of the box, in working order.
        taps: for each working axis, the source offsets and the weights of each index's taps, and how many it has.
        step: 1 or -1 if the columns' first taps go up or down by one element, and otherwise 0.
        column_stride: the distance between the source's elements along the columns.
        place: where the box starts in the output, its channel stride, and its strides in a stored tile's order.
        margins: in that order, the box's shape and the unseen widths before and after it.
    """

    holes: tuple[np.ndarray | None, ...]
    shape: tuple[int, ...]
    taps: tuple[tuple[np.ndarray, np.ndarray, np.ndarray], ...]
    step: int
    column_stride: int
    transposed: bool
    place: tuple[int, int, tuple[int, ...]]
    margins: tuple[tuple[int, ...], ...]

    @property
    def has_holes(self) -> bool:
        return any(holes is not None for holes in self.holes)


@functools.lru_cache(maxsize=16)
def lay_out(plan: Plan, view_strides: tuple[int, ...], dtype: type) -> Layout | None:
    """None if nothing is seen."""
    if plan.is_empty:
        return None
    indices, weights, counts = axis_tables(plan, dtype)
    strides = tuple([view_strides[axis] for axis in plan.view_axes or ()])
    lengths = [plan.view[axis].length for axis in plan.view_axes or ()]
    offsets, survey = np.empty_like(indices), np.empty((4, 3), np.int64)
    _survey(indices, counts, strides, offsets, survey)
    first, stop, unseen, steps = survey.tolist()
    if not all(stop):
        return None
    inner = min((2, 1, 0), key=lambda axis: abs(strides[axis]) if plan.shape[axis] > 1 < lengths[axis] else math.inf)
    order, stored = ((0, 1, 2), (0, 1, 2)) if inner == 2 else ((1 - inner, 2, inner), (1 - inner, inner, 2))
    box = tuple(map(slice, first, stop))
    out_strides = (plan.shape[1] * plan.shape[2], plan.shape[2], 1)
    corner = first[0] * out_strides[0] + first[1] * out_strides[1] + first[2]
    return Layout(
        tuple([first[a] + np.flatnonzero(counts[a, box[a]] == 0) if unseen[a] else None for a in range(3)]),
        tuple([stop[a] - first[a] for a in order]),
        tuple([(offsets[a, box[a]], weights[a, box[a]], counts[a, box[a]]) for a in order]),
        steps[inner],
        abs(strides[inner]),
        inner != 2,
        (corner, math.prod(plan.shape), tuple([out_strides[a] for a in stored])),
        tuple(zip(*[(stop[a] - first[a], first[a], plan.shape[a] - stop[a]) for a in stored])),
    )


@kernel
def _survey(indices: np.ndarray, counts: np.ndarray, strides: tuple, offsets: np.ndarray, survey: np.ndarray) -> None:
    """Find each axis's seen range and step. In `offsets`, the taps that an index lacks repeat its first."""
    keep_compact()
    for axis in range(3):
        first = stop = seen = 0
        for i in range(counts.shape[1]):
            if counts[axis, i]:
                first, stop, seen = first if seen else i, i + 1, seen + 1
            for tap in range(indices.shape[2]):
                offsets[axis, i, tap] = indices[axis, i, tap if tap < counts[axis, i] else 0] * strides[axis]
        step = offsets[axis, first + 1, 0] - offsets[axis, first, 0] if stop - first > 1 else 1
        for i in range(first + 1, stop):
            step = step if offsets[axis, i, 0] - offsets[axis, i - 1, 0] == step and abs(step) == 1 else 0
        survey[_FIRST, axis], survey[_STOP, axis] = first, stop
        survey[_UNSEEN, axis], survey[_STEP, axis] = stop - first - seen, step
