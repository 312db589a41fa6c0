"""The kernels with one output voxel for each element. A program locates its tile, and then loops over the channels.

Each takes the source, a contiguous output, a packed plan and the call's settings: see `header`.
"""

import triton
import triton.language as tl

from monai_inv.resample.gpu.coordinates import TOLERANCE
from monai_inv.resample.gpu.elements import corner_weight, load_int32, read, update_argmax
from monai_inv.resample.gpu.header import ARGMAX, CHANNEL_COUNT, TAP_COUNT, VOXEL_COUNT
from monai_inv.resample.gpu.locating import (
    apply_label_defaults,
    find_cells,
    find_taps,
    flatten_indices,
    get_table,
    get_tile,
    load_column,
)
from monai_inv.resample.gpu.sampling import (
    get_channel,
    load_fill,
    sample_cell,
    sample_tables,
    sample_taps,
    store_values,
)

# Otherwise a slice whose address is not a multiple of 16 would be compiled for separately.
kernel = triton.jit(do_not_specialize=["source", "volumes"])


@kernel
def interpolate(
    source: tl.tensor,
    output: tl.tensor,
    plan: tl.tensor,
    settings: tl.tensor,
    GEOMETRY: tl.constexpr,
    SPAN: tl.constexpr,
    REDUCTION: tl.constexpr,
    WORKING: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With `SPAN` taps along each axis; or, if that is 0, with an aligned plan's tables of any width."""
    plan, settings = apply_label_defaults(plan, settings)
    indices, exists = get_tile(plan, BLOCK)
    if SPAN == 0:
        tables = (get_table(plan, 0, indices[0]), get_table(plan, 1, indices[1]), get_table(plan, 2, indices[2]))
        tap_counts = (load_int32(plan + TAP_COUNT), load_int32(plan + TAP_COUNT + 1), load_int32(plan + TAP_COUNT + 2))
        is_seen = exists
        for axis in tl.static_range(3):
            is_seen = is_seen & (load_column(tables[axis], 0, WORKING) != 0)
    elif SPAN == 2:
        offset, steps, weights, coverage = find_cells(plan, indices, GEOMETRY, WORKING, INDEX)
        is_seen = exists & (coverage > 0)
    else:
        offsets, weights, is_seen = find_taps(plan, indices, GEOMETRY, SPAN, WORKING, INDEX)
    voxel, voxel_count = flatten_indices(plan, indices, INDEX), tl.load(plan + VOXEL_COUNT)
    maximum, label = tl.full([BLOCK], float("-inf"), WORKING), tl.full([BLOCK], 0, tl.int32)
    for channel in range(load_int32(plan + CHANNEL_COUNT)):
        view = get_channel(source, plan, channel)
        if SPAN == 0:
            value = sample_tables(view, tables, tap_counts, is_seen, WORKING, INDEX)
        elif SPAN == 2:
            value = coverage * sample_cell(view, offset, steps, weights, is_seen)
        else:
            value = sample_taps(view, offsets, weights, is_seen, SPAN)
        if REDUCTION == ARGMAX:
            maximum, label = update_argmax(value, channel, maximum, label)
        else:
            fill = load_fill(settings, channel, output.dtype.element_ty)
            store_values(output + channel * voxel_count + voxel, value, fill, is_seen, exists, plan, REDUCTION)
    if REDUCTION == ARGMAX:
        fill = load_fill(settings, 0, output.dtype.element_ty)
        store_values(output + voxel, label, fill, is_seen, exists, plan, REDUCTION)


@kernel
def gather(
    source: tl.tensor,
    output: tl.tensor,
    plan: tl.tensor,
    settings: tl.tensor,
    GEOMETRY: tl.constexpr,
    SPAN: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each output voxel is one source voxel, bit for bit: the nearest if `SPAN` is 1, else the heaviest label."""
    plan, settings = apply_label_defaults(plan, settings)
    indices, exists = get_tile(plan, BLOCK)
    offset, steps, weights, coverage = find_cells(plan, indices, GEOMETRY, tl.float32, INDEX)
    is_seen = coverage >= 0.5
    voxel, voxel_count = flatten_indices(plan, indices, INDEX), tl.load(plan + VOXEL_COUNT)
    for channel in range(load_int32(plan + CHANNEL_COUNT)):
        view = get_channel(source, plan, channel)
        chosen = offset if SPAN == 1 else _find_heaviest_label(view, offset, steps, weights)
        fill = load_fill(settings, channel, output.dtype.element_ty)
        value = tl.where(is_seen, tl.load(view + chosen, mask=is_seen), fill)
        tl.store(output + channel * voxel_count + voxel, value, mask=exists)


@triton.jit
def _find_heaviest_label(view: tl.tensor, offset: tl.tensor, steps: tl.tuple, weights: tl.tuple) -> tl.tensor:
    """The offset of a corner with the label that has most linear weight; the lowest label on ties."""
    offsets: tl.tuple = ()
    labels: tl.tuple = ()
    corner_weights: tl.tuple = ()
    for corner in tl.static_range(8):
        corner_offset = offset + (corner >> 2) * steps[0] + ((corner >> 1) & 1) * steps[1] + (corner & 1) * steps[2]
        offsets = offsets + (corner_offset,)  # noqa: RUF005 (Triton cannot unpack)
        labels = labels + (read(view + corner_offset, None),)  # noqa: RUF005
        corner_weights = corner_weights + (corner_weight(corner, weights[0], weights[1], weights[2]),)  # noqa: RUF005
    best_offset, best_label, max_weight = offset, labels[0], tl.full(offset.shape, -1, tl.float32)
    for corner in tl.static_range(8):
        total = corner_weights[corner]
        # The first corner with a label sums all of that label's weight. A later one sums less, and changes nothing.
        for other in tl.static_range(corner + 1, 8):
            total += tl.where(labels[other] == labels[corner], corner_weights[other], 0.0)
        is_better = (total > max_weight + TOLERANCE) | (
            (total >= max_weight - TOLERANCE) & (labels[corner] < best_label)
        )
        best_offset = tl.where(is_better, offsets[corner], best_offset)
        best_label = tl.where(is_better, labels[corner], best_label)
        max_weight = tl.where(is_better, total, max_weight)
    return best_offset


@kernel
def scatter(
    source: tl.tensor,
    output: tl.tensor,
    plan: tl.tensor,
    settings: tl.tensor,
    GEOMETRY: tl.constexpr,
    SPAN: tl.constexpr,
    WORKING: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The adjoint of an oblique plan. `source` has the plan's output shape, and is added to `output` at its taps."""
    indices, exists = get_tile(plan, BLOCK)
    offsets, weights, is_seen = find_taps(plan, indices, GEOMETRY, SPAN, WORKING, INDEX)
    is_seen = is_seen & exists
    voxel, voxel_count = flatten_indices(plan, indices, INDEX), tl.load(plan + VOXEL_COUNT)
    for channel in range(load_int32(plan + CHANNEL_COUNT)):
        view = get_channel(output, plan, channel)
        gradient = read(source + channel * voxel_count + voxel, is_seen).to(WORKING)
        for i in tl.static_range(SPAN):
            for j in tl.static_range(SPAN):
                for k in tl.static_range(SPAN):
                    weight = weights[0][i] * weights[1][j] * weights[2][k]
                    pointer = view + (offsets[0][i] + offsets[1][j] + offsets[2][k])
                    tl.atomic_add(pointer, weight * gradient, mask=is_seen & (weight != 0), sem="relaxed")
