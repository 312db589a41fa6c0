"""The value of one channel at a tile of output voxels, and the way from those values to the output."""

import triton
import triton.language as tl

from monai_inv.resample.gpu.elements import blend, convert, decode_bits, read
from monai_inv.resample.gpu.header import (
    CHANNEL_STRIDE,
    FILL,
    FILL_STRIDE,
    MASK,
    THRESHOLD,
    VIEW_START,
)
from monai_inv.resample.gpu.locating import load_column


@triton.jit
def get_channel(source: tl.tensor, plan: tl.tensor, channel: tl.tensor) -> tl.tensor:
    """The address of the view's first voxel in `channel`. This offset has 64 bits; those within a channel may not."""
    return source + (tl.load(plan + VIEW_START) + channel * tl.load(plan + CHANNEL_STRIDE))


@triton.jit
def sample_line(view: tl.tensor, offset: tl.tensor, step: tl.tensor, weight: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The blend of two voxels, in the type of `weight`; arbitrary outside `mask`."""
    lighter, heavier = read(view + offset, mask), read(view + (offset + step), mask)
    return blend(lighter.to(weight.dtype), heavier.to(weight.dtype), weight)


@triton.jit
def sample_cell(view: tl.tensor, offset: tl.tensor, steps: tl.tuple, weights: tl.tuple, mask: tl.tensor) -> tl.tensor:
    """The linear interpolation in the cells that `locating.find_cells` gives."""
    lighter = _sample_face(view, offset, steps, weights, mask)
    return blend(lighter, _sample_face(view, offset + steps[0], steps, weights, mask), weights[0])


@triton.jit
def _sample_face(view: tl.tensor, offset: tl.tensor, steps: tl.tuple, weights: tl.tuple, mask: tl.tensor) -> tl.tensor:
    lighter = sample_line(view, offset, steps[2], weights[2], mask)
    return blend(lighter, sample_line(view, offset + steps[1], steps[2], weights[2], mask), weights[1])


@triton.jit
def _read_or_zero(pointer: tl.tensor, mask: tl.tensor, WORKING: tl.constexpr) -> tl.tensor:
    """A tap of weight 0 is masked out, so that it does not count even if it is NaN."""
    return tl.where(mask, read(pointer, mask).to(WORKING), 0.0)


@triton.jit
def sample_taps(
    view: tl.tensor, offsets: tl.tuple, weights: tl.tuple, mask: tl.tensor, SPAN: tl.constexpr
) -> tl.tensor:
    """The weighted sum of the taps that `locating.find_taps` gives."""
    zeros = tl.full(mask.shape, 0, weights[0][0].dtype)
    total = zeros
    for i in tl.static_range(SPAN):
        plane = zeros
        for j in tl.static_range(SPAN):
            line, line_mask = zeros, mask & (weights[0][i] != 0) & (weights[1][j] != 0)
            for k in tl.static_range(SPAN):
                pointer = view + (offsets[0][i] + offsets[1][j] + offsets[2][k])
                line = tl.fma(
                    weights[2][k], _read_or_zero(pointer, line_mask & (weights[2][k] != 0), zeros.dtype), line
                )
            plane = tl.fma(weights[1][j], line, plane)
        total = tl.fma(weights[0][i], plane, total)
    return total


@triton.jit
def sample_tables(
    view: tl.tensor, tables: tl.tuple, tap_counts: tl.tuple, mask: tl.tensor, WORKING: tl.constexpr, INDEX: tl.constexpr
) -> tl.tensor:
    """The weighted sum of any number of taps along each axis. Their tables alternate weights and offsets."""
    zeros = tl.full(mask.shape, 0, WORKING)
    total = zeros
    for i in range(tap_counts[0]):
        weight0, offset0 = load_column(tables[0], 2 * i, WORKING), load_column(tables[0], 2 * i + 1, INDEX)
        plane = zeros
        for j in range(tap_counts[1]):
            weight1, offset1 = load_column(tables[1], 2 * j, WORKING), load_column(tables[1], 2 * j + 1, INDEX)
            line, line_mask = zeros, mask & (weight0 != 0) & (weight1 != 0)
            for k in range(tap_counts[2]):
                weight2, offset2 = load_column(tables[2], 2 * k, WORKING), load_column(tables[2], 2 * k + 1, INDEX)
                value = _read_or_zero(view + (offset0 + offset1 + offset2), line_mask & (weight2 != 0), WORKING)
                line = tl.fma(weight2, value, line)
            plane = tl.fma(weight1, line, plane)
        total = tl.fma(weight0, plane, total)
    return total


@triton.jit
def load_fill(settings: tl.tensor, channel: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return decode_bits(tl.load(settings + FILL + channel * tl.load(settings + FILL_STRIDE)), DTYPE)


@triton.jit
def store_values(
    pointer: tl.tensor,
    value: tl.tensor,
    fill: tl.tensor,
    is_seen: tl.tensor,
    exists: tl.tensor,
    plan: tl.tensor,
    REDUCTION: tl.constexpr,
) -> None:
    """Write `value`, or for a mask whether it reaches the threshold; and `fill` for unseen voxels."""
    if REDUCTION == MASK:
        value = value >= decode_bits(tl.load(plan + THRESHOLD), value.dtype)
    tl.store(pointer, tl.where(is_seen, convert(value, fill.dtype), fill), mask=exists)
