"""A spline step as plans, for data that is not on the host: a prefilter to B-spline coefficients, and their sampling.

The results are those of `scipy.ndimage`, whose boundary modes a step names in its `options`.
"""

import json
from collections.abc import Sequence

import numpy as np

from monai_inv.geometry import matrices
from monai_inv.geometry.matrices import Shape
from monai_inv.geometry.step import Step
from monai_inv.resample import planner
from monai_inv.resample.cpu.taps import TOLERANCE
from monai_inv.resample.plan import AxisView, Plan, Stage

# For each of SciPy's modes: the rule that extends the image, the rule for taps outside the coefficients, and the margin
# that the coefficients gain. SciPy pads by 12; one more, of exact zeros, lets "border" stand for a constant.
_BOUNDARIES = {
    "constant": ("mirror", "mirror", 0),
    "mirror": ("mirror", "mirror", 0),
    "reflect": ("reflection", "reflection", 0),
    "grid-wrap": ("wrap", "wrap", 0),
    "nearest": ("border", "border", 12),
    "grid-constant": ("zeros", "border", 13),
}


@planner.remembered
def plan_spline(step: Step) -> list[Plan] | None:
    """The passes of `step`. None for what only SciPy has: its "wrap", whose two ends overlap."""
    order, scipy_mode = int(step.mode[-1]), json.loads(step.options or "{}").get("mode", "nearest")
    if scipy_mode not in _BOUNDARIES:
        return None
    extension, edge, margin = _BOUNDARIES[scipy_mode]
    hop, plans = planner.forward_hop(step), []
    shape, stages = hop.input_shape, list(planner.unconfined_stages([hop]))
    if order < 2:
        edge = extension
    else:
        margins = (0, 0, 0, *[margin] * len(step.input_shape))[-3:]
        shape = tuple([length + 2 * own for length, own in zip(shape, margins)])
        shift = Stage(_create_translation([-own for own in margins]))
        plans.append(_create_plan(hop.input_shape, shape, [shift], f"prefilter{order}", extension))
        stages[-1] = Stage(_create_translation(margins) @ stages[-1].matrix)
    if scipy_mode == "constant":
        stages[-1] = Stage(stages[-1].matrix, None, "strict", (0, 0, 0), tuple([length - 1 for length in shape]))
    if order == 0:  # SciPy rounds ties up, not to even
        nudge = _create_translation([2 * TOLERANCE] * 3)
        stages.append(Stage(nudge if scipy_mode == "constant" else nudge @ stages.pop().matrix))
    mode = ("nearest", "linear")[order] if order < 2 else step.mode
    return [*plans, _create_plan(shape, hop.output_shape, stages, mode, edge)]


def _create_translation(offset: Sequence[float]) -> np.ndarray:
    return matrices.homogeneous(np.eye(3), offset)


def _create_plan(source_shape: Shape, shape: Shape, stages: list[Stage], mode: str, edge: str) -> Plan:
    view = tuple([AxisView(axis, 0, 1, length) for axis, length in enumerate(source_shape)])
    return Plan(source_shape, shape, view, tuple(stages), mode, edge, (0, 0, 0), planner.EVERYWHERE)
