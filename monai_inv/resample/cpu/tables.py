"""Taps and weights as tables: one for each axis of an axis-aligned plan, or one for each voxel of a slab."""

import functools
import math
from typing import NamedTuple

import numpy as np

from monai_inv.geometry.warps import gaussian_weights
from monai_inv.resample.cpu import fields, taps
from monai_inv.resample.cpu.jit import keep_compact, kernel
from monai_inv.resample.cpu.locating import SEEN, locate_tile, new_points
from monai_inv.resample.cpu.stages import HIGH, KIND, KNOTS, LAYOUT, LOW, PADDING, START, pack
from monai_inv.resample.plan import Plan


class Table(NamedTuple):
    """Row `i` has `counts[i]` taps, at `indices[i]` in the view, with `weights[i]`; the rest are index 0 and weight 0.

    A count of 0 means unseen. The first axis of each array is the output axis (`axis_tables`) or the view's axis
    (`voxel_tables`).
    """

    indices: np.ndarray
    weights: np.ndarray
    counts: np.ndarray


@functools.lru_cache(maxsize=16)
def axis_tables(plan: Plan, dtype: type = np.float32) -> Table:
    """For an axis-aligned plan: (3, longest axis, taps). Rows past the end of an axis are unseen."""
    if plan.mode.startswith("prefilter"):
        return _build_prefilter_tables(plan, dtype)
    table = _empty_table(plan, max(plan.shape), dtype)
    _fill_axis_tables(*pack(plan.stages), plan.shape, *sampling(plan), *table)
    return _blurred(table, plan) if any(plan.blur) else table


def voxel_tables(plan: Plan, first: tuple[int, ...], size: tuple[int, ...], dtype: type) -> Table:
    """For any plan: (3, voxels, taps), for the box of `size` output voxels from `first`, in C order."""
    table = _empty_table(plan, math.prod(size), dtype)
    points = new_points(math.prod(size))
    _fill_voxel_tables(*pack(plan.stages), first, size, points, *sampling(plan), *table)
    return table


def sampling(plan: Plan) -> tuple[tuple, int, int]:
    """How the view is sampled, as `find_taps` takes it: its three axes, the mode and the edge rule."""
    axes = [(float(a.length), float(odd), float(width)) for a, odd, width in zip(plan.view, plan.parity, plan.widths)]
    return tuple(axes), taps.MODE_CODES[plan.mode], taps.PADDING_CODES[plan.edge]


def _empty_table(plan: Plan, rows: int, dtype: type) -> Table:
    shape = (3, rows, taps.TAP_COUNTS.get(plan.mode) or math.ceil(max(plan.widths)) + 1)
    return Table(np.zeros(shape, np.int64), np.zeros(shape, dtype), np.zeros(shape[:2], np.int64))


def _blurred(table: Table, plan: Plan) -> Table:
    """Spread each tap over a Gaussian that is integrated over each voxel, and is 0 outside the view."""
    radius = int(max(plan.blur) * 4 + 0.5) + 1
    lowest = np.where(table.weights != 0, table.indices, 2**62).min(axis=2, keepdims=True) - radius
    span = int((table.indices - lowest).max()) + radius + 1
    indices = np.maximum(lowest, 0) + np.arange(span)
    weights = np.zeros(indices.shape, table.weights.dtype)
    for output_axis, axis in enumerate(plan.view_axes or ()):
        sigma = plan.blur[axis]
        reach = int(max(sigma * 4, 0.5) + 0.5)
        bell = np.pad(gaussian_weights(sigma, reach), 1)
        distances = indices[output_axis, :, :, None] - table.indices[output_axis, :, None, :]
        spread = bell[np.clip(distances + reach + 1, 0, len(bell) - 1)] * table.weights[output_axis, :, None, :]
        weights[output_axis] = spread.sum(axis=2) * (indices[output_axis] < plan.view[axis].length)
    return _drop_zero_weights(indices, weights)


def _build_prefilter_tables(plan: Plan, dtype: type) -> Table:
    """The inverse of a B-spline's values at the integers, on the source extended by `plan.edge` and centred."""
    samples = taps.evaluate_bspline(np.abs(np.fft.fftfreq(128, 1 / 128)), int(plan.mode[-1]))
    response = np.fft.irfft(1 / np.fft.rfft(samples))[:64]
    radius = int(np.count_nonzero(np.abs(response) > 1e-8)) - 1
    distances = np.arange(-radius, radius + 1)
    indices = np.zeros((3, max(plan.shape), len(distances)), np.int64)
    weights: np.ndarray = np.zeros(indices.shape, dtype)
    pad_mode = {"mirror": "reflect", "reflection": "symmetric", "wrap": "wrap"}.get(plan.edge, "edge")
    for axis, (source_length, length) in enumerate(zip(plan.source_shape, plan.shape)):
        if length == 1:
            weights[axis, 0, 0] = 1
            continue
        margin = (length - source_length) // 2
        extended = np.pad(np.arange(source_length), margin + radius, pad_mode)  # type: ignore[call-overload]
        positions = np.arange(length)[:, None] + distances + radius
        indices[axis, :length], weights[axis, :length] = extended[positions], response[np.abs(distances)]
        if plan.edge == "zeros":
            weights[axis, :length] *= extended[positions] == positions - margin - radius
            weights[axis, [0, length - 1]] = 0
    return _drop_zero_weights(indices, weights)


def _drop_zero_weights(indices: np.ndarray, weights: np.ndarray) -> Table:
    order = np.argsort(weights == 0, axis=2, kind="stable")
    indices, weights = np.take_along_axis(indices, order, 2), np.take_along_axis(weights, order, 2)
    return Table(np.where(weights != 0, indices, 0), weights, np.count_nonzero(weights, axis=2).astype(np.int64))


@kernel
def _fill_axis_tables(
    stages: np.ndarray,
    tables: np.ndarray | None,
    shape: tuple,
    axes: tuple,
    mode: int,
    edge: int,
    indices: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray,
) -> None:
    keep_compact()
    for output_axis in range(3):
        for i in range(shape[output_axis]):
            axis, position, seen = output_axis, float(i), True
            for stage in range(len(stages)):
                numbers = stages[stage]
                row = 0 if numbers[axis] else 1 if numbers[4 + axis] else 2
                axis, position = row, numbers[4 * row + axis] * position + numbers[4 * row + 3]
                if tables is not None:  # noqa: SIM102 (settled at compile time)
                    if numbers[KIND] == KNOTS:
                        position = fields.along_knots(tables[int(numbers[START]) :], numbers[LAYOUT:], axis, position)
                        seen &= position == position
                low, high, padding = numbers[LOW + axis], numbers[HIGH + axis], int(numbers[PADDING])
                if padding != taps.NONE:
                    seen &= padding > taps.STRICT or taps.is_inside(position, low, high, padding)
                    position = taps.folded(position, low, high, padding)
            if seen:
                found = taps.find_taps(
                    position, axes[axis], mode, edge, indices[output_axis, i], weights[output_axis, i]
                )
                counts[output_axis, i] = found


@kernel
def _fill_voxel_tables(
    stages: np.ndarray,
    tables: np.ndarray | None,
    first: tuple,
    size: tuple,
    points: np.ndarray,
    axes: tuple,
    mode: int,
    edge: int,
    indices: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray,
) -> None:
    locate_tile(stages, tables, first, size, points)
    for axis in range(3):
        for i in range(counts.shape[1]):
            if points[SEEN, i]:
                found = taps.find_taps(points[axis, i], axes[axis], mode, edge, indices[axis, i], weights[axis, i])
                counts[axis, i] = found
