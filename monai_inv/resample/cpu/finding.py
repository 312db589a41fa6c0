"""The source's cell for each voxel of a tile."""

from typing import Any

import numpy as np

from monai_inv.resample.cpu import taps
from monai_inv.resample.cpu.access import eight, prefetch, save
from monai_inv.resample.cpu.cells import cell_of
from monai_inv.resample.cpu.elements import new_scratch
from monai_inv.resample.cpu.jit import inlined, routine
from monai_inv.resample.cpu.lanes import WIDTH, any_of, as_indices, converted, magnitude, multiply_add, spread, where
from monai_inv.resample.cpu.locating import (
    SEEN,
    confined,
    limits_of,
    load_points,
    locate_tile,
    matrix_of,
    row_of_points,
)
from monai_inv.resample.cpu.stages import KIND, RIGID

# The rows of the float scratch. The first three hold each voxel's fractions within its cell.
SHARE, VALUES, RUNNING = 3, 4, 5


def new_cells(members: int, room: int, dtype: Any) -> tuple:
    wide = new_scratch((members, SEEN + 2, room), np.float64)
    return wide, wide.view(np.int64), new_scratch((members, RUNNING + 2, room), dtype)


@inlined
def cells_of(cells: tuple, member: int) -> tuple:
    """A thread's points, the offsets of their cells, and its float scratch."""
    return cells[0][member], cells[1][member][SEEN + 1], cells[2][member]


@inlined
def reading_of(view: tuple, sampled: tuple) -> tuple:
    """The source, where the cells' offsets count from, the view's strides, and the steps between a cell's corners."""
    (source, start, _, strides), (axes, mode, _) = view, sampled
    least = np.inf if mode == taps.NEAREST else 2.0  # voxels, for a cell to have two sides
    steps = strides[0] * (axes[0][0] >= least), strides[1] * (axes[1][0] >= least), strides[2] * (axes[2][0] >= least)
    return source, start - _bias(axes, strides), strides, steps


@routine
def find_cells(
    stages: np.ndarray,
    tables: np.ndarray | None,
    first: tuple,
    size: tuple,
    sampled: tuple,
    reading: tuple,
    cells: tuple,
) -> tuple[bool, bool]:
    """For each voxel of a tile, its cell's offset in the source, its fractions and its share; are any and all seen?

    The cells are fetched meanwhile: a slanted path defeats the processor's own prefetching.
    """
    (axes, mode, edge), (source, start, strides, steps), (points, offsets, scratch) = sampled, reading, cells
    kind, room, bias = scratch.dtype.type, scratch.shape[1], float(_bias(axes, strides))
    most, least, count = spread(kind(0)), spread(kind(1)), size[0] * size[1] * size[2]
    matrix, limits = matrix_of(stages[0]), limits_of(stages[0])
    lasts = (axes[0][0] - 1, axes[1][0] - 1, axes[2][0] - 1)
    edges = ((0.0, 0.0, 0.0), lasts, taps.NONE if edge == taps.BORDER else edge)  # `cell_of` clamps
    is_rigid = stages[0, KIND] == RIGID
    is_plain = is_rigid and len(stages) == 1
    if is_rigid and _is_lost(matrix, first, size, edges if is_plain and limits[2] == taps.NONE else limits):
        for i in range(0, count, WIDTH):
            save(offsets, i, bias)
            for line in range(SHARE + 1):
                save(scratch, line * room + i, 0.0)
        return False, False
    # With one matrix and rows of whole lanes, the points need never be stored.
    is_direct = is_plain and size[2] % WIDTH == 0
    if not is_direct:
        locate_tile(stages, tables, first, size, points)
    planes, rows, columns = size if is_direct else (np.int64(1), np.int64(1), count)
    for plane in range(planes):
        for row in range(rows):
            for column in range(0, columns, WIDTH):
                i = (plane * rows + row) * columns + column
                if is_direct:
                    x, y, z = row_of_points(matrix, first[0] + plane, first[1] + row, first[2] + column)
                    x, y, z, seen = _within(x, y, z, spread(1.0), limits)
                else:
                    x, y, z, seen = load_points(points, i)
                if mode == taps.NEAREST:
                    x, y, z = taps.nearest(x, axes[0][1]), taps.nearest(y, axes[1][1]), taps.nearest(z, axes[2][1])
                x, y, z, seen = _within(x, y, z, seen, edges)
                offset = spread(bias)
                for axis, position in enumerate((x, y, z)):
                    last = lasts[axis]
                    cell, fraction = cell_of(position, last, last if mode == taps.NEAREST else max(last - 1, 0.0))
                    save(scratch, axis * room + i, fraction)
                    offset = multiply_add(cell, float(strides[axis]), offset)
                save(offsets, i, as_indices(offset))
                fetch(source, start, eight(offsets, i), steps)
                share = converted(seen, kind)
                save(scratch, SHARE * room + i, share)
                most, least = where(share > most, share, most), where(share < least, share, least)
    return any_of(most > 0.0), not any_of(least < 1.0)


@inlined
def _is_lost(matrix: tuple, first: tuple, size: tuple, limits: tuple) -> bool:
    """Whether a whole tile lies more than a voxel outside `limits` that show nothing there."""
    (low, high, padding), is_outside = limits, False
    for axis in range(3):
        centre, radius = matrix[axis][3], (high[axis] - low[axis]) / 2 + 1
        for along in range(3):
            centre += matrix[axis][along] * (first[along] + (size[along] - 1) / 2)
            radius += abs(matrix[axis][along]) * (size[along] - 1) / 2
        is_outside |= abs(centre - (low[axis] + high[axis]) / 2) > radius
    return is_outside and (padding == taps.CONSTANT or padding == taps.ZEROS)


@inlined
def _within(x: Any, y: Any, z: Any, seen: Any, limits: tuple) -> tuple:
    low, high, padding = limits
    if padding != taps.NONE and any_of(
        _is_outside(x, low[0], high[0]) | _is_outside(y, low[1], high[1]) | _is_outside(z, low[2], high[2])
    ):
        x, seen = confined(x, seen, low[0], high[0], padding)
        y, seen = confined(y, seen, low[1], high[1], padding)
        z, seen = confined(z, seen, low[2], high[2], padding)
    return x, y, z, seen


@inlined
def _is_outside(position: Any, low: float, high: float) -> Any:
    return magnitude(position - (low + high) / 2) > (high - low) / 2


@inlined
def _bias(axes: tuple, strides: tuple) -> int:
    """What is added to offsets so that none is negative, as it would be along a flipped axis."""
    total = 0
    for axis in range(3):
        total -= min(strides[axis], 0) * int(axes[axis][0] - 1)
    return total


@inlined
def fetch(source: np.ndarray, start: int, cells: tuple, steps: tuple) -> None:
    """Start fetching eight neighbouring cells. They share cache lines, so one row of every second cell is enough."""
    prefetch(source, start + cells[0])
    prefetch(source, start + cells[2] + steps[0])
    prefetch(source, start + cells[4] + steps[1])
    prefetch(source, start + cells[6] + steps[0] + steps[1])
