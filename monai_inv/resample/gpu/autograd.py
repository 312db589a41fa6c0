"""`monai_inv::resample`, the differentiable operator. Resampling is linear, so its gradient is its adjoint."""

import itertools
from typing import Any

import torch

from monai_inv.resample.gpu.launching import Passes, run_passes
from monai_inv.resample.gpu.packing import Launch

_NAME = "monai_inv::resample"
torch.library.define(
    _NAME,
    "(Tensor source, Tensor? settings, ScalarType dtype, Tensor[] plans, int[] launches, Tensor[] adjoint_plans, "
    "int[] adjoint_launches) -> Tensor",
)


def resample_with_gradient(
    source: torch.Tensor, settings: torch.Tensor | None, dtype: torch.dtype, passes: Passes, adjoint_passes: Passes
) -> torch.Tensor:
    """`run_passes`, recorded by autograd. Both lists of passes must be packed for contiguous input."""
    return torch.ops.monai_inv.resample(source, settings, dtype, *_flatten(passes), *_flatten(adjoint_passes))


def _flatten(passes: Passes) -> tuple[list[torch.Tensor], list[int]]:
    return [plan for _, plan in passes], [number for launch, _ in passes for number in launch]


def _run(source: torch.Tensor, settings: Any, dtype: torch.dtype, plans: list, launches: list, *_: Any) -> torch.Tensor:
    passes = list(zip(map(Launch._make, itertools.batched(launches, len(Launch._fields))), plans))
    return run_passes(passes, source.contiguous(), settings, dtype)


def _create_fake_output(source: torch.Tensor, _: Any, dtype: torch.dtype, plans: list, launches: list, *__: Any) -> Any:
    return source.new_empty((source.shape[0], *launches[-3:]), dtype=dtype)


def _save_context(ctx: Any, inputs: tuple, output: torch.Tensor) -> None:
    source, _, _, plans, ctx.launches, adjoint_plans, ctx.adjoint_launches = inputs
    ctx.dtype, ctx.pass_count = source.dtype, len(plans)
    ctx.save_for_backward(*plans, *adjoint_plans)


def _compute_gradient(ctx: Any, gradient: torch.Tensor) -> tuple:
    """The same operator with the two directions swapped, so higher derivatives need no more code."""
    saved = list(ctx.saved_tensors)
    plans, adjoint_plans = saved[: ctx.pass_count], saved[ctx.pass_count :]
    result = torch.ops.monai_inv.resample(
        gradient, None, ctx.dtype, adjoint_plans, ctx.adjoint_launches, plans, ctx.launches
    )
    return result, None, None, [None] * len(plans), None, [None] * len(adjoint_plans), None


torch.library.impl(_NAME, "default", _run)
torch.library.register_fake(_NAME, _create_fake_output)
torch.library.register_autograd(_NAME, _compute_gradient, setup_context=_save_context)
