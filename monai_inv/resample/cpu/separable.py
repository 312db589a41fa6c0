"""Axis-aligned interpolation, streamed plane by plane so that the source is read once and the rest stays in cache.

A tile's part of each source plane is blended along the rows, straight from the source, and then along the columns. The
last few such planes are kept, and each output plane is a blend of them.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from monai_inv.resample.cpu import tiles
from monai_inv.resample.cpu.access import load, prefetch, read, save, write
from monai_inv.resample.cpu.crews import shared_kernel
from monai_inv.resample.cpu.elements import reused_scratch, with_room
from monai_inv.resample.cpu.jit import inlined, keep_compact, kernel, routine
from monai_inv.resample.cpu.lanes import WIDTH, converted, multiply_add, permuted, spread, where
from monai_inv.resample.cpu.layout import Layout
from monai_inv.resample.cpu.tallying import Ledgers, add_tile
from monai_inv.resample.cpu.threads import crew_size, share_out

_PLANE_ELEMENTS = 8000
_TRANSPOSED_PLANE_ELEMENTS = 24_000
_KEPT_ELEMENTS = 64_000
_TILE_PLANES = 16
_ROWS_AT_ONCE = 4
# The rows of the scratch. After the kept planes come those in which an argmax runs.
_LINES, _VALUES, _KEPT = range(3)
# The rows of the slots: each kept plane's source offset and last user; and where in those each tap's plane starts.
_HOLDS, _USED_BY, _OF_TAP = range(3)


class _Cut(NamedTuple):
    tile: tuple[int, ...]
    tiles: int
    nanoseconds: float  # for one channel
    windows: tuple[np.ndarray, ...]
    kept: int  # planes
    room: int  # for one of them


def interpolate(layout: Layout, source: tuple, sink: tuple, margins: tuple, ledgers: Ledgers | None = None) -> None:
    """With `ledgers`, the values are added to a tally instead of stored."""
    channels, competes = sink[4], sink[5] == tiles.ARGMAX
    cut, dtype = _cut(layout, ledgers is not None), layout.taps[0][1].dtype
    geometry = (layout.taps[:2], cut.windows, layout.column_stride, layout.shape, cut.tile, layout.transposed)
    cost = ((1 if competes or ledgers else channels) * cut.tiles, channels * cut.nanoseconds)
    members = crew_size(*cost)
    memory = reused_scratch((members, _KEPT + cut.kept + (2 * cut.tile[0] if competes else 2), cut.room), dtype)
    slots = np.empty((members, 16, cut.kept), np.int64)  # far enough apart not to share a cache line
    ledger = ledgers and ledgers.new(members, cut.tile[1] * cut.tile[2])
    share_out(_interpolate, *cost, members, (source, *geometry, sink, margins, memory, slots, ledger))


@functools.lru_cache(maxsize=16)
def _cut(layout: Layout, single_planes: bool) -> _Cut:
    shape, (offsets, weights, counts) = layout.shape, layout.taps[2]
    kept, stride = layout.taps[0][0].shape[1], max(layout.column_stride, 1)
    shrinkage = max(1.0, abs(offsets[-1, 0] - offsets[0, 0]) / stride / shape[2])
    budget = min(_TRANSPOSED_PLANE_ELEMENTS if layout.transposed else _PLANE_ELEMENTS, _KEPT_ELEMENTS / kept)
    least_rows = tiles.even_cut(shape[1], 160) if layout.transposed else _ROWS_AT_ONCE
    blocks = -(-shape[2] // WIDTH)
    columns = min(shape[2], WIDTH * tiles.even_cut(blocks, int(budget / shrinkage / least_rows / WIDTH)))
    rows = min(shape[1], max(least_rows, int(budget / shrinkage / columns) // _ROWS_AT_ONCE * _ROWS_AT_ONCE))
    tile = (1 if single_planes else tiles.even_cut(shape[0], _TILE_PLANES), rows, columns)

    most = blocks * WIDTH * offsets.shape[1]
    spans, ends = np.empty((-(-shape[2] // columns), 2), np.int64), np.empty(blocks + 1, np.int64)
    lanes, shares = np.empty((most, WIDTH), np.int32), np.empty((most, WIDTH), weights.dtype)
    windows = (spans, ends, np.empty(most, np.int64), lanes, shares)
    widest = _find_windows(offsets, weights, counts, stride, columns, windows, np.empty(WIDTH, np.int64))
    room = with_room((rows + _ROWS_AT_ONCE) * max(_whole_lanes.py_func(widest), columns))
    nanoseconds = math.prod(shape) * (0.15 + 0.1 * shrinkage * layout.taps[1][0].shape[1])
    return _Cut(tile, tiles.tile_count(shape, tile), nanoseconds, windows, kept, room)


@kernel
def _find_windows(
    offsets: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray,
    stride: int,
    columns: int,
    windows: tuple,
    taken: np.ndarray,
) -> int:
    """State the columns' taps as windows of eight neighbours, since shuffling those is far faster than gathering.

    `spans` gets the first offset and the length of the lines that each tile of `columns` reads; the longest is
    returned. Each block of eight columns sums the windows from `ends[block]` to `ends[block + 1]`. A window has a start
    in the line, and for each column a lane and a weight.
    """
    keep_compact()
    spans, ends, starts, lanes, shares = windows
    ends[0] = window = widest = 0
    for first in range(0, len(counts), columns):
        stop, low, high = min(first + columns, len(counts)), 1 << 62, -(1 << 62)
        for column in range(first, stop):
            for tap in range(max(counts[column], 1)):
                low, high = min(low, offsets[column, tap]), max(high, offsets[column, tap])
        spans[first // columns, 0], spans[first // columns, 1] = low, (high - low) // stride + 1
        widest = max(widest, (high - low) // stride + 1)
        for block in range(first, stop, WIDTH):
            size = min(WIDTH, stop - block)
            for k in range(size):
                taken[k] = 0
            while True:
                lowest = high + 1
                for k in range(size):
                    if taken[k] < counts[block + k]:
                        lowest = min(lowest, offsets[block + k, taken[k]])
                if lowest > high:
                    break
                starts[window] = (lowest - low) // stride
                for k in range(WIDTH):
                    lanes[window, k] = shares[window, k] = 0
                    if k < size and taken[k] < counts[block + k]:
                        lane = (offsets[block + k, taken[k]] - lowest) // stride
                        if lane < WIDTH:
                            lanes[window, k], shares[window, k] = lane, weights[block + k, taken[k]]
                            taken[k] += 1
                window += 1
            ends[block // WIDTH + 1] = window
    return widest


@shared_kernel
def _interpolate(
    first_task: int,
    stop_task: int,
    member: int,
    source: tuple,
    taps: tuple,
    windows: tuple,
    column_stride: int,
    shape: tuple,
    tile: tuple,
    transposed: bool,
    sink: tuple,
    margins: tuple,
    memory: np.ndarray,
    all_slots: np.ndarray,
    ledger: tuple | None,
) -> None:
    keep_compact()
    (voxels, source_start, source_channel_stride), scratch, slots = source, memory[member], all_slots[member]
    kept, running, zero = scratch[_KEPT:].reshape(-1), scratch[_KEPT + slots.shape[1] :], np.int64(0)
    channels_per_task = sink[4] if sink[5] == tiles.ARGMAX or ledger is not None else 1
    for task in range(first_task, stop_task):
        first_channel, first, size = tiles.tile_of(task, shape, tile)
        sides = tiles.as_stored((np.int64(1), size[1], size[2]), transposed)
        for channel in range(first_channel, first_channel + channels_per_task):
            start = source_start + (channel if ledger is None else ledger[0][channel]) * source_channel_stride
            reading = (voxels, start, source_channel_stride, column_stride)
            for slot in range(slots.shape[1]):
                slots[_HOLDS, slot], slots[_USED_BY, slot] = 1 << 62, -1
            for i in range(first[0], first[0] + size[0]):
                _keep_planes_for(i, reading, taps, windows, (first, size, tile), scratch, slots)
                blend = _blend_of(i, taps[0], size, scratch, kept, slots, transposed or ledger is not None)
                corner = tiles.as_stored((i, first[1], first[2]), transposed)
                if ledger is None:
                    row = 2 * (i - first[0]) * (channels_per_task > 1)
                    tiles.deliver(sink, channel, corner, sides, blend, (running[row], running[row + 1]), transposed)
                    tiles.fill_margins(margins, sink[1:4], channel, corner, sides)
                else:
                    if transposed:
                        tiles.transpose(scratch[_LINES], zero, (zero, size[1], zero), blend[0], size[1], size[2])
                    values = scratch[_LINES] if transposed else blend[0]
                    add_tile(sink, ledger, member, channel, corner, sides, values, values[:0])


@inlined
def _keep_planes_for(
    i: int, reading: tuple, taps: tuple, windows: tuple, box: tuple, scratch: np.ndarray, slots: np.ndarray
) -> None:
    """Resample the source planes that output plane `i` needs and that are not kept, and note where each tap's is."""
    (voxels, start, channel_stride, column_stride), (first, size, tile), (offsets, _, counts) = reading, box, taps[0]
    low, length = windows[0][first[2] // tile[2], 0], windows[0][first[2] // tile[2], 1]
    band, lines = slice(first[1], first[1] + size[1]), scratch[_LINES]
    for tap in range(counts[i]):
        slots[_OF_TAP, tap] = _claim(slots, offsets[i, tap], i) * scratch.shape[1]
    for tap in range(counts[i]):
        if slots[_OF_TAP, tap] < 0:
            slot = _claim_oldest(slots, offsets[i, tap], i)
            slots[_OF_TAP, tap] = slot * scratch.shape[1]
            following = _next_to_read(taps[0], i, first[0] + size[0], slots, channel_stride + offsets[first[0], 0])
            line = (start + low + offsets[i, tap], length, column_stride, following - offsets[i, tap])
            _blend_lines(lines, voxels, line, (taps[1][0][band], taps[1][1][band], taps[1][2][band]))
            _blend_columns(scratch[_KEPT + slot], lines, _whole_lanes(length), first[2], size, windows)


@inlined
def _blend_of(
    i: int, taps: tuple, size: tuple, scratch: np.ndarray, kept: np.ndarray, slots: np.ndarray, at_once: bool
) -> tuple:
    """Output plane `i`. A blend of two kept planes is left to whoever reads it, unless it is needed `at_once`."""
    (_, weights, counts), places, zero = taps, slots[_OF_TAP], np.int64(0)
    if counts[i] == 1 and weights[i, 0] == 1:
        return tiles.unblended(kept[places[0] :])
    if counts[i] == 2 and weights[i, 1] and not at_once:
        return kept[places[0] :], kept[places[1] :], weights[i, 0], weights[i, 1]
    line = (zero, size[1] * size[2], np.int64(1), zero)
    _blend_lines(scratch[_VALUES], kept, line, (slots[_OF_TAP:], weights[i : i + 1], counts[i : i + 1]))
    return tiles.unblended(scratch[_VALUES])


@inlined
def _claim(slots: np.ndarray, offset: int, user: int) -> int:
    """The slot that holds the source plane at `offset`, or -1."""
    for slot in range(slots.shape[1]):
        if slots[_HOLDS, slot] == offset:
            slots[_USED_BY, slot] = user
            return slot
    return -1


@inlined
def _claim_oldest(slots: np.ndarray, offset: int, user: int) -> int:
    oldest = 0
    for slot in range(slots.shape[1]):
        oldest = slot if slots[_USED_BY, slot] < slots[_USED_BY, oldest] else oldest
    slots[_HOLDS, oldest], slots[_USED_BY, oldest] = offset, user
    return oldest


@inlined
def _next_to_read(taps: tuple, i: int, stop: int, slots: np.ndarray, otherwise: int) -> int:
    """The offset of the next source plane that output planes `i` to `stop` need and that is not kept."""
    offsets, _, counts = taps
    for later in range(i, stop):
        for tap in range(counts[later]):
            is_kept = False
            for slot in range(slots.shape[1]):
                is_kept |= slots[_HOLDS, slot] == offsets[later, tap]
            if not is_kept:
                return offsets[later, tap]
    return otherwise


@inlined
def _whole_lanes(length: int) -> int:
    return (length + WIDTH - 1) // WIDTH * WIDTH


@routine
def _blend_lines(target: np.ndarray, source: np.ndarray, line: tuple, taps: tuple) -> None:
    """Each row of `taps` blends lines of `source` into one of `target`, in whole lanes.

    `line` is where offsets count from, the lines' length and stride, and the distance to the plane to be read next.
    """
    (start, length, stride, following), (offsets, weights, counts), kind = line, taps, target.dtype.type
    pitch, lead = _whole_lanes(length), tiles.rows_of_lead(len(counts), length * source.itemsize)
    for j in range(len(counts)):
        to, count, ahead = j * pitch, read(counts, j), tiles.distance_ahead(offsets, j, lead, following)
        first, tap = j * offsets.shape[1], 0
        while tap < count:
            a, weight_a = start + read(offsets, first + tap), read(weights, first + tap)
            other = first + min(tap + 1, count - 1)
            b, weight_b = start + read(offsets, other), read(weights, other)
            if stride != 1 or max(a, b) + pitch > len(source):
                _add_scaled(target[to : to + length], source, a, stride, weight_a, tap > 0)
                tap += 1
            elif tap + 1 == count:
                for k in range(0, pitch, WIDTH):
                    prefetch(source, a + k + ahead)
                    total = load(target, to + k) if tap else spread(kind(0))
                    save(target, to + k, multiply_add(weight_a, converted(load(source, a + k), kind), total))
                tap += 1
            else:
                for k in range(0, pitch, WIDTH):
                    prefetch(source, a + k + ahead)
                    prefetch(source, b + k + ahead)
                    total = load(target, to + k) if tap else spread(kind(0))
                    total = multiply_add(weight_a, converted(load(source, a + k), kind), total)
                    save(target, to + k, multiply_add(weight_b, converted(load(source, b + k), kind), total))
                tap += 2


@routine
def _add_scaled(target: np.ndarray, source: np.ndarray, start: int, stride: int, weight: float, adds: bool) -> None:
    """For a line that is not contiguous, or too near the source's end for whole lanes."""
    for k in range(len(target)):
        total = read(target, k) if adds else target.dtype.type(0)
        write(target, k, multiply_add(weight, read(source, start + k * stride), total))


@inlined
def _plus_window(total: Any, lines: np.ndarray, start: int, order: Any, shares: Any) -> Any:
    """A lane of weight 0 must not count, even if it is NaN."""
    return multiply_add(shares, where(shares != 0.0, permuted(load(lines, start), order), 0.0), total)


@routine
def _blend_columns(target: np.ndarray, lines: np.ndarray, length: int, first: int, size: tuple, windows: tuple) -> None:
    """Blocks go from last to first, so that what the last writes past a row's end is overwritten."""
    _, ends, starts, lanes, weights = windows
    _, rows, columns = size
    for row in range(0, rows, _ROWS_AT_ONCE):
        for k in range((columns - 1) // WIDTH * WIDTH, -1, -WIDTH):
            a = b = c = d = spread(target.dtype.type(0))
            block = (first + k) // WIDTH
            for window in range(read(ends, block), read(ends, block + 1)):
                start = row * length + read(starts, window)
                order, shares = load(lanes, window * WIDTH), load(weights, window * WIDTH)
                a = _plus_window(a, lines, start, order, shares)
                b = _plus_window(b, lines, start + length, order, shares)
                c = _plus_window(c, lines, start + 2 * length, order, shares)
                d = _plus_window(d, lines, start + 3 * length, order, shares)
            to = row * columns + k
            save(target, to, a)
            save(target, to + columns, b)
            save(target, to + 2 * columns, c)
            save(target, to + 3 * columns, d)
