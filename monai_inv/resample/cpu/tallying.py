"""Adding the tiles of a resampled prediction to a `Tally` while they are in cache."""

import numpy as np
import torch

from monai_inv.resample.cpu import tiles
from monai_inv.resample.cpu.access import bits_of_float, float_from_bits, load, prefetch, save
from monai_inv.resample.cpu.crews import shared_kernel
from monai_inv.resample.cpu.elements import flat, with_room
from monai_inv.resample.cpu.jit import at, inlined, routine
from monai_inv.resample.cpu.lanes import WIDTH, multiply_add
from monai_inv.resample.cpu.threads import crew_size, share_out
from monai_inv.resample.tally import Tally

# The rows of a ledger's scratch. `_GAIN` is 1 / count and `_RETAINED` is 1 - 1 / count; both are 0 where unseen.
_GAIN, _RETAINED, _ENTROPY, _BEST, _WINNER = range(5)
_ROW_VOXELS = 4096
_CACHE_LINE = 16  # in float32
_SHORT_ROW = 64  # the processor prefetches longer rows by itself
_ZERO, _ONE, _TINY = np.float32(0), np.float32(1), np.float32(1e-37)
_LOG_OF_2 = np.float32(np.log(2))
_SERIES = tuple(np.float32(2 / odd) for odd in (1, 3, 5, 7))
_BITS_OF_ROOT_HALF = np.float32(np.sqrt(0.5)).view(np.int32)


class Ledgers:
    """What `add_tile` needs beside its sink, which holds the mean. Each thread counts its own `volumes`."""

    def __init__(self, tally: Tally, order: tuple[int, ...], counts_volumes: bool) -> None:
        optional = [np.empty(0, np.float32) if part is None else flat(part) for part in (tally.squares, tally.entropy)]
        self.shared = (np.array(order), flat(tally.count), *optional)
        self.structures = len(order) if counts_volumes else 0
        reduction = tiles.ARGMAX if tally.threshold is None else tiles.THRESHOLD
        self.how = (len(order), reduction, np.float32(tally.threshold or 0))  # the end of a sink

    def new(self, members: int, tile_voxels: int) -> tuple:
        self.volumes = np.zeros((members, self.structures), np.int64)
        return *self.shared, self.volumes, np.zeros((members, _WINNER + 1, with_room(tile_voxels)), np.float32)


def add_rows(tally: Tally, values: torch.Tensor, seen: torch.Tensor) -> None:
    """Add contiguous float32 `values` that are already on the tally's grid, where `seen` is set."""
    ledgers, voxels = Ledgers(tally, tuple(range(len(values))), False), seen.numel()
    sink = (flat(tally.mean), 0, voxels, (0, 0, 1), *ledgers.how)
    cost = (-(-voxels // _ROW_VOXELS), values.numel())
    members = crew_size(*cost)
    scratch = (ledgers.new(members, _ROW_VOXELS), np.empty((members, _ROW_VOXELS), np.float32))
    share_out(_add_rows, *cost, members, (flat(values), flat(seen), sink, *scratch))


@shared_kernel
def _add_rows(
    first_task: int,
    stop_task: int,
    member: int,
    values: np.ndarray,
    seen: np.ndarray,
    sink: tuple,
    ledger: tuple,
    all_shares: np.ndarray,
) -> None:
    shares, zero, one = all_shares[member], np.int64(0), np.int64(1)
    for task in range(first_task, stop_task):
        first = task * _ROW_VOXELS
        length = min(_ROW_VOXELS, len(seen) - first)
        for i in range(length):
            shares[at(i)] = seen[at(first + i)]
        for channel in range(sink[4]):
            row = values[channel * len(seen) + first :]
            add_tile(sink, ledger, member, channel, (zero, zero, first), (one, one, length), row, shares)


@routine
def add_tile(
    sink: tuple,
    ledger: tuple,
    member: int,
    channel: int,
    first: tuple,
    size: tuple,
    values: np.ndarray,
    shares: np.ndarray,
) -> None:
    """Add one channel of a tile; they come in order. Voxels are seen where `shares` is positive, or if it is empty."""
    mean, start, channel_stride, strides, channels, reduction, level = sink
    counts, squares, entropy, volumes, scratch = ledger[1], ledger[2], ledger[3], ledger[4][member], ledger[5][member]
    voxels, start = size[0] * size[1] * size[2], start + tiles.offset_of(first, strides)
    if strides[1] == size[2]:
        size = (size[0], np.int64(1), size[1] * size[2])
    exclusive, is_last, offset = reduction == tiles.ARGMAX, channel == channels - 1, start + channel * channel_stride
    following = size[2] - channel * channel_stride if is_last else channel_stride  # the next tile, or channel
    if channel == 0:
        _count(counts, (start, strides, size), shares, scratch)
    _update(mean, squares, (offset, strides, size), values, scratch, following)
    if len(entropy):
        _sum_entropy(scratch[_ENTROPY], values, voxels, exclusive, exclusive and channel > 0)
        if is_last or not exclusive:
            box = (start if exclusive else offset, strides, size)
            _update(entropy, squares[:0], box, scratch[_ENTROPY], scratch, size[2])
    if len(volumes) and exclusive:
        tiles.keep_best(scratch[_BEST], scratch[_WINNER], tiles.unblended(values), voxels, channel)
        if is_last:
            _count_winners(volumes, scratch[_WINNER], scratch[_GAIN], voxels)
    elif len(volumes):
        present, gains = 0, scratch[_GAIN]
        for i in range(voxels):
            present += (values[at(i)] >= level) & (gains[at(i)] > 0)
        volumes[channel] += present


@inlined
def _row(box: tuple, row: int) -> tuple:
    """Where a row of a tile starts in the tally, and in the tile."""
    start, strides, size = box
    plane = row // size[1]
    return start + plane * strides[0] + (row - plane * size[1]) * strides[1], row * size[2]


@routine
def _count(counts: np.ndarray, box: tuple, shares: np.ndarray, scratch: np.ndarray) -> None:
    (planes, rows, columns), gains, retained = box[2], scratch[_GAIN], scratch[_RETAINED]
    for i in range(planes * rows * columns):
        retained[at(i)] = np.float32(shares[at(i)] > 0) if len(shares) else _ONE
    for row in range(planes * rows):
        to, first = _row(box, row)
        for k in range(columns):
            seen = retained[at(first + k)]
            count = np.int32(counts[at(to + k)] + np.int32(seen))
            gain = seen / max(np.float32(count), _ONE)
            counts[at(to + k)], gains[at(first + k)], retained[at(first + k)] = count, gain, seen - gain


@routine
def _update(
    mean: np.ndarray, squares: np.ndarray, box: tuple, values: np.ndarray, scratch: np.ndarray, following: int
) -> None:
    """Welford's step; `squares` may be empty. Meanwhile the rows `following` elements further on are fetched."""
    (planes, rows, columns), gains, retained = box[2], scratch[_GAIN], scratch[_RETAINED]
    whole = columns - columns % WIDTH  # what lies past a row's end may belong to another thread
    for row in range(planes * rows):
        to, first = _row(box, row)
        for k in range(0, columns if columns <= _SHORT_ROW else 0, _CACHE_LINE):
            prefetch(mean, to + following + k)
            if len(squares):
                prefetch(squares, to + following + k)
        for k in range(0, whole, WIDTH):
            old = load(mean, to + k)
            deviations = load(values, first + k) - old
            save(mean, to + k, multiply_add(deviations, load(gains, first + k), old))
            if len(squares):
                weighted = deviations * load(retained, first + k)
                save(squares, to + k, multiply_add(weighted, deviations, load(squares, to + k)))
        for k in range(whole, columns):
            deviation = values[at(first + k)] - mean[at(to + k)]
            mean[at(to + k)] = multiply_add(deviation, gains[at(first + k)], mean[at(to + k)])
            if len(squares):
                squares[at(to + k)] = multiply_add(deviation * retained[at(first + k)], deviation, squares[at(to + k)])


@inlined
def _surprise(share: float) -> float:
    """`-share * log(share)` to float32 rounding, in arithmetic that vectorises."""
    bits = np.int32(bits_of_float(max(share, _TINY)))
    exponent = np.int32(np.int32(bits - _BITS_OF_ROOT_HALF) >> 23)
    mantissa = float_from_bits(np.uint32(bits - (exponent << 23)))  # within a factor of sqrt(2) of 1
    ratio = (mantissa - _ONE) / (mantissa + _ONE)
    square = ratio * ratio
    series = _SERIES[0] + square * (_SERIES[1] + square * (_SERIES[2] + square * _SERIES[3]))
    return -share * (np.float32(exponent) * _LOG_OF_2 + ratio * series)


@routine
def _sum_entropy(total: np.ndarray, values: np.ndarray, voxels: int, exclusive: bool, goes_on: bool) -> None:
    for i in range(0 if goes_on else voxels):
        total[at(i)] = 0
    for side in range(1 if exclusive else 2):  # the share itself, then 1 less the share
        offset, sign = np.float32(side), np.float32(1 - 2 * side)
        for i in range(voxels):
            total[at(i)] += _surprise(min(max(offset + sign * values[at(i)], _ZERO), _ONE))


@routine
def _count_winners(volumes: np.ndarray, winners: np.ndarray, gains: np.ndarray, voxels: int) -> None:
    """By runs of one class, since adding to one counter in memory would make each voxel wait for the last."""
    current, run = winners[0], 0
    for i in range(voxels):
        if winners[at(i)] != current:
            volumes[int(current)] += run
            current, run = winners[at(i)], 0
        run += gains[at(i)] > 0
    volumes[int(current)] += run
