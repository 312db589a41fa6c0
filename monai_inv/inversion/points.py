"""Points and boxes through a trace, either way."""

from typing import Any

import numpy as np
import torch

from monai_inv.convert import convert_data_type
from monai_inv.errors import GeometryError
from monai_inv.geometry import Step, matrices
from monai_inv.inversion.images import traces_of
from monai_inv.resample.points import move_points
from monai_inv.trace import Trace

# A deformation bends a box's faces, so they are followed at up to this many points along each axis.
_FACE_SAMPLES = 65


def invert_points(points: Any, like: Any) -> Any:
    """(N, d) voxel coordinates on the grid of `like`, on its source grid. A voxel's centre is its index.

    The result is float64: a tensor for a tensor, and otherwise an array. Points may lie outside either grid. Where
    `like` is a batch, `points` and the result are lists with one element for each item.
    """
    return _move(points, like, to_source=True, as_boxes=False)


def replay_points(points: Any, like: Any) -> Any:
    """The reverse of `invert_points`. A point that a folded deformation shows in several places becomes NaN."""
    return _move(points, like, to_source=False, as_boxes=False)


def invert_boxes(boxes: Any, like: Any) -> Any:
    """The boxes on the source grid that enclose (N, 2d) `boxes` on the grid of `like`.

    A box is its lowest corner and then its highest, as in MONAI's detection tools: voxel `i` spans `i` to `i + 1`.
    """
    return _move(boxes, like, to_source=True, as_boxes=True)


def replay_boxes(boxes: Any, like: Any) -> Any:
    """The reverse of `invert_boxes`."""
    return _move(boxes, like, to_source=False, as_boxes=True)


def _move(data: Any, like: Any, to_source: bool, as_boxes: bool) -> Any:
    trace = traces_of(like)
    name = "boxes" if as_boxes else "points"
    if not isinstance(trace, Trace):
        if len(data) != len(trace):
            raise GeometryError(f"`like` is a batch of {len(trace)}, so `{name}` needs as many sets, got {len(data)}.")
        return [_move(own, item, to_source, as_boxes) for own, item in zip(data, trace)]
    start, end = (trace.grid, trace.source) if to_source else (trace.source, trace.grid)
    per_axis = 2 if as_boxes else 1
    array = np.asarray(convert_data_type(data, np.ndarray, dtype=np.float64, wrap_sequence=True)[0])
    array = array.reshape(0, per_axis * start.ndim) if array.shape == (0,) else array
    if array.ndim == 0 or array.shape[-1] != per_axis * start.ndim:
        raise GeometryError(f"`{name}` must have shape (N, {per_axis * start.ndim}), got {array.shape}.")
    rows = array.reshape(-1, array.shape[-1])
    if as_boxes:
        moved = np.array([_move_box(box, trace.steps, to_source) for box in rows])
    else:
        moved = move_points(rows, trace.steps, to_source)
    moved = moved.reshape(*array.shape[:-1], per_axis * end.ndim)
    return torch.from_numpy(moved).to(data.device) if isinstance(data, torch.Tensor) else moved


def _move_box(box: np.ndarray, steps: tuple[Step, ...], to_source: bool) -> np.ndarray:
    low, high = np.split(box - 0.5, 2)
    if (high < low).any():
        raise GeometryError(f"a box must give its lowest corner and then its highest, got {box.tolist()}.")
    outline = matrices.corners(low, high)
    if any(step.warp and step.warp.values for step in steps) and np.isfinite(box).all():
        lines = [np.linspace(a, b, min(_FACE_SAMPLES, int(b - a) + 2)) for a, b in zip(low, high)]
        lattice = np.stack(np.meshgrid(*lines), axis=-1).reshape(-1, len(low))
        outline = lattice[((lattice == low) | (lattice == high)).any(axis=1)]
    moved = move_points(outline, steps, to_source) + 0.5
    dropped = len(low) < moved.shape[1]  # then the box is one voxel thick along the axis that comes back
    margin = 0.5 * (np.ptp(moved, axis=0) == 0) if dropped else 0
    return np.concatenate([np.fmin.reduce(moved) - margin, np.fmax.reduce(moved) + margin])
