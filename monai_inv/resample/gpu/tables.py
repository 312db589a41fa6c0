"""The axis tables of an aligned plan in the forms that the kernels read: see `header`."""

import math
from typing import NamedTuple

import numpy as np

from monai_inv.resample.cpu.jit import keep_compact, kernel
from monai_inv.resample.cpu.tables import axis_tables
from monai_inv.resample.gpu import header
from monai_inv.resample.plan import Plan

# Past this many taps for each voxel, one pass for each axis is less work than one pass for all.
_MAX_JOINT_TAPS = 64

# As plain integers, for Numba.
_OFFSET, _STEP, _WEIGHT, _COVERAGE = (
    each.value for each in (header.OFFSET, header.STEP, header.WEIGHT, header.COVERAGE)
)
_SECOND_WEIGHT, _SECOND_COVERAGE = header.SECOND_WEIGHT.value, header.SECOND_COVERAGE.value
_FIRST_INDEX, _SELECTORS = header.FIRST_INDEX.value, header.SELECTORS.value


class AxisMap(NamedTuple):
    """Output index `i` is the sum over `t` of `weights[i, t]` times the source at `indices[i, t] * stride`.

    The weights that are not 0 come first. A row with none is unseen.
    """

    indices: np.ndarray
    weights: np.ndarray
    stride: int


def encode_floats(values: np.ndarray) -> np.ndarray:
    """The bits of float32 or float64 `values`, as integers."""
    return values.view(f"i{values.itemsize}")


def get_axis_maps(plan: Plan, view_strides: tuple[int, ...], dtype: type) -> list[AxisMap]:
    """One map for each output axis, counted from the view's first voxel."""
    indices, weights, counts = axis_tables(plan, dtype)
    tap_counts = np.maximum(counts.max(axis=1), 1).tolist()
    return [
        AxisMap(indices[axis, :length, :tap_count], weights[axis, :length, :tap_count], view_strides[view_axis])
        for axis, (length, tap_count, view_axis) in enumerate(zip(plan.shape, tap_counts, plan.view_axes or ()))
    ]


def transpose_axis_maps(plan: Plan, dtype: type) -> list[AxisMap]:
    """The adjoint: one map for each source axis, which reads a contiguous array of the plan's output shape."""
    transposed = {}
    for axis, (indices, weights, _) in enumerate(get_axis_maps(plan, (0, 0, 0), dtype)):
        view = plan.view[(plan.view_axes or ())[axis]]
        rows, taps = np.nonzero(weights)
        targets = view.start + view.direction * indices[rows, taps]
        order = np.argsort(targets, kind="stable")
        rows, taps, targets = rows[order], taps[order], targets[order]
        slots = np.arange(len(targets)) - np.searchsorted(targets, targets)
        shape = (plan.source_shape[view.axis], slots.max(initial=0) + 1)
        adjoint = AxisMap(np.zeros(shape, np.int64), np.zeros(shape, dtype), math.prod(plan.shape[axis + 1 :]))
        adjoint.indices[targets, slots], adjoint.weights[targets, slots] = rows, weights[rows, taps]
        transposed[view.axis] = adjoint
    return [transposed[axis] for axis in range(3)]


def split_into_passes(maps: list[AxisMap]) -> list[list[AxisMap]]:
    """The maps of each pass. Every pass but the first reads the contiguous output of the one before it."""
    if math.prod(each.indices.shape[1] for each in maps) <= _MAX_JOINT_TAPS:
        return [maps]
    lengths = [int(each.indices.max()) + 1 for each in maps]
    wide_axes = [axis for axis, each in enumerate(maps) if each.indices.shape[1] > 1]
    passes, pending = [], list(maps)
    for axis in sorted(wide_axes, key=lambda axis: len(maps[axis].indices) / lengths[axis]):  # shrink first
        current = list(pending)
        for other, (_, weights, stride) in enumerate(pending):
            if other != axis and weights.shape[1] > 1:
                current[other] = _create_identity(np.ones(lengths[other], weights.dtype), stride)
            else:  # applied in this pass; its unseen rows stay unseen
                pending[other] = _create_identity((weights[:, 0] != 0).astype(weights.dtype), stride)
        shape = [len(each.indices) for each in current]
        pending = [each._replace(stride=math.prod(shape[index + 1 :])) for index, each in enumerate(pending)]
        passes.append(current)
    return passes


def _create_identity(weights: np.ndarray, stride: int) -> AxisMap:
    return AxisMap(np.arange(len(weights))[:, None], weights[:, None], stride)


def build_tap_table(axis_map: AxisMap) -> np.ndarray:
    """(2 * taps, rows): each tap's weights, and then its offsets."""
    table = np.empty((2 * axis_map.indices.shape[1], len(axis_map.indices)), np.int64)
    table[::2], table[1::2] = encode_floats(axis_map.weights).T, axis_map.indices.T * axis_map.stride
    return table


def build_linear_table(axis_map: AxisMap, is_paired: bool) -> np.ndarray:
    """(4, rows), or (8, rows) if `is_paired`, for a map of at most two taps, the lighter first."""
    indices, weights, stride = axis_map
    table = np.zeros((8, len(indices)), np.int64)
    floats = table.view(weights.dtype)  # little-endian, as every host of a CUDA device is
    row_count = _fill_linear_table(indices * stride, np.ascontiguousarray(weights), is_paired, table, floats)
    return table[: 8 if is_paired else 4, :row_count]


@kernel
def _fill_linear_table(
    offsets: np.ndarray, weights: np.ndarray, is_paired: bool, table: np.ndarray, floats: np.ndarray
) -> int:
    keep_compact()
    row, float_stride = -1, floats.shape[1] // table.shape[1]
    for index in range(len(offsets)):
        has_two_taps = weights.shape[1] == 2 and weights[index, -1] != 0
        lighter = offsets[index, 0]
        heavier = offsets[index, -1] if has_two_taps else lighter
        weight = weights[index, -1] if has_two_taps else 0.5
        coverage = weights[index, 0] + weights[index, -1] if has_two_taps else weights[index, 0]
        if is_paired and row >= 0 and table[_SELECTORS, row] < 16:
            near, step = table[_OFFSET, row], table[_STEP, row]
            far = near + step if step else lighter if lighter != near else heavier
            if (lighter == near or lighter == far) and (heavier == near or heavier == far):  # noqa: SIM109 (Numba)
                table[_STEP, row] = far - near
                table[_SELECTORS, row] += 4 * (lighter != near) + 8 * (heavier != near) + 16
                floats[_SECOND_WEIGHT, row * float_stride] = weight
                floats[_SECOND_COVERAGE, row * float_stride] = coverage
                continue
        row += 1
        table[_OFFSET, row], table[_STEP, row] = lighter, heavier - lighter
        table[_FIRST_INDEX, row], table[_SELECTORS, row] = index, 2 * (heavier != lighter)
        floats[_WEIGHT, row * float_stride], floats[_COVERAGE, row * float_stride] = weight, coverage
    return row + 1
