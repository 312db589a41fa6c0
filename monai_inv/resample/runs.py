"""Forward execution: steps are cut into the fewest runs that each give the step-by-step result in one pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from monai_inv.geometry.step import Step
from monai_inv.resample import library, planner
from monai_inv.resample.executor import execute, fill_values
from monai_inv.resample.plan import Output, Plan
from monai_inv.resample.splines import plan_spline

_KEEP_DTYPE = ("nearest", "label", "spline0")
_WORTH_CROPPING = 2**14  # voxels; fewer take less time to compute than to plan around


@dataclass
class _Run:
    steps: list[Step] = field(default_factory=list)
    mode: str | None = None  # of the steps that interpolate
    blur: tuple[float, ...] = (0.0, 0.0, 0.0)
    padded: bool = False
    fill: float | None = None
    by_library: bool = False
    plan: Plan | None = None

    def take(self, step: Step) -> bool:
        """Add the step, unless that would change the result."""
        hop = planner.forward_hop(step)
        interpolates = hop.index_map is None
        padded = not interpolates and planner.pads(hop)
        by_library = step.mode.startswith("spline") or (step.padding == "library" and padded)
        fill = step.fill if hop.padding in ("constant", "zeros") and (padded or interpolates) else None
        blurs = bool(step.blur and any(step.blur))
        mode = step.mode
        if self.steps and (by_library or self.by_library):
            return False
        if fill is not None and self.fill is not None and fill != self.fill:
            return False
        if interpolates and self.mode:
            mode, earlier = ("linear" if name == "area" else name for name in (mode, self.mode))
            if not step.merges or mode != earlier or blurs or any(self.blur):
                return False
        elif interpolates and self.padded:
            return False  # taps would have to blend with that padding
        self.steps.append(step)
        self.mode = mode if interpolates else self.mode
        self.blur = (0.0, 0.0, 0.0, *(step.blur or ()))[-3:] if blurs else self.blur
        self.fill = self.fill if fill is None else fill
        self.padded |= padded
        self.by_library = by_library
        return True


def apply_steps(voxels: torch.Tensor, steps: tuple[Step, ...]) -> torch.Tensor:
    """New channel-first voxels: `voxels` after `steps`. They are float32 unless every mode keeps the values."""
    for run in _planned_runs(steps):
        dtype = output_dtype(voxels.dtype, run.steps)
        if run.plan is None:
            voxels = _apply_unfused(voxels.reshape(-1, *run.steps[0].input_shape), run.steps[0], dtype)
        else:
            working = voxels.dtype if run.mode == "label" else dtype  # labels are chosen by value, then cast
            voxels = execute(run.plan, voxels, Output(working, fill_values(run.fill, voxels.shape[0], working)))
            voxels = voxels if working == dtype else voxels.to(dtype)
    shape = steps[-1].output_shape
    return voxels if voxels.ndim == len(shape) + 1 else voxels.view(-1, *shape)


def _apply_unfused(voxels: torch.Tensor, step: Step, dtype: torch.dtype) -> torch.Tensor:
    plans = plan_spline(step) if step.mode.startswith("spline") and not voxels.is_cpu else None
    if plans is None:
        return library.apply_step(voxels, step).to(dtype)
    for plan in plans:
        voxels = execute(plan, voxels, Output(dtype))
    return voxels


def output_dtype(dtype: torch.dtype, steps: Sequence[Step]) -> torch.dtype:
    for step in steps:
        if step.blur or step.mode not in _KEEP_DTYPE:
            return torch.float32
    return dtype


def _planned_runs(steps: tuple[Step, ...]) -> list[_Run]:
    runs = [_Run()]
    for step in steps:
        if not runs[-1].take(step):
            runs.append(_Run())
            runs[-1].take(step)
    # From the last run back, so that each computes only what the next one reads.
    crop: tuple[Step, ...] = ()
    for index, run in reversed(list(enumerate(runs))):
        if run.by_library:
            continue
        run.plan, crop = _plan((*run.steps, *crop), run.mode or "nearest", run.blur), ()
        if index and not runs[index - 1].by_library and math.prod(run.plan.source_shape) > _WORTH_CROPPING:
            run.plan, needed = planner.tightened(run.plan)
            crop = (needed,)
    return runs


@planner.remembered
def _plan(steps: tuple[Step, ...], mode: str, blur: tuple[float, ...]) -> Plan:
    return planner.plan([planner.forward_hop(step) for step in steps], mode, blur)
