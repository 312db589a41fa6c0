"""Axis-aligned plans in label mode. Each corner of the cells is a nearest resampling, which is made plane by plane."""

import functools
import math

import numpy as np

from monai_inv.resample.cpu import tiles
from monai_inv.resample.cpu.access import load, save
from monai_inv.resample.cpu.copying import copy_rows
from monai_inv.resample.cpu.crews import shared_kernel
from monai_inv.resample.cpu.elements import BITS
from monai_inv.resample.cpu.jit import keep_compact, routine
from monai_inv.resample.cpu.labels import CORNERS, comparable, corners_of, heaviest, new_corners
from monai_inv.resample.cpu.lanes import WIDTH
from monai_inv.resample.cpu.layout import Layout
from monai_inv.resample.cpu.threads import crew_size, share_out

_PLANE_ELEMENTS = 4096
_TILE_PLANES = 32


def choose_labels(layout: Layout, source: tuple, sink: tuple, margins: tuple) -> None:
    """`source` and `sink` hold values, not bits."""
    shape, channels, dtype = layout.shape, sink[4], source[0].dtype
    columns = tiles.even_cut(shape[2], _PLANE_ELEMENTS // (min(shape[1], 64) if layout.transposed else 8))
    tile = (tiles.even_cut(shape[0], _TILE_PLANES), tiles.even_cut(shape[1], _PLANE_ELEMENTS // columns), columns)
    geometry, room = (_cells(layout), shape, tile, layout.transposed), tile[1] * tile[2] + WIDTH
    bits = BITS[dtype.itemsize]
    cost = (channels * tiles.tile_count(shape, tile), channels * math.prod(shape) * 2.0)
    members = crew_size(*cost)
    planes, chosen = np.empty((members, CORNERS, room), dtype), np.empty((members, room), comparable(dtype))
    scratch = (planes, planes.view(bits), chosen, new_corners(members, dtype))
    share_out(_choose, *cost, members, (source[0].view(bits), *source[1:], *geometry, sink[:4], margins, scratch))


@functools.lru_cache(maxsize=16)
def _cells(layout: Layout) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """For each axis, the offsets of each cell's near and far side, and the far side's weight."""
    cells = []
    for offsets, weights, _ in layout.taps:
        far_first = offsets[:, 0] > offsets[:, 1]
        fractions = np.zeros(len(offsets) + WIDTH, np.float32)
        fractions[: len(offsets)] = np.where(far_first, weights[:, 0], weights[:, 1])
        cells.append((np.sort(offsets).T[:, :, None].copy(), fractions))
    return tuple(cells)


@shared_kernel
def _choose(
    first_task: int,
    stop_task: int,
    member: int,
    bits: np.ndarray,
    source_start: int,
    source_channel_stride: int,
    cells: tuple,
    shape: tuple,
    tile: tuple,
    transposed: bool,
    sink: tuple,
    margins: tuple,
    scratch: tuple,
) -> None:
    """Each half of `planes` holds the four corners that lie in one source plane."""
    keep_compact()
    planes, plane_bits, chosen = scratch[0][member], scratch[1][member], scratch[2][member]
    corners = corners_of(scratch[3], member)
    (out, out_start, out_channel_stride, strides), zero = sink, np.int64(0)
    for task in range(first_task, stop_task):
        channel, first, size = tiles.tile_of(task, shape, tile)
        band, strip = slice(first[1], first[1] + size[1]), slice(first[2], first[2] + size[2])
        start, held = source_start + channel * source_channel_stride, (1 << 62, 1 << 62)
        sides = tiles.as_stored((np.int64(1), size[1], size[2]), transposed)
        for i in range(first[0], first[0] + size[0]):
            near, far, fraction = cells[0][0][0, i, 0], cells[0][0][1, i, 0], cells[0][1][i]
            if near == held[1] or far == held[0]:
                near, far, fraction = far, near, np.float32(1) - fraction
            for corner in range(CORNERS):
                plane = far if corner >> 2 else near
                if plane != held[corner >> 2]:
                    rows, columns = cells[1][0][(corner >> 1) & 1][band], cells[2][0][corner & 1][strip]
                    copy_rows(plane_bits[corner], zero, size[2], bits, (start + plane, zero), rows, columns, zero)
            held = (near, far)
            _choose_in_plane(chosen, planes, fraction, cells[1][1][band], cells[2][1][first[2] :], size[2], corners)
            corner = tiles.as_stored((i, first[1], first[2]), transposed)
            to = out_start + channel * out_channel_stride + tiles.offset_of(corner, strides)
            if transposed:
                tiles.transpose(out, to, strides, chosen, size[1], size[2])
            else:
                tiles.store(out, to, strides, tiles.unblended(chosen), sides)
            tiles.fill_margins(margins, sink[1:], channel, corner, sides)


@routine
def _choose_in_plane(
    chosen: np.ndarray,
    planes: np.ndarray,
    fraction: float,
    by_row: np.ndarray,
    by_column: np.ndarray,
    columns: int,
    corners: tuple,
) -> None:
    for j in range(len(by_row)):
        for k in range(0, columns, WIDTH):  # the next row overwrites whatever runs past this one's end
            for corner in range(CORNERS):
                save(corners[0], corner * WIDTH, load(planes, corner * planes.shape[1] + j * columns + k))
            save(chosen, j * columns + k, heaviest(corners, (fraction, by_row[j], load(by_column, k))))
