"""From a run of steps to one `Plan`, forward or inverse."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from monai_inv.geometry import matrices
from monai_inv.geometry.matrices import Rows, Shape
from monai_inv.geometry.step import IndexMap, Step, index_map_of
from monai_inv.resample.cpu.taps import TOLERANCE
from monai_inv.resample.plan import AxisView, Deformation, Plan, Stage, Triple

_IDENTITY = matrices.identity(4)
_UNIT_ROWS = matrices.rows_of(_IDENTITY)
EVERYWHERE = ((-1e12,) * 3, (1e12,) * 3)


class Hop(NamedTuple):
    """A step lifted to 3D, in the direction in which it is executed."""

    input_shape: Shape
    output_shape: Shape
    output_to_input: np.ndarray
    index_map: IndexMap | None
    padding: str
    deformation: Deformation | None = None


def remembered[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache a function of a step or a tuple of steps. Deformed ones are left out: they are large, and never recur."""
    cached = functools.lru_cache(maxsize=128)(function)

    @functools.wraps(function)
    def call(steps: Any, *rest: Any) -> Result:
        deformed = steps.warp if type(steps) is Step else any(step.warp for step in steps)
        return function(steps, *rest) if deformed else cached(steps, *rest)

    return call


def lifted(shape: Sequence[int]) -> Shape:
    return (1, 1, 1, *shape)[-3:]


@remembered
def forward_hop(step: Step) -> Hop:
    deformation = Deformation(step.warp, step.output_shape, False) if step.warp and step.warp.values else None
    rows = _lifted_rows(step.output_to_input)
    index_map = None if deformation or (step.blur and any(step.blur)) else index_map_of(rows)
    padding = "constant" if index_map and step.padding == "zeros" else step.padding
    return Hop(lifted(step.input_shape), lifted(step.output_shape), np.array(rows), index_map, padding, deformation)


@remembered
def inverse_hop(step: Step) -> Hop:
    hop = forward_hop(step)
    matrix, deformation = np.linalg.inv(hop.output_to_input), hop.deformation and hop.deformation._replace(inverse=True)
    index_map = None if deformation else index_map_of(matrices.rows_of(matrix))
    padding = "border" if step.keeps_view else "constant"
    return Hop(hop.output_shape, hop.input_shape, matrix, index_map, padding, deformation)


@remembered
def plan_inverse(steps: tuple[Step, ...], mode: str) -> Plan:
    """The plan from the output of the last of `steps` back to the input of the first."""
    return plan([inverse_hop(step) for step in reversed(steps)], mode)


def plan(hops: Sequence[Hop], mode: str, blur: Triple = (0.0, 0.0, 0.0)) -> Plan:
    """One pass for `hops`, given in the order in which they act on the image."""
    view = [AxisView(axis, 0, 1, length) for axis, length in enumerate(hops[0].input_shape)]
    low = [0, 0, 0]  # where the view starts, in the output of the hops that it has absorbed
    absorbed = 0
    for hop in hops:
        if hop.index_map is None or (hop.padding != "constant" and pads(hop)):
            break
        view, low = _view_after(view, low, hop)
        absorbed += 1
    rest = hops[absorbed:]
    high = [start + axis.length - 1 for start, axis in zip(low, view)]

    chain = _Chain(hops[-1].output_shape)
    for hop in reversed(rest):
        chain.move(hop)
        if hop is not rest[0]:
            chain.confine(hop.padding, (0, 0, 0), [n - 1 for n in hop.input_shape])
    edge = rest[0].padding if rest else "constant"
    if edge != "constant" and tuple([axis.length for axis in view]) != rest[0].input_shape:
        chain.confine(edge, (0, 0, 0), [n - 1 for n in rest[0].input_shape])
        edge = "constant"
    stages, reach = chain.finish(low, high, cut=edge == "constant")

    widths = tuple(np.abs(rest[0].output_to_input[:3, :3]).max(axis=1)) if mode == "area" and rest else (1.0,) * 3
    edge = "border" if edge == "constant" else edge
    parity = tuple([start % 2 for start in low])
    return Plan(
        hops[0].input_shape, hops[-1].output_shape, tuple(view), stages, mode, edge, parity, reach, widths, blur
    )


def pads(hop: Hop) -> bool:
    """Whether a hop that only moves whole voxels reads outside its input."""
    for length, (output_axis, direction, first) in zip(hop.input_shape, hop.index_map or ()):
        if not (0 <= first < length and 0 <= first + direction * (hop.output_shape[output_axis] - 1) < length):
            return True
    return False


def tightened(plan: Plan) -> tuple[Plan, Step]:
    """The crop of the source that `plan` really reads, and the plan that reads from that crop."""
    start, shape, view, shift = [0, 0, 0], list(plan.source_shape), list(plan.view), [0, 0, 0]
    for index, axis in enumerate(() if plan.is_empty else plan.view):
        margin = 2 + plan.widths[index] / 2 + 4 * plan.blur[index] + 1
        first, last = math.floor(plan.reach[0][index] - margin), math.ceil(plan.reach[1][index] + margin)
        if plan.edge not in ("border", "zeros") and (first < 0 or last >= axis.length):
            first, last = 0, axis.length - 1  # a fold can land anywhere
        first, last = (min(max(end, 0), axis.length - 1) for end in (first, last))
        length = last - first + 1
        start[axis.axis] = axis.start + (first if axis.direction > 0 else -last)
        shape[axis.axis], shift[index] = length, first
        view[index] = AxisView(axis.axis, 0 if axis.direction > 0 else length - 1, axis.direction, length)
    tight = dataclasses.replace(
        plan,
        source_shape=tuple(shape),
        view=tuple(view),
        stages=_shifted(plan.stages, shift),
        parity=tuple((odd + first) % 2 for odd, first in zip(plan.parity, shift)),
        reach=(tuple(np.subtract(plan.reach[0], shift)), tuple(np.subtract(plan.reach[1], shift))),
    )
    return tight, Step.window(plan.source_shape, start, shape)


def unconfined_stages(hops: Sequence[Hop]) -> tuple[Stage, ...]:
    """The stages that take a point from the output of `hops` to their input, with no padding rule."""
    chain = _Chain(hops[-1].output_shape)
    for hop in reversed(hops):
        chain.move(hop)
    return chain.finish((0, 0, 0), (0, 0, 0), cut=False)[0]


class _Chain:
    """Collects stages from the output inward. Matrices are merged across every grid that no coordinate can leave."""

    def __init__(self, output_shape: Shape) -> None:
        self.stages: list[Stage] = []
        self.matrix = _IDENTITY  # not yet in a stage
        self.box: tuple[Sequence[float], Sequence[float]] = ((0, 0, 0), [n - 1 for n in output_shape])

    def move(self, hop: Hop) -> None:
        if hop.deformation and not hop.deformation.inverse:
            self._emit(Stage(self.matrix, hop.deformation), EVERYWHERE)
        self.matrix = hop.output_to_input if self.matrix is _IDENTITY else hop.output_to_input @ self.matrix
        if hop.deformation and hop.deformation.inverse:
            self._emit(Stage(self.matrix, hop.deformation), EVERYWHERE)

    def confine(self, padding: str, low: Sequence[float], high: Sequence[float]) -> None:
        lowest, highest = self._reach()
        overshoot = max([max(a - p, q - b) for a, b, p, q in zip(low, high, lowest, highest)])
        if overshoot <= TOLERANCE:
            return
        if padding in ("constant", "zeros"):
            padding = "constant" if overshoot > 0.5 + TOLERANCE else "border"
        box = (low, high)
        if padding in ("constant", "border"):
            box = tuple([min(max(p, a), b) for p, a, b in zip(end, low, high)] for end in (lowest, highest))  # type: ignore[assignment]
        self._emit(Stage(self.matrix, None, padding, tuple(low), tuple(high)), box)

    def finish(
        self, low: Sequence[int], high: Sequence[int], cut: bool
    ) -> tuple[tuple[Stage, ...], tuple[Triple, Triple]]:
        """The stages into a view from `low` to `high`, outside of which voxels are unseen if `cut`; and their reach."""
        if cut:
            self.confine("constant", low, high)
        lowest, highest = (tuple([p - a for p, a in zip(end, low)]) for end in self._reach())
        if self.matrix is not _IDENTITY or not self.stages:
            self.stages.append(Stage(self.matrix))
        return _shifted(tuple(self.stages), low), (lowest, highest)

    def _reach(self) -> tuple[Sequence[float], Sequence[float]]:
        if self.matrix is _IDENTITY:
            return self.box
        (low0, low1, low2), (high0, high1, high2) = self.box
        lowest, highest = [], []
        for a, b, c, offset in self.matrix.tolist()[:3]:
            centre = offset + (a * (low0 + high0) + b * (low1 + high1) + c * (low2 + high2)) / 2
            radius = (abs(a) * (high0 - low0) + abs(b) * (high1 - low1) + abs(c) * (high2 - low2)) / 2
            lowest.append(centre - radius)
            highest.append(centre + radius)
        return lowest, highest

    def _emit(self, stage: Stage, box: tuple[Sequence[float], Sequence[float]]) -> None:
        self.stages.append(stage)
        self.matrix, self.box = _IDENTITY, box


def _shifted(stages: tuple[Stage, ...], origin: Sequence[int]) -> tuple[Stage, ...]:
    """The same stages, ending in coordinates that are counted from `origin`."""
    if not any(origin):
        return stages
    if stages[-1].deformation:
        stages = (*stages, Stage(_IDENTITY))
    last = stages[-1]
    matrix = last.matrix.copy()
    matrix[:3, 3] -= origin
    low, high = (tuple([p - a for p, a in zip(end, origin)]) for end in (last.low, last.high))
    return (*stages[:-1], Stage(matrix, None, last.padding, low, high))


def _view_after(view: list[AxisView], low: list[int], hop: Hop) -> tuple[list[AxisView], list[int]]:
    new_view, new_low = list(view), list(low)
    for axis, start, (output_axis, direction, offset) in zip(view, low, hop.index_map or ()):
        end = start + axis.length - 1
        first, last = (start - offset, end - offset) if direction > 0 else (offset - end, offset - start)
        first, last = max(first, 0), min(last, hop.output_shape[output_axis] - 1)
        source_start = axis.start + (offset + direction * first - start) * axis.direction
        new_view[output_axis] = AxisView(axis.axis, source_start, axis.direction * direction, max(last - first + 1, 0))
        new_low[output_axis] = first
    return new_view, new_low


def _lifted_rows(rows: Rows) -> Rows:
    """Each new leading output axis runs along an input axis of length 1: a new one, or one that the step drops."""
    missing = 4 - len(rows[0])
    if not missing:
        return rows
    zeros, units = (0.0,) * missing, iter(_UNIT_ROWS)
    empty = ((),) * (4 - len(rows))
    return tuple([zeros + row if any(row) else next(units) for row in empty + rows])
