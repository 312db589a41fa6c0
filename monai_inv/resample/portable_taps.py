"""The taps of an oblique plan for the torch executor, computed on the data's device.

Some devices have no float64, and float32 does not resolve a tie in a whole coordinate. So a coordinate is its nearest
integer and a remainder. The host multiplies each axis's integers in float64, and the device adds up those tables.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from monai_inv.resample.cpu.tables import voxel_tables
from monai_inv.resample.cpu.taps import TAP_COUNTS, TOLERANCE, evaluate_bspline
from monai_inv.resample.plan import Plan, Stage

Coordinate = tuple[torch.Tensor, torch.Tensor]


class AxisTaps(NamedTuple):
    """Along one axis of the view, (taps, voxels) each. A voxel whose weights are all 0 is unseen."""

    indices: torch.Tensor
    weights: torch.Tensor


def compute_taps(
    plan: Plan, first: tuple[int, ...], size: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> list[AxisTaps]:
    """For the box of `size` output voxels from `first`, in C order. Weights have `dtype`, float32 or float64."""
    if plan.is_deformed:  # the solver of inverse fields runs on the host
        table = voxel_tables(plan, first, size, np.float64 if dtype == torch.float64 else np.float32)
        return [
            AxisTaps(*(torch.from_numpy(part[:, : max(counts.max(), 1)].T).to(device) for part in (indices, weights)))
            for indices, weights, counts in zip(*table)
        ]
    ranges = [range(start, start + length) for start, length in zip(first, size)]
    grids = torch.meshgrid([torch.arange(each.start, each.stop, device=device) for each in ranges], indexing="ij")
    point = [(grid.flatten(), torch.zeros((), dtype=dtype, device=device)) for grid in grids]
    in_bounds = torch.ones(math.prod(size), dtype=torch.bool, device=device)
    for stage in plan.stages:
        point = [_multiply_row(row, point, ranges) for row in stage.matrix[:3]]
        if stage.padding != "none":  # as every stage but the last has
            ranges = [range(int(low), int(high) + 1) for low, high in zip(stage.low, stage.high)]
            point = [_apply_padding(stage, bounds, each, in_bounds) for bounds, each in zip(ranges, point)]
    taps = [_compute_axis_taps(plan, axis, *each) for axis, each in enumerate(point)]
    taps[0].weights.mul_(in_bounds)
    return taps


def _multiply_row(row: np.ndarray, point: list[Coordinate], ranges: list[range]) -> Coordinate:
    template = point[0][1]
    integer, remainder = torch.zeros_like(point[0][0]), torch.zeros_like(point[0][0], dtype=template.dtype)
    for axis, (factor, bounds, (index, fraction)) in enumerate(zip(row.tolist(), ranges, point)):
        if factor or axis == 0:
            products = torch.from_numpy(factor * np.array(bounds) + (row[3] if axis == 0 else 0))
            rounded, rows = products.round(), index - bounds.start
            integer += rounded.long().to(template.device)[rows]
            remainder += (products - rounded).to(template.dtype).to(template.device)[rows] + factor * fraction
    carry = (remainder + (0.5 + TOLERANCE / 4)).floor_()  # a tie rounds up, whatever its rounding noise
    return integer.add_(carry.long()), remainder.sub_(carry)


def _apply_padding(stage: Stage, bounds: range, coordinate: Coordinate, in_bounds: torch.Tensor) -> Coordinate:
    """As `cpu.locating.confined`. Clears `in_bounds` where the padding shows nothing."""
    integer, remainder, last = coordinate[0] - bounds.start, coordinate[1], len(bounds) - 1
    if stage.padding in ("reflection", "mirror", "wrap"):
        integer, is_reversed = _fold_index(integer, last, stage.padding)
        remainder = torch.where(is_reversed, -remainder, remainder)
        if stage.padding == "mirror":  # about the centre of the edge voxel
            remainder = torch.where(integer == 0, remainder.abs(), remainder)
            remainder = torch.where(integer == last, -remainder.abs(), remainder)
    overshoot = _measure_overshoot(integer, remainder, last)
    if stage.padding in ("constant", "strict"):
        in_bounds &= overshoot <= 0.5 * (stage.padding == "constant") + TOLERANCE
    return bounds.start + integer.clamp(0, last), remainder.masked_fill(overshoot > 0, 0)


def _measure_overshoot(integer: torch.Tensor, remainder: torch.Tensor, last: int) -> torch.Tensor:
    return torch.maximum(-(integer + remainder), (integer - last) + remainder)


def _fold_index(index: torch.Tensor, last: int, padding: str) -> tuple[torch.Tensor, torch.Tensor]:
    is_mirrored = padding == "mirror" and last > 0
    period = last + 1 if padding == "wrap" else 2 * (last + 1 - is_mirrored)
    index = index % period
    return torch.where(index > last, period - 1 + is_mirrored - index, index), index > last


def _compute_axis_taps(plan: Plan, axis: int, integer: torch.Tensor, remainder: torch.Tensor) -> AxisTaps:
    """As `cpu.taps.find_taps`, with weight 0 for the taps that it leaves out."""
    last, mode, width = plan.view[axis].length - 1, plan.mode, float(plan.widths[axis])
    if plan.edge == "border" and mode not in ("bicubic", "area"):
        remainder = remainder.masked_fill(_measure_overshoot(integer, remainder, last) > 0, 0)
    span = TAP_COUNTS.get(mode) or math.ceil(width) + 1
    taps = torch.arange(span, device=integer.device)[:, None]
    if mode == "nearest":
        is_odd_tie = (remainder.abs() >= 0.5 - TOLERANCE) & ((integer + plan.parity[axis]) % 2 == 1)
        steps, weights = (remainder.sign() * is_odd_tie).long()[None], torch.ones_like(remainder)[None]
    elif mode == "area":
        first = (remainder + ((1 - width) / 2 + TOLERANCE)).floor()
        count = (remainder + ((1 + width) / 2 - TOLERANCE)).ceil() - first
        steps, weights = first.long() + taps, (taps < count) / count
    elif mode.startswith("spline"):
        steps = (remainder >= 0).long() * (1 - span % 2) - span // 2 + taps
        weights = evaluate_bspline((steps - remainder).abs(), span - 1)
    else:
        remainder = remainder.masked_fill(remainder.abs() < 1e-7, 0)
        steps = (remainder >= 0).long() - span // 2 + taps
        distance, slope = (steps - remainder).abs(), -0.5 if mode == "cubic" else -0.75
        if span == 2:
            weights = 1 - distance
        else:
            inner = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
            weights = torch.where(distance <= 1, inner, slope * (distance - 1) * (distance - 2) ** 2)
    indices = integer + steps
    if plan.edge == "zeros":
        weights = weights.masked_fill((indices < 0) | (indices > last), 0)
    elif plan.edge != "border":
        indices = _fold_index(indices, last, plan.edge)[0]
    if last == 0:  # as along the first axis of 2D data, where all taps are one voxel
        return AxisTaps(torch.zeros_like(indices[:1]), weights.sum(dim=0, keepdim=True))
    return AxisTaps(indices.clamp_(0, last), weights)
