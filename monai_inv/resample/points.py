"""Coordinates through steps, either way."""

from collections.abc import Sequence

import numpy as np

from monai_inv.geometry import matrices
from monai_inv.geometry.step import Step
from monai_inv.resample import planner
from monai_inv.resample.cpu.locating import locate_points
from monai_inv.resample.cpu.taps import TOLERANCE


def move_points(points: np.ndarray, steps: Sequence[Step], to_input: bool) -> np.ndarray:
    """(N, d) voxel coordinates from the last step's output to the first one's input, or the other way.

    The edges of the grids do not count. A point that a folded deformation gives no unique place becomes NaN.
    """
    if not steps:
        return points.astype(np.float64)
    hops = [planner.forward_hop(s) for s in steps] if to_input else [planner.inverse_hop(s) for s in reversed(steps)]
    stages = planner.unconfined_stages(hops)
    ndim = len(steps[0].input_shape if to_input else steps[-1].output_shape)
    if any(stage.deformation for stage in stages):
        return locate_points(stages, np.pad(points, ((0, 0), (3 - points.shape[1], 0))))[:, -ndim:]
    return matrices.map_points(stages[0].matrix[3 - ndim :, 3 - points.shape[1] :], points)


def spread_voxels(shape: Sequence[int], count: int = 2**15) -> np.ndarray:
    """(N, d) indices: every voxel if there are at most `count`, and otherwise that many, evenly spread."""
    if np.prod(shape) <= count:
        return np.indices(shape).reshape(len(shape), -1).T
    # Irrational strides cover each axis evenly, and never fall into step with each other.
    strides = np.array([1 / count, (5**0.5 - 1) / 2, 2**0.5 - 1])[: len(shape)]
    return ((np.arange(count)[:, None] + 0.5) * strides % 1 * shape).astype(np.int64)


def follow(points: np.ndarray, steps: Sequence[Step]) -> np.ndarray:
    """Where (N, d) input `points` are after `steps`; NaN for those that have left the view."""
    for step in steps:
        lost = np.isnan(points).any(axis=1)
        points, last = move_points(np.nan_to_num(points), [step], to_input=False), np.array(step.output_shape) - 1
        inside = np.clip(points, 0, last)
        lost |= ~(np.abs(points - inside) <= (np.inf if step.keeps_view else 0.5 + TOLERANCE)).all(axis=1)
        points = np.where(lost[:, None], np.nan, inside)
    return points
