"""The kernel for aligned plans that upsample linearly, which interpolates axis by axis in registers.

An element is up to 2x2 output voxels, along the first two axes, that lie in one source cell. They share the cell's 8
loads and its 4 blends along the last axis, so an upsampled voxel costs about 2 loads per channel instead of 8.
"""

import triton
import triton.language as tl

from monai_inv.resample.gpu.elements import any_of, blend, load_int32, update_argmax
from monai_inv.resample.gpu.header import (
    ARGMAX,
    CHANNEL_COUNT,
    FIRST_INDEX,
    SECOND_COVERAGE,
    SECOND_WEIGHT,
    SELECTORS,
    SHAPE,
    VOXEL_COUNT,
)
from monai_inv.resample.gpu.kernels import kernel
from monai_inv.resample.gpu.locating import (
    apply_label_defaults,
    flatten_indices,
    get_table,
    get_tile,
    load_column,
    load_row,
)
from monai_inv.resample.gpu.sampling import get_channel, load_fill, sample_line, store_values


@kernel
def interpolate_pairs(
    source: tl.tensor,
    output: tl.tensor,
    plan: tl.tensor,
    settings: tl.tensor,
    REDUCTION: tl.constexpr,
    WORKING: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Takes what `kernels.interpolate` takes. The four voxels of an element are numbered in C order."""
    plan, settings = apply_label_defaults(plan, settings)
    rows, exists = get_tile(plan, BLOCK)
    offset0, step0, weights0, coverages0, index0, selectors0 = _load_pair(plan, 0, rows[0], WORKING, INDEX)
    offset1, step1, weights1, coverages1, index1, selectors1 = _load_pair(plan, 1, rows[1], WORKING, INDEX)
    offset2, step2, weight2, coverage2 = load_row(get_table(plan, 2, rows[2]), WORKING, INDEX)
    offset = offset0 + offset1 + offset2
    first_voxel = flatten_indices(plan, (index0, index1, rows[2]), INDEX)
    height, width = tl.load(plan + SHAPE + 1).to(INDEX), tl.load(plan + SHAPE + 2).to(INDEX)
    voxels = (first_voxel, first_voxel + width, first_voxel + height * width, first_voxel + (height + 1) * width)
    has_second0, has_second1 = exists & (selectors0 >= 16), exists & (selectors1 >= 16)
    masks = (exists, has_second1, has_second0, has_second0 & has_second1)
    coverages = (
        coverages0[0] * coverages1[0] * coverage2,
        coverages0[0] * coverages1[1] * coverage2,
        coverages0[1] * coverages1[0] * coverage2,
        coverages0[1] * coverages1[1] * coverage2,
    )
    is_read = exists & (coverages[0] + coverages[1] + coverages[2] + coverages[3] > 0)

    channel_count, voxel_count = load_int32(plan + CHANNEL_COUNT), tl.load(plan + VOXEL_COUNT)
    if REDUCTION == ARGMAX:
        channel_count = tl.where(any_of(is_read), channel_count, 0)  # a tile in the margin needs no loop
    lowest, zeros = tl.full([BLOCK], float("-inf"), WORKING), tl.full([BLOCK], 0, tl.int32)
    best = ((lowest, zeros), (lowest, zeros), (lowest, zeros), (lowest, zeros))
    for channel in range(channel_count):
        view = get_channel(source, plan, channel)
        near = _sample_plane(view, offset, step1, step2, weights1, weight2, selectors1, is_read)
        far = _sample_plane(view, offset + step0, step1, step2, weights1, weight2, selectors1, is_read)
        left, right = (
            _blend_pair(near[0], far[0], weights0, selectors0),
            _blend_pair(near[1], far[1], weights0, selectors0),
        )
        values = (coverages[0] * left[0], coverages[1] * right[0], coverages[2] * left[1], coverages[3] * right[1])
        if REDUCTION == ARGMAX:
            best = (
                update_argmax(values[0], channel, best[0][0], best[0][1]),
                update_argmax(values[1], channel, best[1][0], best[1][1]),
                update_argmax(values[2], channel, best[2][0], best[2][1]),
                update_argmax(values[3], channel, best[3][0], best[3][1]),
            )
        else:
            fill = load_fill(settings, channel, output.dtype.element_ty)
            for i in tl.static_range(4):
                pointer = output + channel * voxel_count + voxels[i]
                store_values(pointer, values[i], fill, coverages[i] > 0, masks[i], plan, REDUCTION)
    if REDUCTION == ARGMAX:
        fill = load_fill(settings, 0, output.dtype.element_ty)
        for i in tl.static_range(4):
            store_values(output + voxels[i], best[i][1], fill, coverages[i] > 0, masks[i], plan, REDUCTION)


@triton.jit
def _load_pair(
    plan: tl.tensor, AXIS: tl.constexpr, row: tl.tensor, WORKING: tl.constexpr, INDEX: tl.constexpr
) -> tuple:
    table = get_table(plan, AXIS, row)
    offset, step, weight, coverage = load_row(table, WORKING, INDEX)
    weights = (weight, load_column(table, SECOND_WEIGHT, WORKING))
    coverages = (coverage, load_column(table, SECOND_COVERAGE, WORKING))
    index, selectors = (
        load_column(table, FIRST_INDEX, tl.int32),
        load_column(table, SELECTORS, tl.int32),
    )
    return offset, step, weights, coverages, index, selectors


@triton.jit
def _sample_plane(
    view: tl.tensor,
    offset: tl.tensor,
    step1: tl.tensor,
    step2: tl.tensor,
    weights1: tl.tuple,
    weight2: tl.tensor,
    selectors1: tl.tensor,
    mask: tl.tensor,
) -> tuple:
    near, far = sample_line(view, offset, step2, weight2, mask), sample_line(view, offset + step1, step2, weight2, mask)
    return _blend_pair(near, far, weights1, selectors1)


@triton.jit
def _blend_pair(near: tl.tensor, far: tl.tensor, weights: tl.tuple, selectors: tl.tensor) -> tuple:
    first = blend(tl.where((selectors & 1) != 0, far, near), tl.where((selectors & 2) != 0, far, near), weights[0])
    second = blend(tl.where((selectors & 4) != 0, far, near), tl.where((selectors & 8) != 0, far, near), weights[1])
    return first, second
