"""Tiles: how a box is cut into them, how far ahead they are fetched, and what becomes of its values."""

from typing import Any

import numpy as np

from monai_inv.resample.cpu.access import load, prefetch, read, save, transpose_block, write
from monai_inv.resample.cpu.jit import at, inlined, routine
from monai_inv.resample.cpu.lanes import WIDTH, converted, lane, multiply_add, spread, where

VALUES, THRESHOLD, ARGMAX = range(3)
_LEAD_BYTES = 12_000


def tile_count(shape: tuple[int, ...], tile: tuple[int, ...]) -> int:
    return -(-shape[0] // tile[0]) * -(-shape[1] // tile[1]) * -(-shape[2] // tile[2])


def even_cut(length: int, limit: int) -> int:
    """The size, at most `limit`, that cuts `length` into the fewest and most equal parts."""
    return -(-length // -(-length // max(limit, 1)))


@inlined
def tile_of(task: int, shape: tuple, tile: tuple) -> tuple:
    """Tasks count tiles in C order, and then start again. Returns how often they have, a first voxel and a size."""
    rest, k = _quotient_and_start(task, shape[2], tile[2])
    rest, j = _quotient_and_start(rest, shape[1], tile[1])
    rest, i = _quotient_and_start(rest, shape[0], tile[0])
    return rest, (i, j, k), (min(tile[0], shape[0] - i), min(tile[1], shape[1] - j), min(tile[2], shape[2] - k))


@inlined
def _quotient_and_start(task: int, length: int, size: int) -> tuple:
    parts = (length + size - 1) // size
    return task // parts, task % parts * size


@inlined
def offset_of(index: tuple, strides: tuple) -> int:
    return index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2]


@inlined
def as_stored(axes: tuple, transposed: bool) -> tuple:
    return (axes[0], axes[2], axes[1]) if transposed else axes


@inlined
def rows_of_lead(rows: int, row_bytes: int) -> int:
    """How many rows ahead to fetch. The processor's own prefetching cannot follow a tile from row to row."""
    return min(rows, _LEAD_BYTES // row_bytes + 2)


@inlined
def distance_ahead(offsets: np.ndarray, row: int, lead: int, following: int) -> int:
    """From a row's first tap to that of the row `lead` further on, which may be in the `following` plane."""
    rows, taps = offsets.shape
    wraps = row + lead >= rows
    return read(offsets, (row + lead - rows * wraps) * taps) + following * wraps - read(offsets, row * taps)


@inlined
def unblended(values: np.ndarray) -> tuple:
    """A tile's values are handed on as a blend: two arrays and their weights. So the last blend needs no pass."""
    weight = values.dtype.type(1) * np.float32(1)  # a float, also for integers
    return values, values, weight, weight - weight


@inlined
def _lanes_of(blend: tuple, i: int) -> Any:
    a, b, weight_a, weight_b = blend
    if not weight_b:
        return load(a, i)
    near, far = converted(load(a, i), type(weight_a)), converted(load(b, i), type(weight_b))
    return converted(multiply_add(weight_b, far, weight_a * near), a.dtype.type)


@routine
def store(out: np.ndarray, start: int, strides: tuple, blend: tuple, size: tuple) -> None:
    """Write a tile of `size`, held in C order with room for whole lanes, to `out`, whose last stride is 1."""
    planes, rows, columns = size
    if strides[1] == columns:
        rows, columns = 1, rows * columns
    for i in range(planes):
        for j in range(rows):
            to, first = start + i * strides[0] + j * strides[1], (i * rows + j) * columns
            if columns < WIDTH:
                values = _lanes_of(blend, first)
                for k in range(columns):
                    write(out, to + k, lane(values, k))
                continue
            for column in range(0, columns, WIDTH):
                k = min(column, columns - WIDTH)  # the last lanes overlap those before them
                prefetch(out, to + k + planes * strides[0])
                save(out, to + k, _lanes_of(blend, first + k))


@routine
def fill_margins(margins: tuple, place: tuple, channel: int, first: tuple, size: tuple) -> None:
    """Fill from a tile that lies at the edge of the tiles' box out to the edge of the output.

    Doing so now is several times faster than later, when the new pages have left the cache. `margins` holds the
    output's bits, the fill's for each channel (or none), the box's shape, and the widths before and after it.
    `place` holds the box's offset, the channel stride and the strides.
    """
    out, fill, shape, before, after = margins
    if channel >= len(fill):
        return
    low0, high0 = _with_margins(first[0], size[0], shape[0], before[0], after[0])
    low1, high1 = _with_margins(first[1], size[1], shape[1], before[1], after[1])
    low2, high2 = _with_margins(first[2], size[2], shape[2], before[2], after[2])
    if (high0 - low0) * (high1 - low1) * (high2 - low2) == size[0] * size[1] * size[2]:
        return
    start, channel_stride, strides = place
    value = fill[channel]
    for i in range(low0, high0):
        for j in range(low1, high1):
            row = start + channel * channel_stride + i * strides[0] + j * strides[1]
            crosses_tile = (0 <= i - first[0] < size[0]) & (0 <= j - first[1] < size[1])
            for k in range(row + low2, row + (first[2] if crosses_tile else high2)):
                out[at(k)] = value
            for k in range(row + first[2] + size[2], row + (high2 if crosses_tile else 0)):
                out[at(k)] = value


@inlined
def _with_margins(first: int, size: int, length: int, before: int, after: int) -> tuple:
    return first - before * (first == 0), first + size + after * (first + size == length)


@routine
def transpose(target: np.ndarray, to: int, strides: tuple, values: np.ndarray, rows: int, columns: int) -> None:
    """Write the columns of contiguous `values` as the rows of a plane of `target`."""
    if rows < WIDTH or columns < WIDTH:
        for j in range(rows):
            for k in range(columns):
                write(target, to + k * strides[1] + j, read(values, j * columns + k))
        return
    for column in range(0, columns, WIDTH):
        k = min(column, columns - WIDTH)  # the last block overlaps the one before it
        for row in range(0, rows, WIDTH):
            j = min(row, rows - WIDTH)
            for line in range(k, k + WIDTH if strides[0] and not row & WIDTH else 0):
                prefetch(target, to + strides[0] + line * strides[1] + j)
            transpose_block(target, to + k * strides[1] + j, strides[1], values, j * columns + k, columns)


@routine
def keep_best(best: np.ndarray, winner: np.ndarray, blend: tuple, count: int, channel: int) -> None:
    """One channel's turn in an argmax."""
    for i in range(0, count, WIDTH):
        value, leader = _lanes_of(blend, i), load(best, i)
        holds = ((value <= leader) | (leader != leader)) & (channel > 0)  # the first NaN wins, as in torch
        # Adding 0 keeps the compiler from making these masked stores, which are slow on AMD processors.
        save(best, i, where(holds, leader, value) + 0.0)
        save(winner, i, where(holds, load(winner, i), channel) + 0.0)


@routine
def deliver(sink: tuple, channel: int, first: tuple, size: tuple, blend: tuple, running: tuple, turns: bool) -> None:
    """Hand one channel of a tile to the output. If it `turns`, it is one plane that is held transposed, unblended.

    `running` is two arrays, in which an argmax keeps its best value and class.
    """
    out, start, channel_stride, strides, channels, reduction, level = sink
    count = size[0] * size[1] * size[2]
    if reduction == THRESHOLD:
        for i in range(0, count, WIDTH):
            save(running[1], i, where(_lanes_of(blend, i) >= level, spread(running[1].dtype.type(1)), 0))
    elif reduction == ARGMAX:
        keep_best(running[0], running[1], blend, count, channel)
        if channel < channels - 1:
            return
        channel = 0
    blend = blend if reduction == VALUES else unblended(running[1])
    start += channel * channel_stride + offset_of(first, strides)
    if turns:
        transpose(out, start, strides, blend[0], size[2], size[1])
    else:
        store(out, start, strides, blend, size)
