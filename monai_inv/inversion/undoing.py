"""Undoing operations on plain voxels: the choice of mode and fill, and the one pass."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_inv.errors import GeometryError, MonaiInvError, TraceError
from monai_inv.geometry import Step
from monai_inv.resample import values
from monai_inv.resample.defaults import LabelMapTest, ValueDefaults
from monai_inv.resample.executor import execute, fill_values, seen_mask
from monai_inv.resample.plan import Output, Plan
from monai_inv.resample.planner import forward_hop, plan_inverse
from monai_inv.trace import Trace
from monai_inv.trace.modes import choose
from monai_inv.trace.operations import Foreign, Intensity, Layout, Spatial

_MODES = {name: name for name in ("nearest", "linear", "cubic", "label")} | {
    "bilinear": "linear",
    "trilinear": "linear",
    "bicubic": "cubic",
}
# What each recorded mode is inverted with, from the lowest order to the highest.
_INVERSE_OF = {
    **dict.fromkeys(("nearest", "spline0"), "nearest"),
    "label": "label",
    **dict.fromkeys(("linear", "area", "spline1"), "linear"),
    **dict.fromkeys(("cubic", "bicubic", "spline2", "spline3", "spline4", "spline5"), "cubic"),
}
_ORDER = ("nearest", "label", "linear", "cubic")


class Options(NamedTuple):
    """The arguments of `invert`. `default_mode` applies where they do not decide.

    It is "nearest", "recorded", "own" (the recorded mode, but nearest for label maps) or "by value" (linear, but
    nearest for label maps). `label_test` covers all the items of a call; None stands for the one item. With
    `fills_below_zero`, the default fill of scores that are no probabilities is negative.
    """

    mode: str | None = None
    argmax: bool = False
    threshold: float | None = None
    fill: Any = None
    intensity: bool = False
    rescale: bool = False
    ignore_affine: bool = False
    default_mode: str = "by value"
    label_test: LabelMapTest | None = None
    fills_below_zero: bool = False

    @property
    def reduces(self) -> bool:
        return self.argmax or self.threshold is not None


def undo(voxels: torch.Tensor, trace: Trace, options: Options) -> torch.Tensor:
    """New voxels on the trace's source grid."""
    given, (channels, *shape) = voxels, voxels.shape or (0,)
    steps: list[Step] = []
    if options.intensity and options.label_test is None and voxels.is_floating_point():
        options = options._replace(label_test=LabelMapTest([voxels]))  # of the values as they were given
    if tuple(shape) != trace.grid.shape or not channels:
        if not (options.rescale and len(shape) == trace.grid.ndim and channels):
            raise shape_error(tuple(voxels.shape), trace.grid.shape)
        steps.append(Step.resize(trace.grid.shape, shape))
    for operation in reversed(trace.operations):
        if isinstance(operation, Spatial):
            steps[:0] = operation.steps
        elif isinstance(operation, Foreign):
            raise operation.error()
        elif isinstance(operation, Intensity) and options.intensity:
            voxels = _undo_intensity(voxels, operation)  # a linear map commutes with interpolation
        elif isinstance(operation, Layout):
            if steps:
                voxels = _undo_steps(voxels, tuple(steps), options._replace(argmax=False, threshold=None))
            voxels, steps = _undo_layout(voxels, operation), []
    is_new = not steps and voxels.untyped_storage().data_ptr() != given.untyped_storage().data_ptr()
    if is_new and options.mode is None and not options.reduces:
        return voxels
    return _undo_steps(voxels, tuple(steps or [Step.identity(tuple(voxels.shape[1:]))]), options)


def shape_error(shape: tuple[int, ...], expected: tuple[int, ...]) -> GeometryError:
    if len(shape) == len(expected):
        fix = "Add the channel axis, as in data[None]."
    elif len(shape) == len(expected) + 2:
        fix = "This looks like a batch: pass one item, as in data[0], or pass the collated batch as `like`."
    elif shape[:-1] == expected:
        fix = "Put the channel axis first."
    else:
        fix = "If it covers the same field of view at another resolution, pass rescale=True to invert."
    return GeometryError(f"expected data of shape (channels, {', '.join(map(str, expected))}), got {shape}. {fix}")


def _undo_steps(voxels: torch.Tensor, steps: tuple[Step, ...], options: Options) -> torch.Tensor:
    interpolating = [step for step in steps if forward_hop(step).index_map is None]
    mode = _mode(voxels, interpolating, options)
    plan = plan_inverse(steps, mode if interpolating else "nearest")
    if options.reduces:
        output = _reduced_output(len(voxels), mode, options)
        fill = fill_values(options.fill, 1 if options.argmax else len(voxels), output.dtype)
    else:
        keeps_dtype = mode in ("nearest", "label") or voxels.is_floating_point() or not interpolating
        dtype = voxels.dtype if keeps_dtype else torch.float32
        defaults = _create_value_defaults(voxels, plan, options)
        output, fill = Output(dtype, fill_values(options.fill, voxels.shape[0], dtype), defaults=defaults), None
    result = execute(plan, voxels, output)
    if fill is not None:
        unseen = seen_mask(plan_inverse(steps, "nearest"), result.device)[0].logical_not_()
        for channel, value in zip(result, fill.tolist()):
            channel.masked_fill_(unseen, value)
    shape = steps[0].input_shape
    return result if len(shape) == 3 else result.view(len(result), *shape)


def _mode(voxels: torch.Tensor, interpolating: Sequence[Step], options: Options) -> str:
    if options.mode is not None:
        return choose("mode", options.mode, _MODES)
    if options.reduces or voxels.requires_grad:
        return "linear"
    if options.default_mode == "nearest" or not interpolating:
        return "nearest"
    if options.default_mode == "recorded" or (options.default_mode == "own" and voxels.is_floating_point()):
        return max((choose("mode", step.mode, _INVERSE_OF) for step in interpolating), key=_ORDER.index)
    return "linear" if voxels.is_floating_point() else "nearest"


def _create_value_defaults(voxels: torch.Tensor, plan: Plan, options: Options) -> ValueDefaults | None:
    """None where the values decide nothing, as for integers: they are label maps, whose fill is 0."""
    if not voxels.is_floating_point():
        return None
    if options.mode is None:
        may_be_labels = options.default_mode != "recorded" and not voxels.requires_grad
    else:
        may_be_labels = options.mode in ("nearest", "label")
    is_nearest_for_labels = may_be_labels and plan.mode in ("linear", "cubic")
    fills_minimum = options.fill is None and plan.may_fill
    if not (is_nearest_for_labels or fills_minimum):
        return None
    test = options.label_test or LabelMapTest([voxels])
    return ValueDefaults(test, is_nearest_for_labels, fills_minimum, may_be_labels, options.fills_below_zero)


def _reduced_output(channels: int, mode: str, options: Options) -> Output:
    if mode == "label" or (options.argmax and options.threshold is not None):
        raise MonaiInvError("choose one of argmax=True, threshold and mode='label'; each makes labels in its own way.")
    if options.threshold is not None:
        if np.ndim(options.threshold) or isinstance(options.threshold, str) or math.isnan(options.threshold):
            raise MonaiInvError(f"`threshold` must be one number, got {options.threshold!r}.")
        return Output(torch.uint8, threshold=float(options.threshold))
    if channels == 1:
        raise MonaiInvError(
            "argmax=True needs 2 or more channels of class scores, got 1. For one channel of scores use threshold, "
            "and for a label map mode='label'."
        )
    return Output(torch.uint8 if channels <= 2**8 else torch.int16 if channels <= 2**15 else torch.int32, argmax=True)


def _undo_intensity(voxels: torch.Tensor, operation: Intensity) -> torch.Tensor:
    if not operation.undoable:
        raise TraceError(
            f"cannot undo {operation.name}: how it changed the values is not on record, or varied by voxel or between "
            "images that were then joined. Leave out intensity=True, or use an intensity transform of monai_inv."
        )
    maps = [values.LinearMap(factor=scale, offset=offset) for scale, offset in zip(operation.scale, operation.offset)]
    if len(set(maps)) > 1 and len(maps) != len(voxels):
        raise TraceError(
            f"cannot undo {operation.name}: it scaled {len(maps)} channels separately, but the data has {len(voxels)}. "
            "Leave out intensity=True, or invert data with the image's channels."
        )
    dtype = torch.float64 if voxels.dtype == torch.float64 else torch.float32
    return values.map_linearly(voxels, maps if len(maps) == len(voxels) else maps[:1], dtype, operation.only_nonzero)


def _undo_layout(voxels: torch.Tensor, operation: Layout) -> torch.Tensor:
    dropped = [axis for axis in range(len(operation.shape) + 1) if axis not in operation.axes]
    restored = voxels.reshape(*voxels.shape, *[1] * len(dropped))
    if restored.ndim == len(operation.shape) + 1:
        restored = restored.permute(np.argsort([*operation.axes, *dropped]).tolist())
    if tuple(restored.shape[1:]) != operation.shape:
        raise TraceError(
            f"cannot undo {operation.name}: shape {tuple(voxels.shape)} does not lead to {operation.shape}."
        )
    return restored
