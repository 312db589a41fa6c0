"""Running a plan with the executor that suits the data."""

import math
from typing import Any

import numpy as np
import torch

from monai_inv.convert import convert_data_type
from monai_inv.errors import GeometryError, MonaiInvError
from monai_inv.resample import portable
from monai_inv.resample.cpu import executor as cpu
from monai_inv.resample.cpu.elements import runs_numba
from monai_inv.resample.gpu.availability import import_gpu_module, runs_triton
from monai_inv.resample.plan import Output, Plan

MAX_ELEMENTS = 2**36


def execute(plan: Plan, voxels: torch.Tensor, output: Output) -> torch.Tensor:
    """A new contiguous (channels, *plan.shape) tensor from channel-first `voxels`, on their device."""
    channels = 1 if output.argmax else voxels.shape[0]
    if channels * math.prod(plan.shape) > MAX_ELEMENTS:
        raise GeometryError(
            f"an output of shape {(channels, *plan.shape)} is too large to be meant (the limit is {MAX_ELEMENTS} "
            "elements). Check the sizes, and that spacings are in mm."
        )
    if voxels.is_complex() and not (plan.mode == "nearest" and output.dtype == voxels.dtype):
        raise MonaiInvError(f"cannot interpolate {voxels.dtype}. Put the real and imaginary parts in two channels.")
    if voxels.ndim < 4:
        voxels = voxels.view(len(voxels), *plan.source_shape) if voxels.ndim == 2 else voxels.unsqueeze(1)
    if voxels.is_complex():
        return portable.execute(plan, voxels, output)
    needs_gradient = voxels.requires_grad and torch.is_grad_enabled() and not output.reduces
    if runs_triton(voxels.device):
        gpu = import_gpu_module("executor")
        if gpu.supports(plan, voxels, output, needs_gradient):
            if output.defaults and output.defaults.is_nearest_for_labels and plan.mode != "linear":
                plan, output = _resolve_defaults(plan, voxels, output)
            return gpu.execute(plan, voxels, output, needs_gradient)
    plan, output = _resolve_defaults(plan, voxels, output)
    if runs_numba(voxels) and not needs_gradient:
        return cpu.execute(plan, voxels, output)
    return portable.execute(plan, voxels, output)


def _resolve_defaults(plan: Plan, voxels: torch.Tensor, output: Output) -> tuple[Plan, Output]:
    """Evaluate `output.defaults` on the host."""
    if (defaults := output.defaults) is None:
        return plan, output
    if defaults.is_nearest_for_labels and defaults.test.is_label_map:
        plan = plan.nearest
    if defaults.fills_minimum and (fill := defaults.compute_fill(voxels)):
        return plan, Output(output.dtype, torch.full(voxels.shape[:1], fill, dtype=output.dtype))
    return plan, Output(output.dtype, output.fill)


def seen_mask(plan: Plan, device: torch.device) -> torch.Tensor:
    """(1, *plan.shape) bool: the output voxels that a nearest `plan` does not fill."""
    ones = torch.ones((), dtype=torch.bool, device=device).expand(1, *plan.source_shape)
    return execute(plan, ones, Output(torch.bool))


def fill_values(fill: Any, channels: int, dtype: torch.dtype) -> torch.Tensor | None:
    """A scalar or per-channel `fill` as `Output` takes it. A value that `dtype` cannot hold is an error."""
    if fill is None or (type(fill) in (int, float) and fill == 0):
        return None
    numbers = convert_data_type([fill], np.ndarray, wrap_sequence=True)[0].ravel()
    if len(numbers) not in (1, channels):
        raise MonaiInvError(
            f"`fill` must be one value, or one for each of the {channels} channels, got {len(numbers)}."
        )
    cast = torch.from_numpy(numbers).to(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        fits = bool((cast.isfinite().numpy() == np.isfinite(numbers)).all())
    else:
        fits = cast.tolist() == numbers.tolist()
    if not fits:
        raise MonaiInvError(
            f"the fill value {numbers.tolist()} does not fit the output's dtype, {dtype}. "
            "Choose one that does, or convert the data first."
        )
    return cast.expand(channels).contiguous()
