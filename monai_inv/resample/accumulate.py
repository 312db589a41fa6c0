"""Resampling a prediction and adding it to a `Tally`, with the executor that suits the data."""

import torch

from monai_inv.resample.cpu import executor as cpu
from monai_inv.resample.cpu.elements import runs_numba
from monai_inv.resample.cpu.tallying import add_rows
from monai_inv.resample.executor import execute, seen_mask
from monai_inv.resample.gpu.availability import import_gpu_module, runs_triton
from monai_inv.resample.plan import Output, Plan
from monai_inv.resample.tally import Tally, add_values


def accumulate(
    plan: Plan, scores: torch.Tensor, tally: Tally, order: tuple[int, ...], volumes: torch.Tensor | None = None
) -> None:
    """Add `scores`, resampled by `plan`, to `tally` at the voxels that the plan sees.

    Args:
        plan: an inverse plan, linear or nearest. So its only padding rules are "constant" and "border".
        scores: (channels, *plan.source_shape) float32, float16 or bfloat16, of any strides, on the tally's device.
        tally: of shape `plan.shape`.
        order: channel `c` of the tally takes channel `order[c]` of `scores`. It is its own inverse.
        volumes: (channels,) int64 on that device. Gains the number of seen voxels that belong to each tally channel.
    """
    if runs_triton(scores.device) and (gpu := import_gpu_module("executor")).can_locate(plan):
        return gpu.accumulate(plan, scores, tally, order, volumes)
    if runs_numba(scores):
        return cpu.accumulate(plan, scores, tally, order, volumes)
    accumulate_with_torch(plan, scores, tally, order, volumes)


def accumulate_values(tally: Tally, values: torch.Tensor, seen: torch.Tensor) -> None:
    """`add_values`, in one pass on the CPU."""
    (add_rows if values.is_cpu else add_values)(tally, values.contiguous(), seen)


def accumulate_with_torch(
    plan: Plan, scores: torch.Tensor, tally: Tally, order: tuple[int, ...], volumes: torch.Tensor | None = None
) -> None:
    """`accumulate` on any device, by way of one resampled copy."""
    scores = scores if order == tuple(range(len(scores))) else scores[list(order)]
    values = execute(plan, scores, Output(torch.float32))
    if plan.mode != "nearest":
        # Weights add up to 1 only within rounding, and a constant must stay exactly that.
        low, high = (end.float().view(-1, 1, 1, 1) for end in scores.flatten(1).aminmax(dim=1))
        values.clamp_(low.where(low == low, -torch.inf), high.where(high == high, torch.inf))
    add_values(tally, values, seen_mask(plan.nearest, scores.device), volumes)
