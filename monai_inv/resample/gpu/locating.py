"""From a program's tile of output voxels to their taps in the source. Coordinates live in registers only.

A cell is the offset of its lightest corner, along each axis the step to the heavier side, and that side's weight.
Where one tap has all the weight the step is 0, so that NaN and infinity spread only where they count.
"""

import triton
import triton.language as tl

from monai_inv.resample.cpu import taps
from monai_inv.resample.gpu.coordinates import TOLERANCE, apply_edge_rule, compute_coordinates, measure_overshoot
from monai_inv.resample.gpu.elements import clamp, decode_bits, load_int32
from monai_inv.resample.gpu.header import (
    ALIGNED,
    COVERAGE,
    EDGE,
    HAS_FRACTION,
    HAS_SMALL_VALUE,
    LABEL_FILL,
    MODE,
    NEAREST_PLAN,
    OFFSET,
    PARITY,
    ROW_COUNT,
    SHAPE,
    STEP,
    TABLE_START,
    TILE_BITS,
    VIEW_LENGTH,
    VIEW_STRIDE,
    WEIGHT,
    ZERO_FILL,
)

_ZEROS, _BORDER = map(tl.constexpr, (taps.ZEROS, taps.BORDER))
_NEAREST, _CUBIC, _BICUBIC, _SPLINE = map(tl.constexpr, (taps.NEAREST, taps.CUBIC, taps.BICUBIC, taps.SPLINE))


@triton.jit
def apply_label_defaults(plan: tl.tensor, settings: tl.tensor) -> tuple:
    """The plan and the settings to use: for a label map, the nearest-neighbour plan and no fill, where asked for."""
    is_label_map = (tl.load(settings + HAS_FRACTION) == 0) & (tl.load(settings + HAS_SMALL_VALUE) != 0)
    if is_label_map & (tl.load(settings + LABEL_FILL) == ZERO_FILL):
        settings = plan
    return plan + tl.where(is_label_map, tl.load(plan + NEAREST_PLAN), 0), settings


@triton.jit
def get_tile(plan: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """This program's three row indices, and which elements exist. The others repeat the last row.

    The tile's sides are powers of two that the host chooses, so an index costs a shift and a mask, not a division.
    """
    element = tl.arange(0, BLOCK)
    bits0, bits1, bits2 = (
        load_int32(plan + TILE_BITS),
        load_int32(plan + TILE_BITS + 1),
        load_int32(plan + TILE_BITS + 2),
    )
    index0 = (tl.program_id(2) << bits0) + (element >> (bits1 + bits2))
    index1 = (tl.program_id(1) << bits1) + ((element >> bits2) & ((1 << bits1) - 1))
    index2 = (tl.program_id(0) << bits2) + (element & ((1 << bits2) - 1))
    last0, last1 = load_int32(plan + ROW_COUNT) - 1, load_int32(plan + ROW_COUNT + 1) - 1
    last2 = load_int32(plan + ROW_COUNT + 2) - 1
    exists = (index0 <= last0) & (index1 <= last1) & (index2 <= last2)
    return (tl.minimum(index0, last0), tl.minimum(index1, last1), tl.minimum(index2, last2)), exists


@triton.jit
def flatten_indices(plan: tl.tensor, indices: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    """The offset of each voxel in one channel of the contiguous output."""
    height, width = tl.load(plan + SHAPE + 1).to(INDEX), tl.load(plan + SHAPE + 2).to(INDEX)
    return (indices[0] * height + indices[1]) * width + indices[2]


@triton.jit
def get_table(plan: tl.tensor, AXIS: tl.constexpr, row: tl.tensor) -> tuple:
    """The address of `row` in the first column of an axis table, and the stride of its columns."""
    return plan + tl.load(plan + TABLE_START + AXIS) + row, load_int32(plan + ROW_COUNT + AXIS)


@triton.jit
def load_column(table: tl.tuple, column: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return decode_bits(tl.load(table[0] + column * table[1]), DTYPE)


@triton.jit
def load_row(table: tl.tuple, WORKING: tl.constexpr, INDEX: tl.constexpr) -> tuple:
    """The offset, step, weight and coverage along one axis of an aligned plan."""
    return (
        load_column(table, OFFSET, INDEX),
        load_column(table, STEP, INDEX),
        load_column(table, WEIGHT, WORKING),
        load_column(table, COVERAGE, WORKING),
    )


@triton.jit
def find_cells(
    plan: tl.tensor, indices: tl.tuple, GEOMETRY: tl.constexpr, WORKING: tl.constexpr, INDEX: tl.constexpr
) -> tuple:
    """The offset, three steps, three weights, and the weight that stays inside the view: 0 for an unseen voxel.

    Every offset is inside the view, also for unseen voxels.
    """
    if GEOMETRY == ALIGNED:
        offset0, step0, weight0, coverage0 = load_row(get_table(plan, 0, indices[0]), WORKING, INDEX)
        offset1, step1, weight1, coverage1 = load_row(get_table(plan, 1, indices[1]), WORKING, INDEX)
        offset2, step2, weight2, coverage2 = load_row(get_table(plan, 2, indices[2]), WORKING, INDEX)
    else:
        x, y, z, in_bounds = compute_coordinates(plan, indices, GEOMETRY, WORKING)
        offset0, step0, weight0, coverage0 = _compute_row(plan, 0, x, INDEX)
        offset1, step1, weight1, coverage1 = _compute_row(plan, 1, y, INDEX)
        offset2, step2, weight2, coverage2 = _compute_row(plan, 2, z, INDEX)
        coverage0 = tl.where(in_bounds, coverage0, 0.0)
    coverage = coverage0 * coverage1 * coverage2
    return offset0 + offset1 + offset2, (step0, step1, step2), (weight0, weight1, weight2), coverage


@triton.jit
def _snap_coordinate(plan: tl.tensor, AXIS: tl.constexpr, coordinate: tl.tuple) -> tuple:
    """Onto a voxel: always for nearest, where ties go to the even index, and otherwise from within rounding noise."""
    integer, remainder = coordinate
    if load_int32(plan + MODE) == _NEAREST:
        is_odd_tie = (tl.abs(remainder) >= 0.5 - TOLERANCE) & (((integer + load_int32(plan + PARITY + AXIS)) & 1) == 1)
        integer += tl.where(is_odd_tie, tl.where(remainder > 0, 1, -1), 0)
        remainder = remainder * 0
    return integer, tl.where(tl.abs(remainder) < 1e-7, 0.0, remainder)


@triton.jit
def _compute_row(plan: tl.tensor, AXIS: tl.constexpr, coordinate: tl.tuple, INDEX: tl.constexpr) -> tuple:
    """As `cpu.taps.find_taps` for nearest and linear, in the form of a row of an axis table."""
    last, edge = load_int32(plan + VIEW_LENGTH + AXIS) - 1, load_int32(plan + EDGE)
    stride = tl.load(plan + VIEW_STRIDE + AXIS).to(INDEX)
    integer, remainder = _snap_coordinate(plan, AXIS, coordinate)
    coverage = tl.full(remainder.shape, 1, remainder.dtype)
    if edge == _ZEROS:
        coverage = clamp(1 - measure_overshoot(integer, remainder, last), 0.0, 1.0)
    heavier = apply_edge_rule(integer, last, edge)
    lighter = apply_edge_rule(integer + tl.where(remainder > 0, 1, tl.where(remainder < 0, -1, 0)), last, edge)
    weight = tl.where(heavier == lighter, 0.5, tl.maximum(1 - tl.abs(remainder), 0.5))
    return lighter * stride, (heavier - lighter) * stride, weight, coverage


@triton.jit
def find_taps(
    plan: tl.tensor,
    indices: tl.tuple,
    GEOMETRY: tl.constexpr,
    SPAN: tl.constexpr,
    WORKING: tl.constexpr,
    INDEX: tl.constexpr,
) -> tuple:
    """For each axis of an oblique plan, `SPAN` offsets and their weights; and which voxels are seen."""
    x, y, z, in_bounds = compute_coordinates(plan, indices, GEOMETRY, WORKING)
    offsets0, weights0, has_tap0 = _compute_taps(plan, 0, x, SPAN, INDEX)
    offsets1, weights1, has_tap1 = _compute_taps(plan, 1, y, SPAN, INDEX)
    offsets2, weights2, has_tap2 = _compute_taps(plan, 2, z, SPAN, INDEX)
    return (offsets0, offsets1, offsets2), (weights0, weights1, weights2), in_bounds & has_tap0 & has_tap1 & has_tap2


@triton.jit
def _compute_taps(
    plan: tl.tensor, AXIS: tl.constexpr, coordinate: tl.tuple, SPAN: tl.constexpr, INDEX: tl.constexpr
) -> tuple:
    """As `cpu.taps.find_taps`, with weight 0 for the taps that it leaves out."""
    last, edge, mode = load_int32(plan + VIEW_LENGTH + AXIS) - 1, load_int32(plan + EDGE), load_int32(plan + MODE)
    stride = tl.load(plan + VIEW_STRIDE + AXIS).to(INDEX)
    integer, remainder = _snap_coordinate(plan, AXIS, coordinate)
    if (edge == _BORDER) & (mode != _BICUBIC):
        remainder = tl.where(measure_overshoot(integer, remainder, last) > 0, 0.0, remainder)
        integer = tl.minimum(tl.maximum(integer, 0), last)
    first = tl.where(remainder < 0, 0, 1 - SPAN % 2) - SPAN // 2
    slope = tl.where(mode == _CUBIC, -0.5, -0.75)
    offsets: tl.tuple = ()
    weights: tl.tuple = ()
    has_tap = remainder != remainder
    for tap in tl.static_range(SPAN):
        index, distance = integer + first + tap, tl.abs((first + tap).to(remainder.dtype) - remainder)
        if SPAN == 2:
            weight = 1 - distance
        elif SPAN == 4:
            inner = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
            weight = tl.where(distance <= 1, inner, slope * (distance - 1) * (distance - 2) * (distance - 2))
            weight = tl.where(mode > _SPLINE, _evaluate_bspline(distance, 3), weight)
        else:
            weight = _evaluate_bspline(distance, SPAN - 1)
        weight = tl.where((edge == _ZEROS) & ((index < 0) | (index > last)), 0.0, weight)
        offsets = offsets + (apply_edge_rule(index, last, edge) * stride,)  # noqa: RUF005 (Triton cannot unpack)
        weights = weights + (weight,)  # noqa: RUF005
        has_tap = has_tap | (weight != 0)
    return offsets, weights, has_tap


@triton.jit
def _evaluate_bspline(distance: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """As `cpu.taps.evaluate_bspline`."""
    first = _compute_truncated_power((ORDER + 1) / 2 - distance, ORDER)
    second = _compute_truncated_power((ORDER - 1) / 2 - distance, ORDER)
    third = _compute_truncated_power((ORDER - 3) / 2 - distance, ORDER)
    return first - (ORDER + 1) * second + (ORDER + 1) * ORDER // 2 * third


@triton.jit
def _compute_truncated_power(value: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """`max(value, 0) ** ORDER / factorial(ORDER)`."""
    value = tl.maximum(value, 0.0)
    power = value
    for exponent in tl.static_range(2, ORDER + 1):
        power = power * value * (1.0 / exponent)
    return power
