"""`swap_channels`: which views show the patient's left as right, and which channels then trade places."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from monai_inv.errors import MonaiInvError
from monai_inv.geometry import Grid
from monai_inv.trace import Trace
from monai_inv.trace.operations import Foreign, Spatial

Pairs = tuple[tuple[int, int], ...]


def checked_pairs(pairs: Any) -> Pairs:
    try:
        found = tuple((first, second) for first, second in pairs)
    except (TypeError, ValueError):
        found = ((-1, -1),)
    channels = [channel for pair in found for channel in pair]
    if not all(isinstance(c, Integral) and int(c) >= 0 for c in channels) or len(set(channels)) != len(channels):
        raise MonaiInvError(
            f"`swap_channels` must be pairs of channel numbers, each named once, as in [(2, 3), (8, 9)], got {pairs!r}."
        )
    return found


def channel_order(channels: int, pairs: Sequence[tuple[int, int]], trace: Trace | None) -> tuple[int, ...]:
    """For each channel of the result, the channel to take from a prediction on the view with this `trace`."""
    order = list(range(channels))
    if trace is None or not pairs:
        return tuple(order)
    if max(map(max, pairs)) >= channels:
        raise MonaiInvError(
            f"`swap_channels` is {list(pairs)}, but the model gives channels 0 to {channels - 1}. It must name "
            "channels of class scores, not the values of a label map."
        )
    for operation in trace:
        if isinstance(operation, Foreign):
            raise MonaiInvError(
                f"`swap_channels` needs to know if {operation.name} mirrors the patient, but its entry does not say. "
                "Use monai_inv's transform for that step, or subclass SpatialTransform."
            )
        if isinstance(operation, Spatial) and _mirrors_sides(operation):
            for first, second in pairs:
                order[first], order[second] = order[second], order[first]
    return tuple(order)


def _mirrors_sides(operation: Spatial) -> bool:
    source, output = operation.source, operation.output()
    before, after = _left_right(source), _left_right(output)
    if source.ndim != output.ndim or before @ before < 0.5:  # a sagittal slice has no left and right
        return False
    agreement = before @ after
    # Flipping two axes moves the voxels as half a turn does, but a flip declares each of its axes mirrored.
    if "Flip" in operation.name:
        return bool(agreement < 0)
    if np.prod([np.linalg.det(step.square(source.ndim + 1)) for step in operation.steps]) > 0:
        return False
    if abs(agreement) < 0.1:
        raise MonaiInvError(
            f"`swap_channels` cannot tell if {operation.name} mirrors left and right: it reflects the image and lays "
            "that axis along another. Write it as a Flip and a rotation."
        )
    return bool(agreement < 0)


def _left_right(grid: Grid) -> np.ndarray:
    """How much of the world's first axis, which runs across the patient, lies along each voxel axis."""
    return grid.axes[0] / grid.spacing
