"""Deformations at given coordinates: displacement fields, their true inverses and their folds; and tables of knots."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from monai_inv.resample.cpu.cells import as_tuple, cell_of, trilinear
from monai_inv.resample.cpu.jit import at, inlined, keep_compact, kernel, routine
from monai_inv.resample.cpu.lanes import any_of, as_indices, converted, lane, lanes_of, spread
from monai_inv.resample.cpu.taps import clamp

# A plain iteration that moves a point less than this has left it several times closer still.
VOXEL_TOLERANCE = 0.005
POINT_TOLERANCE = 1e-5
PLAIN_ITERATIONS = 8
NEWTON_ITERATIONS = 40
_SAME_SOLUTION = 0.25  # voxels


@inlined
def lattice_of(layout: np.ndarray) -> tuple:
    """For each axis: nodes per voxel, the last node, the last cell, and the step in the table to the next node."""
    nodes0, nodes1, nodes2 = int(layout[0]), int(layout[1]), int(layout[2])
    return (
        (1 / layout[3], nodes0 - 1.0, max(nodes0 - 2, 0), 4 * nodes1 * nodes2 * (nodes0 > 1)),
        (1 / layout[4], nodes1 - 1.0, max(nodes1 - 2, 0), 4 * nodes2 * (nodes1 > 1)),
        (1 / layout[5], nodes2 - 1.0, max(nodes2 - 2, 0), 4 * (nodes2 > 1)),
    )


@inlined
def _cell(position: Any, axis: tuple) -> tuple:
    density, last_node, last_cell, step = axis
    cell, fraction = cell_of(position * density, last_node, float(last_cell))
    return cell * step, converted(fraction, np.float32)


@routine
def displaced(table: np.ndarray, lattice: tuple, x: Any, y: Any, z: Any) -> tuple:
    """Where the field sends lanes of points. Outside the lattice, the displacement is that of its edge."""
    (start0, fraction0), (start1, fraction1) = _cell(x, lattice[0]), _cell(y, lattice[1])
    start2, fraction2 = _cell(z, lattice[2])
    offsets, fractions = as_tuple(as_indices(start0 + start1 + start2)), (fraction0, fraction1, fraction2)
    steps = (lattice[0][3], lattice[1][3], lattice[2][3])
    for component in range(0 if steps[0] else 1, 3):
        shift = converted(trilinear(table, component, offsets, steps, fractions, np.float32), np.float64)
        x, y, z = (x + shift, y, z) if component == 0 else (x, y + shift, z) if component == 1 else (x, y, z + shift)
    return x, y, z


@inlined
def _point(points: tuple, index: int) -> tuple:
    return lane(points[0], index), lane(points[1], index), lane(points[2], index)


@inlined
def _displaced_once(table: np.ndarray, lattice: tuple, point: tuple) -> tuple:
    return _point(displaced(table, lattice, spread(point[0]), spread(point[1]), spread(point[2])), 0)


@inlined
def iterate_inverse(table: np.ndarray, lattice: tuple, goal: tuple, tolerance: float) -> tuple:
    """The lanes of points that the field sends to `goal`, by plain iteration; and which of them have not settled."""
    x, y, z = goal
    unsettled = x != x
    for _ in range(PLAIN_ITERATIONS):
        reached = displaced(table, lattice, x, y, z)
        miss_x, miss_y, miss_z = goal[0] - reached[0], goal[1] - reached[1], goal[2] - reached[2]
        x, y, z = x + miss_x, y + miss_y, z + miss_z
        unsettled = miss_x * miss_x + miss_y * miss_y + miss_z * miss_z > tolerance * tolerance
        if not any_of(unsettled):
            break
    return (x, y, z), unsettled


@routine
def settle_inverse(
    table: np.ndarray, layout: np.ndarray, point: tuple, goal: tuple, unsettled: bool, tolerance: float
) -> tuple:
    """Finish one point of `iterate_inverse`, and say whether it is a solution and the only one."""
    keep_compact()
    lattice, folds = lattice_of(layout), int(layout[9])
    if unsettled:
        point, miss = _newton(table, lattice, point, goal, tolerance)
        if miss > tolerance:  # stuck against a fold, which short plain steps get across
            for _ in range(NEWTON_ITERATIONS):
                point = _moved(point, _moved(goal, _displaced_once(table, lattice, point), -1.0), 0.4)
            point, miss = _newton(table, lattice, point, goal, tolerance)
        if not miss <= tolerance:
            return point, False
    cube = table[folds:].view(np.int32)[_voxel(layout, goal[0], goal[1], goal[2])] - 1 if folds else -1
    return point, cube < 0 or _is_only_solution(table, layout, point, goal, cube)


@routine
def _is_only_solution(table: np.ndarray, layout: np.ndarray, solution: tuple, goal: tuple, cube: int) -> bool:
    """Search for another from the folded `cube` that lands nearest the goal, and from beyond that cube."""
    keep_compact()
    lattice, centre = lattice_of(layout), _centre_of(layout, cube)
    across = _moved(centre, solution, -1.0)
    across = _moved((0.0, 0.0, 0.0), across, 1 / max(_length(across), 1e-9))
    for distance in (0.0, 1.5, -1.5, 3.0, 6.0, -4.0, 12.0):
        other, miss = _newton(table, lattice, _moved(centre, across, distance), goal, 1e-3)
        if miss <= 1e-3 and _length(_moved(other, solution, -1.0)) > _SAME_SOLUTION:
            return False
    return True


@inlined
def _centre_of(layout: np.ndarray, cube: int) -> tuple:
    rows, columns = int(layout[7]), int(layout[8])
    return cube // (rows * columns) + 0.5 * (layout[6] > 1), cube // columns % rows + 0.5, cube % columns + 0.5


@inlined
def _length(vector: tuple) -> float:
    return math.sqrt(vector[0] * vector[0] + vector[1] * vector[1] + vector[2] * vector[2])


@inlined
def _index(position: float, length: float) -> int:
    return int(clamp(np.rint(position), 0.0, length - 1))


@inlined
def _voxel(layout: np.ndarray, x: float, y: float, z: float) -> int:
    return (_index(x, layout[6]) * int(layout[7]) + _index(y, layout[7])) * int(layout[8]) + _index(z, layout[8])


@inlined
def _moved(point: tuple, direction: tuple, amount: float) -> tuple:
    return point[0] + amount * direction[0], point[1] + amount * direction[1], point[2] + amount * direction[2]


@inlined
def _determinant(a: tuple, b: tuple, c: tuple) -> float:
    return a[0] * (b[1] * c[2] - b[2] * c[1]) + a[1] * (b[2] * c[0] - b[0] * c[2]) + a[2] * (b[0] * c[1] - b[1] * c[0])


@routine
def _edges(table: np.ndarray, lattice: tuple, point: tuple, steps: tuple) -> tuple:
    """Where the field sends `point`, and the three vectors to where it sends the points `steps` along each axis."""
    keep_compact()
    (x, y, z), (dx, dy, dz) = point, steps
    xs, ys = lanes_of((x, x + dx, x, x, x, x, x, x)), lanes_of((y, y, y + dy, y, y, y, y, y))
    reached = displaced(table, lattice, xs, ys, lanes_of((z, z, z, z + dz, z, z, z, z)))
    here = _point(reached, 0)
    a, b = _moved(_point(reached, 1), here, -1.0), _moved(_point(reached, 2), here, -1.0)
    return here, a, b, _moved(_point(reached, 3), here, -1.0)


@routine
def _newton(table: np.ndarray, lattice: tuple, point: tuple, goal: tuple, tolerance: float) -> tuple:
    """For a field too steep for plain iteration. Returns the best point found, and how far it misses."""
    keep_compact()
    probe = 1 / 64
    best, best_miss, direction, damping = point, np.inf, (0.0, 0.0, 0.0), 1.0
    for _ in range(NEWTON_ITERATIONS):
        here, a, b, c = _edges(table, lattice, point, (probe, probe, probe))
        gap = _moved(goal, here, -1.0)
        miss = _length(gap)
        if miss < best_miss:
            best, best_miss, damping = point, miss, 1.0
            if miss <= tolerance:
                break
            scale = probe / _determinant(a, b, c)
            direction = (
                scale * _determinant(gap, b, c),
                scale * _determinant(a, gap, c),
                scale * _determinant(a, b, gap),
            )
        else:
            damping /= 3
            if damping < 1e-3:
                break
        point = _moved(best, direction, damping)
    return best, best_miss


def nearest_folds(table: np.ndarray, layout: Sequence[int]) -> np.ndarray | None:
    """For each voxel that a folded unit cube lands near, 1 + the flat index of the nearest; None if there are none.

    A place is reached more than once exactly if it is reached from where the field's Jacobian is negative.
    """
    mask = np.zeros(math.prod(layout[6:9]), np.int32)
    return mask.view(np.float32) if _mark_folds(table, np.array(layout, np.float64), mask) else None


@kernel
def _mark_folds(table: np.ndarray, layout: np.ndarray, mask: np.ndarray) -> bool:
    lattice = lattice_of(layout)
    stride0, stride1, stride2 = int(layout[3]), int(layout[4]), int(layout[5])
    found = False
    for i in range(lattice[0][2] + 1):
        for j in range(lattice[1][2] + 1):
            for k in range(lattice[2][2] + 1):
                if _is_steep(table, lattice, i * lattice[0][3] + j * lattice[1][3] + k * lattice[2][3]):
                    for x in range(i * stride0, (i + 1) * stride0):
                        for y in range(j * stride1, (j + 1) * stride1):
                            for z in range(k * stride2, (k + 1) * stride2):
                                found |= _mark_if_folded(table, layout, (float(x), float(y), float(z)), mask)
    return found


@inlined
def _is_steep(table: np.ndarray, lattice: tuple, start: int) -> bool:
    """False if the cell cannot fold, since the squares of its displacement's derivatives add up to less than 1."""
    total = 0.0
    for axis in range(3):
        along, across, beside = lattice[axis][3], lattice[(axis + 1) % 3][3], lattice[(axis + 2) % 3][3]
        steepest = np.float32(0)
        for node in (start, start + across, start + beside, start + across + beside):
            squares = np.float32(0)
            for component in range(3):
                change = table[at(node + along + component)] - table[at(node + component)]
                squares += change * change
            steepest = squares if squares > steepest else steepest
        total += steepest * lattice[axis][0] * lattice[axis][0]
    return total >= 1


@routine
def _mark_if_folded(table: np.ndarray, layout: np.ndarray, origin: tuple, mask: np.ndarray) -> bool:
    """Mark the box that the unit cube at `origin` lands in, if it turns inside out at any corner."""
    keep_compact()
    lattice = lattice_of(layout)
    inverted = False
    low, high = (np.inf, np.inf, np.inf), (-np.inf, -np.inf, -np.inf)
    for corner in range(8):
        side = (float(corner >> 2), float((corner >> 1) & 1), float(corner & 1))
        inward = _moved((1.0, 1.0, 1.0), side, -2.0)
        here, a, b, c = _edges(table, lattice, _moved(origin, side, 1.0), inward)
        inverted |= _determinant(a, b, c) * inward[0] * inward[1] * inward[2] <= 0
        low = (min(low[0], here[0]), min(low[1], here[1]), min(low[2], here[2]))
        high = (max(high[0], here[0]), max(high[1], here[1]), max(high[2], here[2]))
    if inverted:
        cube = _voxel(layout, origin[0], origin[1], origin[2])
        landing = _displaced_once(table, lattice, _centre_of(layout, cube))
        for x in range(_index(low[0], layout[6]), _index(high[0], layout[6]) + 1):
            for y in range(_index(low[1], layout[7]), _index(high[1], layout[7]) + 1):
                for z in range(_index(low[2], layout[8]), _index(high[2], layout[8]) + 1):
                    here = (float(x), float(y), float(z))
                    voxel = _voxel(layout, here[0], here[1], here[2])
                    rival = _displaced_once(table, lattice, _centre_of(layout, mask[voxel] - 1))
                    if not mask[voxel] or _length(_moved(landing, here, -1.0)) < _length(_moved(rival, here, -1.0)):
                        mask[voxel] = cube + 1
    return inverted


@routine
def along_knots(table: np.ndarray, layout: np.ndarray, axis: int, position: float) -> float:
    """Linear between the knots of `axis`, and at unit slope beyond them."""
    start, count = 0, int(layout[axis])
    for earlier in range(axis):
        start += 2 * int(layout[earlier])
    low, high = start, start + count - 1
    if not table[low] < position < table[high]:
        end = low if position <= table[low] else high
        return table[end + count] + (position - table[end])
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if table[middle] <= position else (low, middle)
    fraction = (position - table[low]) / (np.float64(table[high]) - table[low])
    return table[low + count] + fraction * (np.float64(table[high + count]) - table[low + count])
