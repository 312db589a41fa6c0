"""What a stored trace's steps may ask of the resampler. A few bytes of JSON must not cost gigabytes."""

import json
import math
from collections.abc import Sequence

import numpy as np

from monai_inv.errors import TraceError
from monai_inv.geometry import Grid, Step
from monai_inv.geometry import grid as grid_limits
from monai_inv.geometry.matrices import Shape
from monai_inv.geometry.warps import Warp, control_count
from monai_inv.trace.operations import Operation, Spatial

MAX_AXIS_LENGTH = 2**20
MAX_VOXELS = 2**32
MAX_DEFORMED_VOXELS = 2**30

_SMALLEST_FACTOR, _LARGEST_NUMBER = 1e-30, 1e12
_WIDEST_BLUR = 1000
_LARGEST_SPLINE_BASIS = 2**26


def check_limits(operations: Sequence[Operation], source: Grid, grid: Grid) -> None:
    steps = [step for operation in operations if isinstance(operation, Spatial) for step in operation.steps]
    for shape in (grid.shape, source.shape, *(shape for step in steps for shape in step[:2])):
        _check_shape(shape, grid.shape)
    for step in steps:
        _check_step(step)
    deformed = sum(math.prod(step.output_shape) for step in steps if step.warp and step.warp.values)
    require(deformed <= MAX_DEFORMED_VOXELS, f"its deformations may cover {MAX_DEFORMED_VOXELS} voxels in all")


def _check_shape(shape: Shape, last_shape: Shape) -> None:
    voxels = math.prod(shape)
    fits = 1 <= len(shape) <= 3 and min(shape) >= 1 and max(shape) <= MAX_AXIS_LENGTH and voxels <= MAX_VOXELS
    require(fits, f"shape {shape} is empty, or past {MAX_AXIS_LENGTH} voxels an axis or {MAX_VOXELS} in all")
    # The rule that `Grid.after` holds a forward step to.
    is_meant = voxels <= max(grid_limits.MAX_VOXELS, grid_limits.MAX_GROWTH * math.prod(last_shape))
    require(is_meant, f"shape {shape} is too large to be meant, for a trace that ends at {last_shape}")


def _check_step(step: Step) -> None:
    ndim = len(step.input_shape)
    Step.affine(*step[:3], mode=step.mode, padding=step.padding)
    magnitudes = [abs(value) for row in step.output_to_input for value in row if value]
    require(min(magnitudes) > _SMALLEST_FACTOR and max(magnitudes) < _LARGEST_NUMBER, "a step's matrix is absurd")
    if len(step.output_shape) != ndim:
        dropped = [n for n, (axis, _, _) in zip(step.input_shape, step.index_map or ()) if axis < 0]
        require(dropped == [1] * (ndim - len(step.output_shape)) != [], "a step may drop only axes of length 1")
    require(isinstance(json.loads(step.options or "{}"), dict), "a step's options must be a JSON object")
    if step.blur:
        require(
            len(step.blur) == ndim and all(0 <= width <= _WIDEST_BLUR for width in step.blur), "a blur is not valid"
        )
    if step.warp:
        _check_warp(step.warp, step.output_shape)


def _check_warp(warp: Warp, shape: Shape) -> None:
    kind, counts, spacing, values = warp
    require(kind in ("spline", "axes"), f"a deformation's kind must be spline or axes, got {kind!r:.60}")
    require(len(counts) == len(spacing) == len(shape), f"a deformation must have {len(shape)} axes")
    require(all(1 <= distance < _LARGEST_NUMBER for distance in spacing), "a deformation's spacing is out of range")
    if not values:
        return
    if kind == "axes":
        require(counts == shape, f"a deformation's counts must be its grid's shape, {shape}, got {counts}")
    else:
        # Each axis is evaluated with a dense matrix, and a spline that stops short of the grid's edge would tear.
        needed = [control_count(length, distance) for length, distance in zip(shape, spacing)]
        fits = all(n <= count <= _LARGEST_SPLINE_BASIS / length for n, count, length in zip(needed, counts, shape))
        require(fits, f"a spline over {shape} cannot have {counts} control points at a spacing of {spacing}")
    require(np.abs(warp.numbers()).max() < _LARGEST_NUMBER, "a deformation holds an absurd number")


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise TraceError(problem)
