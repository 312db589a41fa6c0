"""From a plan to the launches that execute it, each with its packed plan: see `header`."""

import functools
import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from monai_inv.geometry.matrices import Shape
from monai_inv.resample.cpu import stages
from monai_inv.resample.cpu.taps import MODE_CODES, PADDING_CODES, TAP_COUNTS
from monai_inv.resample.gpu import header, tables
from monai_inv.resample.plan import Plan


class Kernel(IntEnum):
    GATHER, INTERPOLATE, INTERPOLATE_PAIRS, SCATTER, ACCUMULATE = range(5)


# The elements of one program, and its warps.
BLOCK_SIZES = {
    Kernel.GATHER: (512, 4),
    Kernel.INTERPOLATE: (256, 4),
    Kernel.INTERPOLATE_PAIRS: (256, 8),
    Kernel.SCATTER: (256, 8),
    Kernel.ACCUMULATE: (512, 4),
}
# An element of the paired kernel costs about as many instructions as this many single voxels.
_MIN_PAIRING_GAIN = 1.8
# Fixed point keeps coordinates to about 1e-7 voxels within these limits: on an index, on a coordinate, and on the sum
# of a matrix row that multiplies float32 remainders.
_MAX_FIXED_INDEX, _MAX_FIXED_COORDINATE, _MAX_FIXED_GAIN = 2**14, 2**22, 8


class Request(NamedTuple):
    """All that a packed plan depends on.

    Attributes:
        kernel: GATHER, INTERPOLATE or ACCUMULATE; or SCATTER, for the adjoint of `plan` onto a contiguous source.
        strides: those of the source, with its channel axis.
        is_float64: whether to compute in float64 rather than float32.
        reduction: `header.VALUES`, `header.ARGMAX` or `header.MASK`.
        is_alternative: the plan shares another's launch, and so must be packed for exactly `kernel`.
    """

    kernel: Kernel
    plan: Plan
    channel_count: int
    strides: tuple[int, ...]
    is_float64: bool = False
    reduction: int = header.VALUES.value
    threshold: float = 0.0
    is_nearest_for_labels: bool = False
    is_alternative: bool = False
    flags: int = 0
    channel_order: tuple[int, ...] = ()

    @property
    def dtype(self) -> type:
        return np.float64 if self.is_float64 else np.float32


class Launch(NamedTuple):
    """A kernel's compile-time constants, its grid and the spatial shape of its output. Integers, as operators take."""

    kernel: int
    geometry: int
    span: int
    reduction: int
    is_float64: int
    has_int64_offsets: int
    grid_x: int
    grid_y: int
    grid_z: int
    depth: int
    height: int
    width: int


class _Source(NamedTuple):
    """The offset of the view in a channel, the channel stride, and the largest offset within the view."""

    start: int
    channel_stride: int
    max_offset: int


def pack_request(request: Request) -> list[tuple[Launch, np.ndarray]]:
    """The passes of `request`, in order. Only aligned plans with many taps have more than one."""
    plan = request.plan
    start, view_strides = plan.strided(request.strides[1:])
    max_offset = sum([(axis.length - 1) * abs(stride) for axis, stride in zip(plan.view, view_strides)])
    source = _Source(start, request.strides[0], max_offset)
    if plan.view_axes is None:
        passes = [_pack_oblique(request, source, view_strides)]
    elif request.kernel == Kernel.SCATTER:
        voxel_count = math.prod(plan.shape)
        maps = tables.transpose_axis_maps(plan, request.dtype)
        passes = _pack_tap_tables(request, _Source(0, voxel_count, voxel_count), maps)
    else:
        maps = tables.get_axis_maps(plan, view_strides, request.dtype)
        is_linear = plan.mode in ("nearest", "linear", "label") and not any(plan.blur)
        passes = [_pack_linear_tables(request, source, maps)] if is_linear else _pack_tap_tables(request, source, maps)
    if request.is_nearest_for_labels:
        ((launch, words),) = passes
        alternative = request._replace(kernel=Kernel(launch.kernel), plan=plan.nearest, is_alternative=True)
        ((other, other_words),) = pack_request(alternative._replace(is_nearest_for_labels=False))
        words[header.NEAREST_PLAN] = len(words)
        grid = {name: max(getattr(launch, name), getattr(other, name)) for name in ("grid_x", "grid_y", "grid_z")}
        passes = [(launch._replace(**grid), np.concatenate([words, other_words]))]
    return passes


def _pack_linear_tables(request: Request, source: _Source, maps: list[tables.AxisMap]) -> tuple[Launch, np.ndarray]:
    parts, span = [tables.build_linear_table(each, False) for each in maps], TAP_COUNTS[request.plan.mode]
    if request.kernel in (Kernel.INTERPOLATE, Kernel.INTERPOLATE_PAIRS):
        paired, span = [tables.build_linear_table(each, True) for each in maps[:2]], 2
        gain = parts[0].shape[1] * parts[1].shape[1] / (paired[0].shape[1] * paired[1].shape[1])
        if request.kernel == Kernel.INTERPOLATE_PAIRS or (gain >= _MIN_PAIRING_GAIN and not request.is_alternative):
            request, parts[:2] = request._replace(kernel=Kernel.INTERPOLATE_PAIRS), paired
    return _pack_aligned(request, source, maps, parts, span)


def _pack_tap_tables(request: Request, source: _Source, maps: list[tables.AxisMap]) -> list[tuple[Launch, np.ndarray]]:
    passes, all_maps = [], tables.split_into_passes(maps)
    for pass_maps in all_maps:
        reduction = request.reduction if pass_maps is all_maps[-1] else header.VALUES.value
        pass_request = request._replace(kernel=Kernel.INTERPOLATE, reduction=reduction)
        passes.append(_pack_aligned(pass_request, source, pass_maps, list(map(tables.build_tap_table, pass_maps)), 0))
        voxel_count = math.prod([len(each.indices) for each in pass_maps])
        source = _Source(0, voxel_count, voxel_count)
    return passes


def _pack_aligned(
    request: Request, source: _Source, maps: list[tables.AxisMap], parts: list[np.ndarray], span: int
) -> tuple[Launch, np.ndarray]:
    shape, row_counts = tuple([len(each.indices) for each in maps]), tuple([part.shape[1] for part in parts])
    # A warp runs along the output's last axis. If the source is contiguous along another, it covers both.
    fastest = min((2, 1, 0), key=lambda axis: abs(maps[axis].stride) if shape[axis] > 1 else math.inf)
    tile_order = (2, 2, 2, 2, 2, 1, 1, 1, 0) if fastest == 2 else (2, 2, 2, fastest, fastest, fastest, 2, fastest)
    launch, words = _pack(request, source, header.ALIGNED.value, span, shape, row_counts, tile_order, parts)
    words[header.TAP_COUNT.value : header.TAP_COUNT.value + 3] = [each.indices.shape[1] for each in maps]
    return launch, words


def _pack_oblique(request: Request, source: _Source, view_strides: Shape) -> tuple[Launch, np.ndarray]:
    plan = request.plan
    numbers, fields = stages.pack(plan.stages)
    rows = numbers.view(np.int64).copy()
    rows[:, stages.LOW : stages.LAYOUT] = numbers[:, stages.LOW : stages.LAYOUT]
    parts = [rows]
    if fields is not None:
        geometry = header.DEFORMED.value
        parts.append(np.append(fields, np.zeros(len(fields) % 2, np.float32)).view(np.int64))
    elif request.is_float64 or not _fits_fixed_point(plan):
        geometry = header.FLOAT64.value
    else:
        geometry = header.FIXED_POINT.value
        rows[:, :12] = np.rint(numbers[:, :12] * 2.0**header.FRACTION_BITS.value)
        matrices = numbers[:, :12].reshape(-1, 3, 4)[:, :, :3].astype(np.float32)
        rows[:, stages.LAYOUT : stages.LAYOUT + 9] = tables.encode_floats(matrices).reshape(-1, 9)
    span = TAP_COUNTS[plan.mode]
    span = max(span, 2) if request.kernel in (Kernel.INTERPOLATE, Kernel.SCATTER) else span
    compact_order = (2, 2, 2, 2, 1, 0, 1, 0, 2)  # a compact tile reads few cache lines, however it is rotated
    launch, words = _pack(request, source, geometry, span, plan.shape, plan.shape, compact_order, parts)
    words[header.FIELDS_START] = words[header.TABLE_START.value + 1]
    words[header.VIEW_LENGTH.value : header.PARITY.value + 3] = [
        *(axis.length for axis in plan.view),
        *view_strides,
        *plan.parity,
    ]
    if request.kernel == Kernel.SCATTER:
        launch = Launch(*launch[:-3], *plan.source_shape)
    return launch, words


def _fits_fixed_point(plan: Plan) -> bool:
    max_index: float = max(plan.shape)
    for index, stage in enumerate(plan.stages):
        for *factors, offset in stage.matrix.tolist()[:3]:
            gain = sum(map(abs, factors))
            if max_index > _MAX_FIXED_INDEX or gain * max_index + abs(offset) > _MAX_FIXED_COORDINATE:
                return False
            if index and gain > _MAX_FIXED_GAIN:
                return False
        max_index = max(map(abs, (*stage.low, *stage.high)))  # the next stage starts inside these bounds
    return True


def _pack(
    request: Request,
    source: _Source,
    geometry: int,
    span: int,
    shape: Shape,
    row_counts: Shape,
    tile_order: tuple[int, ...],
    parts: Sequence[np.ndarray],
) -> tuple[Launch, np.ndarray]:
    """The header, with 0 in the entries that only one geometry has, followed by `parts`."""
    plan, voxel_count = request.plan, math.prod(shape)
    tile_bits = _choose_tile(row_counts, tile_order, BLOCK_SIZES[request.kernel][0])
    starts = [header.CHANNEL_ORDER.value + len(request.channel_order)]
    for size in [*(part.size for part in parts), 0][:2]:
        starts.append(starts[-1] + size)
    threshold = tables.encode_floats(np.array([request.threshold]).astype(request.dtype))[0]
    entries = [
        *[0] * header.CHANNEL_COUNT.value,
        request.channel_count,
        source.channel_stride,
        voxel_count,
        source.start,
    ]
    entries += [MODE_CODES.get(plan.mode, 0), PADDING_CODES[plan.edge], len(plan.stages), 0, threshold, request.flags]
    entries += [*shape, *row_counts, *tile_bits, *starts, *[0] * 12, *request.channel_order]
    words = np.concatenate([np.array(entries, np.int64), *(part.ravel() for part in parts)])
    grid = [-(-count >> bits) for count, bits in zip(row_counts, tile_bits)]
    has_int64_offsets = max(source.max_offset, voxel_count) >= 2**30  # with room for an offset plus a step
    constants = (
        int(request.kernel),
        geometry,
        span,
        request.reduction,
        int(request.is_float64),
        int(has_int64_offsets),
    )
    return Launch(*constants, *grid[::-1], *shape), words


@functools.lru_cache(maxsize=128)
def _choose_tile(row_counts: Shape, order: tuple[int, ...], block_size: int) -> tuple[int, ...]:
    """The log2 of a tile's sides. It doubles along each axis of `order` in turn, or another if that one is covered."""
    bits = [0, 0, 0]
    for index in range(block_size.bit_length() - 1):
        candidates = (*order[index : index + 1], 1, 0, 2)
        bits[next((axis for axis in candidates if 1 << bits[axis] < row_counts[axis]), 2)] += 1
    return tuple(bits)
