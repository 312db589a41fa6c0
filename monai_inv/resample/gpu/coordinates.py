"""From output indices to coordinates in the view, through a plan's stages.

A coordinate is its nearest integer (int32) and the remainder (at most 0.5, in the working type). Ties and edges are
decided to a millionth of a voxel, which float32 resolves in a remainder but not in a whole coordinate. Matrices are
applied in 64-bit fixed point, so an affine plan needs no float64, at which most cards are up to 64 times slower.
"""

import triton
import triton.language as tl

from monai_inv.resample.cpu import stages, taps
from monai_inv.resample.gpu.elements import clamp, decode_bits, load_int32
from monai_inv.resample.gpu.fields import along_knots, displaced, undisplaced
from monai_inv.resample.gpu.header import DEFORMED, FIELDS_START, FIXED_POINT, FRACTION_BITS, STAGE_COUNT, TABLE_START

TOLERANCE = tl.constexpr(taps.TOLERANCE)
_LOW, _HIGH, _PADDING, _KIND = map(tl.constexpr, (stages.LOW, stages.HIGH, stages.PADDING, stages.KIND))
_TABLE, _LAYOUT, _STAGE_SIZE = map(tl.constexpr, (stages.START, stages.LAYOUT, stages.LAYOUT + stages.LAYOUT_SIZE))
_KNOTS, _FIELD, _INVERSE_FIELD = map(tl.constexpr, (stages.KNOTS, stages.FIELD, stages.INVERSE_FIELD))
_NONE, _CONSTANT, _STRICT = map(tl.constexpr, (taps.NONE, taps.CONSTANT, taps.STRICT))
_REFLECTION, _MIRROR, _WRAP = map(tl.constexpr, (taps.REFLECTION, taps.MIRROR, taps.WRAP))

# A coordinate less than this below a tie rounds up, so that rounding noise does not decide on which side it wraps.
_TIE_MARGIN = 2.0**-26
_ROUNDING_OFFSET = tl.constexpr(0.5 + _TIE_MARGIN)
_FIXED_ROUNDING_OFFSET = tl.constexpr(int((0.5 + _TIE_MARGIN) * 2**FRACTION_BITS.value))
_MAX_COORDINATE = tl.constexpr(2.0**30)


@triton.jit
def compute_coordinates(plan: tl.tensor, indices: tl.tuple, GEOMETRY: tl.constexpr, WORKING: tl.constexpr) -> tuple:
    """The three (integer, remainder) coordinates of the output voxels at `indices`, and which are in bounds."""
    zeros = tl.full(indices[0].shape, 0, WORKING)
    x, y, z, in_bounds = (indices[0], zeros), (indices[1], zeros), (indices[2], zeros), zeros == 0
    for index in range(load_int32(plan + STAGE_COUNT)):
        stage = plan + tl.load(plan + TABLE_START) + index * _STAGE_SIZE
        if GEOMETRY == FIXED_POINT:
            x, y, z = _multiply_fixed_point(stage, x, y, z, index > 0)
        else:
            x, y, z, in_bounds = _transform_float64(plan, stage, x, y, z, in_bounds, GEOMETRY)
        padding = load_int32(stage + _PADDING)
        if padding != _NONE:
            x, in_bounds = _apply_padding(stage, x, in_bounds, padding)
            y, in_bounds = _apply_padding(stage + 1, y, in_bounds, padding)
            z, in_bounds = _apply_padding(stage + 2, z, in_bounds, padding)
    return x, y, z, in_bounds


@triton.jit
def _multiply_fixed_point(stage: tl.tensor, x: tl.tuple, y: tl.tuple, z: tl.tuple, has_remainder: tl.tensor) -> tuple:
    """The integers are multiplied exactly, and the remainders by the matrix's float32 copy, from `_LAYOUT` on."""
    new_x, new_y, new_z = (
        _dot_integers(stage, x, y, z),
        _dot_integers(stage + 4, x, y, z),
        _dot_integers(stage + 8, x, y, z),
    )
    if has_remainder:
        new_x = _add_remainders(new_x, stage + _LAYOUT, x, y, z)
        new_y = _add_remainders(new_y, stage + _LAYOUT + 3, x, y, z)
        new_z = _add_remainders(new_z, stage + _LAYOUT + 6, x, y, z)
    return new_x, new_y, new_z


@triton.jit
def _dot_integers(row: tl.tensor, x: tl.tuple, y: tl.tuple, z: tl.tuple) -> tuple:
    position = tl.load(row) * x[0] + tl.load(row + 1) * y[0] + tl.load(row + 2) * z[0] + tl.load(row + 3)
    integer = (position + _FIXED_ROUNDING_OFFSET) >> FRACTION_BITS
    remainder = ((position - (integer << FRACTION_BITS)) >> (FRACTION_BITS - 30)).to(tl.int32)
    return integer.to(tl.int32), remainder.to(tl.float32) * 2.0**-30


@triton.jit
def _add_remainders(coordinate: tl.tuple, row: tl.tensor, x: tl.tuple, y: tl.tuple, z: tl.tuple) -> tuple:
    remainder = tl.fma(decode_bits(tl.load(row), tl.float32), x[1], coordinate[1])
    remainder = tl.fma(decode_bits(tl.load(row + 1), tl.float32), y[1], remainder)
    remainder = tl.fma(decode_bits(tl.load(row + 2), tl.float32), z[1], remainder)
    carry = tl.floor(remainder + (0.5 + TOLERANCE / 4))
    return coordinate[0] + carry.to(tl.int32), remainder - carry


@triton.jit
def _transform_float64(
    plan: tl.tensor,
    stage: tl.tensor,
    x: tl.tuple,
    y: tl.tuple,
    z: tl.tuple,
    in_bounds: tl.tensor,
    GEOMETRY: tl.constexpr,
) -> tuple:
    numbers = stage.to(tl.pointer_type(tl.float64))
    point = (_join(x), _join(y), _join(z))
    new_x, new_y, new_z = _dot(numbers, point), _dot(numbers + 4, point), _dot(numbers + 8, point)
    if GEOMETRY == DEFORMED:
        table = (plan + tl.load(plan + FIELDS_START)).to(tl.pointer_type(tl.float32)) + tl.load(stage + _TABLE)
        layout, kind = numbers + _LAYOUT, tl.load(stage + _KIND)
        new_x, new_y, new_z, in_bounds = _deform(table, layout, kind, new_x, new_y, new_z, in_bounds)
    return _split(new_x, x[1].dtype), _split(new_y, x[1].dtype), _split(new_z, x[1].dtype), in_bounds


@triton.jit
def _join(coordinate: tl.tuple) -> tl.tensor:
    return coordinate[0].to(tl.float64) + coordinate[1].to(tl.float64)


@triton.jit
def _split(position: tl.tensor, WORKING: tl.constexpr) -> tuple:
    position = clamp(position, -_MAX_COORDINATE, _MAX_COORDINATE)
    integer = tl.floor(position + tl.full([], _ROUNDING_OFFSET, tl.float64))
    return integer.to(tl.int32), (position - integer).to(WORKING)


@triton.jit
def _dot(row: tl.tensor, point: tl.tuple) -> tl.tensor:
    total = tl.fma(tl.load(row + 2), point[2], tl.load(row + 3))
    return tl.fma(tl.load(row), point[0], tl.fma(tl.load(row + 1), point[1], total))


@triton.jit
def _deform(
    table: tl.tensor, layout: tl.tensor, kind: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor, in_bounds: tl.tensor
) -> tuple:
    if kind == _FIELD:
        x, y, z = displaced(table, layout, x, y, z)
    elif kind == _INVERSE_FIELD:
        x, y, z, in_bounds = undisplaced(table, layout, x, y, z, in_bounds)
    elif kind == _KNOTS:
        count0, count1 = tl.load(layout).to(tl.int64), tl.load(layout + 1).to(tl.int64)
        x = along_knots(table, count0, x)
        y = along_knots(table + 2 * count0, count1, y)
        z = along_knots(table + 2 * (count0 + count1), tl.load(layout + 2).to(tl.int64), z)
        in_bounds = in_bounds & (x == x) & (y == y) & (z == z)
    return x, y, z, in_bounds


@triton.jit
def _apply_padding(stage: tl.tensor, coordinate: tl.tuple, in_bounds: tl.tensor, padding: tl.tensor) -> tuple:
    """As `cpu.locating.confined`."""
    low = load_int32(stage + _LOW)
    last = load_int32(stage + _HIGH) - low
    integer, remainder = coordinate[0] - low, coordinate[1]
    if padding >= _REFLECTION:
        integer, is_reversed = _fold_index(integer, last, padding)
        remainder = tl.where(is_reversed, -remainder, remainder)
        if padding == _MIRROR:  # about the centre of the edge voxel
            remainder = tl.where(integer == 0, tl.abs(remainder), remainder)
            remainder = tl.where(integer == last, -tl.abs(remainder), remainder)
    overshoot = measure_overshoot(integer, remainder, last)
    in_bounds = in_bounds & ((overshoot <= tl.where(padding == _CONSTANT, 0.5, 0.0) + TOLERANCE) | (padding > _STRICT))
    return (low + tl.minimum(tl.maximum(integer, 0), last), tl.where(overshoot > 0, 0.0, remainder)), in_bounds


@triton.jit
def measure_overshoot(integer: tl.tensor, remainder: tl.tensor, last: tl.tensor) -> tl.tensor:
    """How far a coordinate is outside [0, `last`]. Negative inside."""
    return tl.maximum(-(integer.to(remainder.dtype) + remainder), (integer - last).to(remainder.dtype) + remainder)


@triton.jit
def _fold_index(index: tl.tensor, last: tl.tensor, padding: tl.tensor) -> tuple:
    """`index` in [0, `last`], for reflection, mirror and wrap; and whether it came from a reversed copy."""
    is_mirrored = ((padding == _MIRROR) & (last > 0)).to(tl.int32)
    period = tl.where(padding == _WRAP, last + 1, 2 * (last + 1 - is_mirrored))
    index = index % period
    index = tl.where(index < 0, index + period, index)
    is_reversed = index > last
    return tl.where(is_reversed, period - 1 + is_mirrored - index, index), is_reversed


@triton.jit
def apply_edge_rule(index: tl.tensor, last: tl.tensor, edge: tl.tensor) -> tl.tensor:
    """A tap's `index`, brought into [0, `last`]."""
    if edge >= _REFLECTION:
        index, _ = _fold_index(index, last, edge)
    return tl.minimum(tl.maximum(index, 0), last)
