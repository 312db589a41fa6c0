"""Deformations at a block of float64 coordinates: the steps and tolerances of `cpu.fields`, for all lanes at once.

`table` and `layout` point to what `cpu.stages.deformation_table` describes.
"""

import triton
import triton.language as tl

from monai_inv.resample.cpu import fields
from monai_inv.resample.gpu.elements import any_of, clamp, corner_weight

_TOLERANCE = tl.constexpr(fields.VOXEL_TOLERANCE)
PLAIN_ITERATIONS = tl.constexpr(fields.PLAIN_ITERATIONS)
NEWTON_ITERATIONS = tl.constexpr(fields.NEWTON_ITERATIONS)
_PROBE = tl.constexpr(1 / 64)


@triton.jit
def _lattice_cell(layout: tl.tensor, position: tl.tensor) -> tuple:
    """Along one axis: the number of nodes, the node below `position`, and the fraction of the way to the next."""
    nodes = tl.load(layout)
    node = clamp(position * (1 / tl.load(layout + 3)), 0.0, nodes - 1)
    below = tl.floor(node)
    return nodes.to(tl.int64), below.to(tl.int64), (node - below).to(tl.float32)


@triton.jit
def displaced(table: tl.tensor, layout: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tuple:
    """Where the field sends the points. Outside the lattice, the displacement is that of its edge."""
    planes, plane, along0 = _lattice_cell(layout, x)
    rows, row, along1 = _lattice_cell(layout + 1, y)
    columns, column, along2 = _lattice_cell(layout + 2, z)
    shift_x = tl.full(x.shape, 0, tl.float32)
    shift_y = shift_x
    shift_z = shift_x
    for corner in range(4 * tl.minimum(planes, 2).to(tl.int32)):  # a 2D lattice has one plane
        far0, far1, far2 = corner >> 2, (corner >> 1) & 1, corner & 1
        node = tl.minimum(plane + far0, planes - 1) * rows + tl.minimum(row + far1, rows - 1)
        node = table + 4 * (node * columns + tl.minimum(column + far2, columns - 1))
        weight = corner_weight(corner, along0, along1, along2)
        shift_x += weight * tl.load(node)
        shift_y += weight * tl.load(node + 1)
        shift_z += weight * tl.load(node + 2)
    return x + shift_x, y + shift_y, z + shift_z


@triton.jit
def undisplaced(
    table: tl.tensor, layout: tl.tensor, goal_x: tl.tensor, goal_y: tl.tensor, goal_z: tl.tensor, seen: tl.tensor
) -> tuple:
    """The points that a field without folds sends to the goals, and which of the `seen` ones were found."""
    x, y, z = goal_x, goal_y, goal_z
    unsolved = seen
    remaining = PLAIN_ITERATIONS
    while (remaining > 0) & any_of(unsolved):
        reached_x, reached_y, reached_z = displaced(table, layout, x, y, z)
        miss_x, miss_y, miss_z = goal_x - reached_x, goal_y - reached_y, goal_z - reached_z
        x = tl.where(unsolved, x + miss_x, x)
        y = tl.where(unsolved, y + miss_y, y)
        z = tl.where(unsolved, z + miss_z, z)
        unsolved = unsolved & (miss_x * miss_x + miss_y * miss_y + miss_z * miss_z > _TOLERANCE * _TOLERANCE)
        remaining -= 1
    x, y, z, squared_miss = _newton(table, layout, x, y, z, goal_x, goal_y, goal_z, unsolved)
    return x, y, z, tl.where(unsolved, squared_miss <= _TOLERANCE * _TOLERANCE, seen)


@triton.jit
def _newton(
    table: tl.tensor,
    layout: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    goal_x: tl.tensor,
    goal_y: tl.tensor,
    goal_z: tl.tensor,
    active: tl.tensor,
) -> tuple:
    """For the `active` points, where the field is too steep for plain iteration: the best found, and its miss^2."""
    step_x = tl.full(x.shape, 0, tl.float64)
    step_y = step_x
    step_z = step_x
    damping = step_x + 1
    least = step_x + 1e30
    remaining = NEWTON_ITERATIONS
    while (remaining > 0) & any_of(active):
        try_x, try_y, try_z = x + damping * step_x, y + damping * step_y, z + damping * step_z
        here_x, here_y, here_z = displaced(table, layout, try_x, try_y, try_z)
        a0, a1, a2 = displaced(table, layout, try_x + _PROBE, try_y, try_z)
        b0, b1, b2 = displaced(table, layout, try_x, try_y + _PROBE, try_z)
        c0, c1, c2 = displaced(table, layout, try_x, try_y, try_z + _PROBE)
        a0, a1, a2 = a0 - here_x, a1 - here_y, a2 - here_z
        b0, b1, b2 = b0 - here_x, b1 - here_y, b2 - here_z
        c0, c1, c2 = c0 - here_x, c1 - here_y, c2 - here_z
        gap0, gap1, gap2 = goal_x - here_x, goal_y - here_y, goal_z - here_z
        squared_miss = gap0 * gap0 + gap1 * gap1 + gap2 * gap2
        better = active & (squared_miss < least)

        # Cramer's rule, on the Jacobian's columns a, b and c.
        bc0, bc1, bc2 = b1 * c2 - b2 * c1, b2 * c0 - b0 * c2, b0 * c1 - b1 * c0
        ag0, ag1, ag2 = a1 * gap2 - a2 * gap1, a2 * gap0 - a0 * gap2, a0 * gap1 - a1 * gap0
        scale = _PROBE / (a0 * bc0 + a1 * bc1 + a2 * bc2)
        step_x = tl.where(better, scale * (gap0 * bc0 + gap1 * bc1 + gap2 * bc2), step_x)
        step_y = tl.where(better, scale * (c0 * ag0 + c1 * ag1 + c2 * ag2), step_y)
        step_z = tl.where(better, -scale * (b0 * ag0 + b1 * ag1 + b2 * ag2), step_z)

        x, y, z = tl.where(better, try_x, x), tl.where(better, try_y, y), tl.where(better, try_z, z)
        least = tl.where(better, squared_miss, least)
        damping = tl.where(better, 1.0, damping / 3)
        active = active & tl.where(better, squared_miss > _TOLERANCE * _TOLERANCE, damping >= 1e-3)
        remaining -= 1
    return x, y, z, least


@triton.jit
def along_knots(knots: tl.tensor, count: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Linear between `count` knots, and at unit slope beyond them. NaN where the map is not unique."""
    low = tl.full(position.shape, 0, tl.int64)
    intervals = count - 1
    while intervals > 1:
        half = intervals // 2
        low = tl.where(tl.load(knots + low + half) <= position, low + half, low)
        intervals -= half
    high = tl.minimum(low + 1, count - 1)
    low_x, low_y = tl.load(knots + low).to(tl.float64), tl.load(knots + count + low).to(tl.float64)
    high_x, high_y = tl.load(knots + high).to(tl.float64), tl.load(knots + count + high).to(tl.float64)
    between = low_y + (position - low_x) / (high_x - low_x) * (high_y - low_y)
    beyond = tl.where(position >= high_x, high_y + (position - high_x), between)
    return tl.where(position <= tl.load(knots), tl.load(knots + count) + (position - tl.load(knots)), beyond)
