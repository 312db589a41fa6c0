"""Axis-aligned plans that pick whole voxels: crops, pads, flips, transpositions and nearest. Bits are moved."""

import functools
import math

import numpy as np

from monai_inv.resample.cpu import tiles
from monai_inv.resample.cpu.access import (
    CHUNK_BYTES,
    copy_run,
    eight,
    gather,
    prefetch,
    read,
    reverse_chunk,
    save,
    write,
)
from monai_inv.resample.cpu.crews import shared_kernel
from monai_inv.resample.cpu.jit import keep_compact, routine
from monai_inv.resample.cpu.lanes import WIDTH
from monai_inv.resample.cpu.layout import Layout
from monai_inv.resample.cpu.threads import crew_size, share_out

_TILE_BYTES = 2**17
_TRANSPOSED_PLANE_BYTES = 2**16
_TRANSPOSED_ROW_BYTES = 640
_WIDE_GAP_BYTES = 256


def copy(layout: Layout, source: tuple, sink: tuple, margins: tuple) -> None:
    bits, channels = source[0], sink[4]
    tile, tasks, nanoseconds = _cut(layout, bits.itemsize)
    geometry = (layout.taps, layout.step, layout.shape, tile, layout.transposed)
    cost = (channels * tasks, channels * nanoseconds)
    members = crew_size(*cost)
    staging = np.empty((members, tile[1] * tile[2] * layout.transposed), bits.dtype)
    share_out(_copy, *cost, members, (source, *geometry, sink[:4], margins, staging))


@functools.lru_cache(maxsize=16)
def _cut(layout: Layout, itemsize: int) -> tuple[tuple[int, ...], int, float]:
    """A tile's size; and for one channel, the number of tiles and their time."""
    shape = layout.shape
    if layout.transposed:
        rows = tiles.even_cut(shape[1], min(_TRANSPOSED_ROW_BYTES // itemsize, 256))
        columns = tiles.even_cut(shape[2], _TRANSPOSED_PLANE_BYTES // itemsize // rows)
        planes = tiles.even_cut(shape[0], 16)
    else:
        columns = tiles.even_cut(shape[2], _TILE_BYTES // itemsize)
        rows = tiles.even_cut(shape[1], _TILE_BYTES // itemsize // columns)
        planes = tiles.even_cut(shape[0], _TILE_BYTES // itemsize // columns // rows)
    each = (0.04 * itemsize if layout.step else 0.3) + 0.2 * layout.transposed
    return (planes, rows, columns), tiles.tile_count(shape, (planes, rows, columns)), each * math.prod(shape)


@shared_kernel
def _copy(
    first_task: int,
    stop_task: int,
    member: int,
    source: tuple,
    taps: tuple,
    step: int,
    shape: tuple,
    tile: tuple,
    transposed: bool,
    sink: tuple,
    margins: tuple,
    staging: np.ndarray,
) -> None:
    keep_compact()
    plane = staging[member]
    (bits, source_start, source_channel_stride), (out, out_start, out_channel_stride, strides) = source, sink
    for task in range(first_task, stop_task):
        channel, first, size = tiles.tile_of(task, shape, tile)
        rows, columns = taps[1][0][first[1] : first[1] + size[1]], taps[2][0][first[2] : first[2] + size[2]]
        corner, sides = tiles.as_stored(first, transposed), tiles.as_stored(size, transposed)
        to, planes = out_start + channel * out_channel_stride + tiles.offset_of(corner, strides), taps[0][0]
        for i in range(first[0], first[0] + size[0]):
            start = source_start + channel * source_channel_stride + planes[i, 0]
            starts = (start, planes[min(i + 1, shape[0] - 1), 0] - planes[i, 0])
            if transposed:
                copy_rows(plane, np.int64(0), size[2], bits, starts, rows, columns, step)
                tiles.transpose(out, to, strides, plane, size[1], size[2])
            else:
                copy_rows(out, to, strides[1], bits, starts, rows, columns, step)
            to += strides[0]
        tiles.fill_margins(margins, sink[1:], channel, corner, sides)


@routine
def copy_rows(
    target: np.ndarray,
    to: int,
    stride: int,
    source: np.ndarray,
    starts: tuple,
    rows: np.ndarray,
    columns: np.ndarray,
    step: int,
) -> None:
    """One plane, by the first taps of `rows` and `columns`. `starts` is its offset and the distance to the next."""
    count, chunk = len(columns), CHUNK_BYTES // source.itemsize
    is_one_run = step == 1 and stride == count
    for j in range(len(rows) if is_one_run else 0):
        is_one_run &= rows[j, 0] == rows[0, 0] + j * count
    if is_one_run:
        copy_run(target, to, source, starts[0] + rows[0, 0] + columns[0, 0], len(rows) * count)
        return
    lead = tiles.rows_of_lead(len(rows), count * source.itemsize)
    # Between rows that lie close together, the processor fetches ahead by itself.
    are_far_apart = (abs(rows[-1, 0] - rows[0, 0]) // len(rows) - count) * source.itemsize > _WIDE_GAP_BYTES
    for j in range(len(rows)):
        row, ahead = starts[0] + rows[j, 0], tiles.distance_ahead(rows, j, lead, starts[1])
        first = row + columns[0, 0]
        if step == 1:
            for k in range(0, count if are_far_apart else 0, 2 * chunk):
                prefetch(source, first + k + ahead)
            copy_run(target, to, source, first, count)
        elif count >= chunk and step == -1:
            for column in range(0, count, chunk):
                k = min(column, count - chunk)
                prefetch(source, first - k - chunk + 1 + ahead)
                reverse_chunk(target, to + k, source, first - k - chunk + 1)
        elif j and rows[j, 0] == rows[j - 1, 0]:  # copying is faster than gathering again
            copy_run(target, to, target, to - stride, count)
        elif count >= WIDTH:
            for column in range(0, count, WIDTH):
                k = min(column, count - WIDTH)
                prefetch(source, row + read(columns, k) + ahead)
                save(target, to + k, gather(source, row, eight(columns, k)))
        else:
            for k in range(count):
                write(target, to + k, read(source, row + read(columns, k)))
        to += stride
