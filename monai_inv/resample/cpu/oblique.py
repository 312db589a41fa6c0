"""Rotated, sheared and deformed plans. Coordinates exist for one small tile at a time, and serve all its channels."""

import math

import numpy as np

from monai_inv.resample.cpu import taps, tiles
from monai_inv.resample.cpu.access import eight, gather, load, read, save
from monai_inv.resample.cpu.cells import trilinear
from monai_inv.resample.cpu.crews import shared_kernel
from monai_inv.resample.cpu.elements import new_scratch, with_room
from monai_inv.resample.cpu.finding import RUNNING, SHARE, VALUES, cells_of, fetch, find_cells, new_cells, reading_of
from monai_inv.resample.cpu.jit import inlined, routine
from monai_inv.resample.cpu.labels import CORNERS, comparable, corners_of, heaviest, new_corners
from monai_inv.resample.cpu.lanes import WIDTH, any_of, multiply_add, where
from monai_inv.resample.cpu.locating import SEEN, locate_tile
from monai_inv.resample.cpu.stages import pack
from monai_inv.resample.cpu.tables import sampling
from monai_inv.resample.cpu.tallying import Ledgers, add_tile
from monai_inv.resample.cpu.threads import crew_size, share_out
from monai_inv.resample.plan import Plan

_TILE_VOXELS = 2048
_TILE_ROW = 32


def resample(
    plan: Plan,
    source: tuple,
    strides: tuple[int, ...],
    sink: tuple,
    fill: np.ndarray,
    picks: bool,
    ledgers: Ledgers | None = None,
) -> None:
    """`fill` has the type of the source if the plan `picks` voxels, and otherwise the type to compute in.

    With `ledgers`, the values are added to a tally instead of stored.
    """
    tile = _tile_for(plan.shape)
    geometry = (*pack(plan.stages), plan.shape, tile, sampling(plan))
    room = with_room(math.prod(tile))
    # A cell cannot straddle the seam of a tiling, so that too takes a table of taps.
    by_taps = plan.mode in ("cubic", "bicubic") or (plan.mode == "linear" and plan.edge == "wrap")
    each = 1.2 + 8 * (geometry[1] is not None) + sink[4] * (40 if by_taps else 5 if plan.mode == "label" else 1.6)
    cost = (tiles.tile_count(plan.shape, tile), math.prod(plan.shape) * each)
    members = crew_size(*cost)
    cells = new_cells(members, room, np.float32 if picks else fill.dtype)
    if picks:
        corners = new_corners(members, fill.dtype) if plan.mode == "label" else None
        picked = new_scratch((members, room), comparable(fill.dtype) if corners else fill.dtype)
        share_out(_pick, *cost, members, ((*source, strides), *geometry, sink[:5], fill, cells, picked, corners))
    else:
        shape = (members, 3, room, 4)
        table = (np.empty(shape, np.int64), np.empty(shape, fill.dtype)) if by_taps else None
        ledger = ledgers and ledgers.new(members, room)
        share_out(_interpolate, *cost, members, ((*source, strides), *geometry, sink, fill, cells, table, ledger))


def _tile_for(shape: tuple[int, ...]) -> tuple[int, ...]:
    columns = min(shape[2], _TILE_ROW * (2 if shape[0] == 1 else 1))
    rows = min(shape[1], _TILE_VOXELS // columns // min(shape[0], 4))
    return min(shape[0], _TILE_VOXELS // columns // rows), rows, columns


@inlined
def _corner(corner: int, steps: tuple, fractions: np.ndarray, i: int) -> tuple:
    """The offset from its cell and the linear weight of one of a point's 8 corners."""
    offset, weight = 0, 1.0
    for axis in range(3):
        far = (corner >> axis) & 1
        offset += far * steps[axis]
        weight *= fractions[axis, i] if far else 1 - fractions[axis, i]
    return offset, weight


@shared_kernel
def _interpolate(
    first_task: int,
    stop_task: int,
    member: int,
    view: tuple,
    stages: np.ndarray,
    tables: np.ndarray | None,
    shape: tuple,
    tile: tuple,
    sampled: tuple,
    sink: tuple,
    fill: np.ndarray,
    cells: tuple,
    tap_table: tuple | None,
    ledger: tuple | None,
) -> None:
    points, offsets, scratch = own = cells_of(cells, member)
    values, shares, running = scratch[VALUES], scratch[SHARE], (scratch[RUNNING], scratch[RUNNING + 1])
    source, lowest, _, steps = reading = reading_of(view, sampled)
    source_start, source_channel_stride = view[1], view[2]
    for task in range(first_task, stop_task):
        _, first, size = tiles.tile_of(task, shape, tile)
        count = size[0] * size[1] * size[2]
        if tap_table is not None:
            locate_tile(stages, tables, first, size, points)
            some_seen, all_seen = True, False
            _find_taps(points, count, sampled, view[3], (tap_table[0][member], tap_table[1][member]), shares)
        else:
            some_seen, all_seen = find_cells(stages, tables, first, size, sampled, reading, own)
        for channel in range(sink[4] if some_seen or ledger is None else 0):
            start = (channel if ledger is None else ledger[0][channel]) * source_channel_stride
            if tap_table is not None:
                _sample_taps(values, source, source_start + start, (tap_table[0][member], tap_table[1][member]), count)
            elif some_seen:
                following = source_channel_stride * (channel + 1 < sink[4])
                _sample_linear(source, (lowest + start, following), steps, offsets, scratch, count)
            if not all_seen:
                for i in range(0, count, WIDTH):
                    share = load(shares, i)
                    save(values, i, where(share > 0.0, load(values, i) * share, fill[channel]))
            if ledger is None:
                tiles.deliver(sink, channel, first, size, tiles.unblended(values), running, np.bool_(False))
            else:
                add_tile(sink, ledger, member, channel, first, size, values, shares)


@routine
def _sample_linear(
    source: np.ndarray, starts: tuple, steps: tuple, offsets: np.ndarray, scratch: np.ndarray, count: int
) -> None:
    """`starts` is this channel's offset, and the distance to the next one (0 for none), which is fetched meanwhile."""
    (start, following), values, undefined = starts, scratch[VALUES], False
    a, b, c = (1, 2, 0) if abs(steps[0]) == 1 else (0, 2, 1) if abs(steps[1]) == 1 else (0, 1, 2)
    ordered, along_a, along_b, along_c = (steps[a], steps[b], steps[c]), scratch[a], scratch[b], scratch[c]
    for i in range(0, count, WIDTH):
        cells = eight(offsets, i)
        if following:
            fetch(source, start + following, cells, ordered)
        fractions = (load(along_a, i), load(along_b, i), load(along_c, i))
        value = trilinear(source, start, cells, ordered, fractions, scratch.dtype.type)
        save(values, i, value)
        undefined |= any_of(value != value)
    # A NaN of weight 0 must not count, and an infinity must stay one.
    for i in range(count if undefined else 0):
        if values[i] != values[i]:
            total = 0.0
            for corner in range(8):
                offset, weight = _corner(corner, steps, scratch, i)
                total += weight * read(source, start + offsets[i] + offset) if weight else 0.0
            values[i] = total


@routine
def _find_taps(
    points: np.ndarray, count: int, sampled: tuple, strides: tuple, table: tuple, shares: np.ndarray
) -> None:
    (axes, mode, edge), (offsets, weights) = sampled, table
    for i in range(count):
        shares[i] = points[SEEN, i]
    for axis in range(3):
        for i in range(count):
            found = 0
            if points[SEEN, i]:
                found = taps.find_taps(points[axis, i], axes[axis], mode, edge, offsets[axis, i], weights[axis, i])
            for tap in range(4):
                offsets[axis, i, tap] = offsets[axis, i, tap] * strides[axis] if tap < found else 0
                weights[axis, i, tap] = weights[axis, i, tap] if tap < found else 0


@routine
def _sample_taps(values: np.ndarray, source: np.ndarray, start: int, table: tuple, count: int) -> None:
    offsets, weights = table
    kind = values.dtype.type
    for i in range(count):
        total = kind(0)
        for a in range(4):
            for b in range(4):
                weight = weights[0, i, a] * weights[1, i, b]
                if weight:
                    row, line = start + offsets[0, i, a] + offsets[1, i, b], kind(0)
                    for c in range(4):
                        if weights[2, i, c]:
                            line = multiply_add(weights[2, i, c], read(source, row + offsets[2, i, c]), line)
                    total = multiply_add(weight, line, total)
        values[i] = total


@shared_kernel
def _pick(
    first_task: int,
    stop_task: int,
    member: int,
    view: tuple,
    stages: np.ndarray,
    tables: np.ndarray | None,
    shape: tuple,
    tile: tuple,
    sampled: tuple,
    sink: tuple,
    fill: np.ndarray,
    all_cells: tuple,
    all_picked: np.ndarray,
    corners: tuple | None,
) -> None:
    """Nearest and label: each output voxel is one source voxel."""
    out, out_start, out_channel_stride, out_strides, channels = sink
    _, offsets, scratch = found = cells_of(all_cells, member)
    picked, shares, source_channel_stride = all_picked[member], scratch[SHARE], view[2]
    source, lowest, _, steps = reading = reading_of(view, sampled)
    for task in range(first_task, stop_task):
        _, first, size = tiles.tile_of(task, shape, tile)
        count = size[0] * size[1] * size[2]
        all_seen = find_cells(stages, tables, first, size, sampled, reading, found)[1]
        for channel in range(channels):
            start, unseen = lowest + channel * source_channel_stride, read(fill, channel)
            for i in range(0, count, WIDTH):
                cells = eight(offsets, i)
                if channel + 1 < channels:
                    fetch(source, start + source_channel_stride, cells, steps)
                if corners is None:
                    save(picked, i, gather(source, start, cells))
                else:
                    own = corners_of(corners, member)
                    for corner in range(CORNERS):
                        apart = (corner >> 2) * steps[0] + ((corner >> 1) & 1) * steps[1] + (corner & 1) * steps[2]
                        save(own[0], corner * WIDTH, gather(source, start + apart, cells))
                    save(picked, i, heaviest(own, (load(scratch[0], i), load(scratch[1], i), load(scratch[2], i))))
            for i in range(0, 0 if all_seen else count, WIDTH):
                save(picked, i, where(load(shares, i) >= 0.5, load(picked, i), unseen))
            to = out_start + channel * out_channel_stride + tiles.offset_of(first, out_strides)
            tiles.store(out, to, out_strides, tiles.unblended(picked), size)
