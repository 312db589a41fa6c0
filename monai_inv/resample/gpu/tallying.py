"""The kernel that resamples a prediction straight into a `Tally`, with the arithmetic of `tally.add_values`."""

import triton
import triton.language as tl

from monai_inv.resample.gpu.elements import decode_bits, load_int32, read, update_argmax
from monai_inv.resample.gpu.header import (
    CHANNEL_COUNT,
    CHANNEL_ORDER,
    FLAGS,
    HAS_ENTROPY,
    HAS_SQUARES,
    HAS_VOLUMES,
    IS_EXCLUSIVE,
    THRESHOLD,
    VOXEL_COUNT,
)
from monai_inv.resample.gpu.kernels import kernel
from monai_inv.resample.gpu.locating import find_cells, flatten_indices, get_tile
from monai_inv.resample.gpu.sampling import get_channel, sample_cell


@kernel
def accumulate(
    source: tl.tensor,
    counts: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    entropies: tl.tensor,
    volumes: tl.tensor,
    plan: tl.tensor,
    GEOMETRY: tl.constexpr,
    SPAN: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The statistics to update are run-time flags, so that one variant serves all of them."""
    indices, exists = get_tile(plan, BLOCK)
    offset, steps, weights, coverage = find_cells(plan, indices, GEOMETRY, tl.float32, INDEX)
    is_seen = exists & (coverage > 0)
    voxel, voxel_count = flatten_indices(plan, indices, INDEX), tl.load(plan + VOXEL_COUNT)
    channel_count, flags = load_int32(plan + CHANNEL_COUNT), load_int32(plan + FLAGS)
    threshold = decode_bits(tl.load(plan + THRESHOLD), tl.float32)
    has_squares, has_entropy = (flags & HAS_SQUARES) != 0, (flags & HAS_ENTROPY) != 0
    has_volumes, is_exclusive = (flags & HAS_VOLUMES) != 0, (flags & IS_EXCLUSIVE) != 0

    count = tl.load(counts + voxel, mask=is_seen, other=0) + 1
    tl.store(counts + voxel, count, mask=is_seen)
    entropy = tl.full([BLOCK], 0, tl.float32)
    maximum, label = tl.full([BLOCK], float("-inf"), tl.float32), tl.full([BLOCK], 0, tl.int32)
    for channel in range(channel_count):
        view = get_channel(source, plan, tl.load(plan + CHANNEL_ORDER + channel))
        value = read(view + offset, is_seen) if SPAN == 1 else sample_cell(view, offset, steps, weights, is_seen)
        start = channel * voxel_count
        square = _update_mean(means + start + voxel, value, count, is_seen)
        if has_squares:
            pointer = squares + start + voxel
            tl.store(pointer, tl.load(pointer, mask=is_seen) + square, mask=is_seen)
        probability = tl.where(value < 0, 0.0, tl.where(value > 1, 1.0, value))
        if is_exclusive:
            maximum, label = update_argmax(value, channel, maximum, label)
            if has_entropy:
                entropy += _compute_entropy_term(probability)
        else:
            if has_entropy:
                term = _compute_entropy_term(probability) + _compute_entropy_term(1 - probability)
                _update_mean(entropies + start + voxel, term, count, is_seen)
            if has_volumes:
                _add_count(volumes + channel, is_seen & (value >= threshold))
    if is_exclusive & has_entropy:
        _update_mean(entropies + voxel, entropy, count, is_seen)
    if is_exclusive & has_volumes:
        for channel in range(channel_count):
            _add_count(volumes + channel, is_seen & (label == channel))


@triton.jit
def _update_mean(pointer: tl.tensor, value: tl.tensor, count: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns what `value` adds to the sum of squared deviations."""
    old = tl.load(pointer, mask=mask)
    new = old + tl.div_rn(value - old, count.to(tl.float32))  # `/` is only approximate in float32
    tl.store(pointer, new, mask=mask)
    return (value - old) * (value - new)


@triton.jit
def _compute_entropy_term(probability: tl.tensor) -> tl.tensor:
    return -probability * tl.log(tl.where(probability < 1e-37, 1e-37, probability))


@triton.jit
def _add_count(total: tl.tensor, mask: tl.tensor) -> None:
    count = tl.sum(mask.to(tl.int32), axis=0)
    tl.atomic_add(total, count.to(tl.int64), mask=count > 0, sem="relaxed")
