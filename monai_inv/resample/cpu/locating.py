"""Where the voxels of a tile, or loose points, fall after a plan's stages.

Points are the columns of a float64 array from `new_points`, with the rows x, y, z and `SEEN`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from monai_inv.resample.cpu import fields, taps
from monai_inv.resample.cpu.access import load, save
from monai_inv.resample.cpu.elements import new_scratch, with_room
from monai_inv.resample.cpu.jit import inlined, kernel, routine
from monai_inv.resample.cpu.lanes import WIDTH, any_of, lane, lanes_of, magnitude, multiply_add, spread, where
from monai_inv.resample.cpu.stages import FIELD, HIGH, INVERSE_FIELD, KIND, KNOTS, LAYOUT, LOW, PADDING, START, pack
from monai_inv.resample.plan import Stage

SEEN = 3


def new_points(count: int) -> np.ndarray:
    """With room for whole lanes past the last point. What those hold is clamped before it is used as an index."""
    return new_scratch((4, with_room(count)), np.float64)


def locate_points(stages: Sequence[Stage], points: np.ndarray) -> np.ndarray:
    """(N, 3) points after `stages`; NaN where they are unseen."""
    columns = new_points(len(points))
    columns[:3, : len(points)] = points.T
    columns[SEEN, : len(points)] = np.isfinite(points).all(axis=1)
    _locate_points(*pack(stages), columns, len(points))
    return np.where(columns[SEEN] > 0, columns[:3], np.nan).T[: len(points)]


@kernel
def _locate_points(stages: np.ndarray, tables: np.ndarray | None, points: np.ndarray, count: int) -> None:
    _advance(stages, tables, points, count, 0, fields.POINT_TOLERANCE)


@routine
def locate_tile(stages: np.ndarray, tables: np.ndarray | None, first: tuple, size: tuple, points: np.ndarray) -> None:
    """The tile of `size` output voxels from `first`, in C order."""
    matrix = matrix_of(stages[0])
    for i in range(size[0]):
        for j in range(size[1]):
            for k in range(0, size[2], WIDTH):  # the next row overwrites whatever runs past this one's end
                moved = row_of_points(matrix, first[0] + i, first[1] + j, first[2] + k)
                _save(points, (i * size[1] + j) * size[2] + k, moved, spread(1.0))
    _advance(stages, tables, points, size[0] * size[1] * size[2], np.int64(1), fields.VOXEL_TOLERANCE)


@routine
def _advance(
    stages: np.ndarray, tables: np.ndarray | None, points: np.ndarray, count: int, multiplied: int, tolerance: float
) -> None:
    """Take points through the stages, of which the first `multiplied` have had their matrix applied."""
    for index in range(len(stages)):
        stage = stages[index]
        matrix, (lows, highs, padding) = matrix_of(stage), limits_of(stage)
        if index >= multiplied:
            for i in range(0, count, WIDTH):
                x, y, z, seen = load_points(points, i)
                _save(points, i, _multiplied(matrix, x, y, z), seen)
        if tables is not None:  # settled at compile time, which keeps the usual kernels small
            _deform(stage, tables, points, count, tolerance)
        if padding != taps.NONE:
            for axis in range(3):
                positions, low, high = points[axis], lows[axis], highs[axis]
                for i in range(0, count, WIDTH):
                    position, seen = confined(load(positions, i), load(points[SEEN], i), low, high, padding)
                    save(positions, i, position)
                    save(points[SEEN], i, seen)


@inlined
def confined(position: Any, seen: Any, low: float, high: float, padding: int) -> tuple:
    """Both after a padding rule along one axis. "zeros" scales `seen` by the weight that linear taps keep inside."""
    inside = taps.folded(position, low, high, padding)
    if padding == taps.CONSTANT or padding == taps.STRICT:
        seen = where(taps.is_inside(position, low, high, padding), seen, 0.0)
    elif padding == taps.ZEROS:
        share = 1.0 - magnitude(position - inside)
        seen = seen * where(share > 0.0, share, 0.0)
    return inside, seen


@inlined
def load_points(points: np.ndarray, i: int) -> tuple:
    row = points.shape[1]
    return load(points, i), load(points, i + row), load(points, i + 2 * row), load(points, i + SEEN * row)


@inlined
def _save(points: np.ndarray, i: int, position: tuple, seen: Any) -> None:
    for axis in range(3):
        save(points, i + axis * points.shape[1], position[axis])
    save(points, i + SEEN * points.shape[1], seen)


@inlined
def row_of_points(matrix: tuple, i: int, j: int, k: int) -> tuple:
    """Where `matrix` takes the eight voxels from (i, j, k) on."""
    return _multiplied(matrix, float(i), float(j), lanes_of((0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0)) + k)


@inlined
def limits_of(stage: np.ndarray) -> tuple:
    low, high = (stage[LOW], stage[LOW + 1], stage[LOW + 2]), (stage[HIGH], stage[HIGH + 1], stage[HIGH + 2])
    return low, high, int(stage[PADDING])


@inlined
def matrix_of(m: np.ndarray) -> tuple:
    return (m[0], m[1], m[2], m[3]), (m[4], m[5], m[6], m[7]), (m[8], m[9], m[10], m[11])


@inlined
def _dot(row: tuple, x: Any, y: Any, z: Any) -> Any:
    return multiply_add(row[2], z, multiply_add(row[1], y, multiply_add(row[0], x, row[3])))


@inlined
def _multiplied(matrix: tuple, x: Any, y: Any, z: Any) -> tuple:
    return _dot(matrix[0], x, y, z), _dot(matrix[1], x, y, z), _dot(matrix[2], x, y, z)


@routine
def _deform(stage: np.ndarray, tables: np.ndarray, points: np.ndarray, count: int, tolerance: float) -> None:
    table, layout = tables[int(stage[START]) :], stage[LAYOUT:]
    if stage[KIND] == KNOTS:
        for axis in range(3):
            for i in range(count):
                points[axis, i] = fields.along_knots(table, layout, axis, points[axis, i])
                if np.isnan(points[axis, i]):
                    points[axis, i] = points[SEEN, i] = 0
    elif stage[KIND] == FIELD or stage[KIND] == INVERSE_FIELD:
        lattice = fields.lattice_of(layout)
        for i in range(0, count, WIDTH):
            x, y, z, seen = load_points(points, i)
            if stage[KIND] == FIELD:
                _save(points, i, fields.displaced(table, lattice, x, y, z), seen)
                continue
            solution, unsettled = fields.iterate_inverse(table, lattice, (x, y, z), tolerance)
            _save(points, i, solution, seen)
            if layout[9] or any_of(unsettled):
                for k in range(min(WIDTH, count - i)):
                    if points[SEEN, i + k]:
                        goal = (lane(x, k), lane(y, k), lane(z, k))
                        point = (points[0, i + k], points[1, i + k], points[2, i + k])
                        point, unique = fields.settle_inverse(table, layout, point, goal, lane(unsettled, k), tolerance)
                        points[0, i + k], points[1, i + k], points[2, i + k] = point
                        points[SEEN, i + k] = unique
