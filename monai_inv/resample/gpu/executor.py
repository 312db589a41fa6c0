"""Running a plan on CUDA tensors: which plans the kernels cover, and what each call asks of them."""

import math

import numpy as np
import torch

from monai_inv.resample.cpu.stages import INVERSE_FIELD, deformation_table
from monai_inv.resample.defaults import LabelMapTest, ValueDefaults
from monai_inv.resample.gpu import header
from monai_inv.resample.gpu.autograd import resample_with_gradient
from monai_inv.resample.gpu.launching import get_cached_upload, get_passes, launch_kernel, run_passes, upload
from monai_inv.resample.gpu.packing import Kernel, Request
from monai_inv.resample.gpu.values import FLOAT_DTYPES, INTEGER_DTYPES, READABLE_DTYPES, summarize_scores
from monai_inv.resample.plan import Output, Plan
from monai_inv.resample.tally import Tally

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_GRID_SIZE = 2**16 - 1  # CUDA's limit on the second and third dimensions of a launch
_MAX_AXIS_LENGTH = 2**29  # indices, and periods of twice an axis, are int32


def supports(plan: Plan, voxels: torch.Tensor, output: Output, needs_gradient: bool) -> bool:
    """Whether a kernel covers this call. Any other goes to the torch executor."""
    if not (voxels.shape[0] and can_locate(plan)):
        return False
    if needs_gradient:
        is_atomic = plan.view_axes is None  # so the order of additions varies
        if plan.mode == "label" or (is_atomic and torch.are_deterministic_algorithms_enabled()):
            return False
        if torch._C._are_functorch_transforms_active() or max(plan.source_shape[:2]) > _MAX_GRID_SIZE:
            return False
    is_readable = voxels.dtype in READABLE_DTYPES or voxels.dtype == torch.bool
    if plan.picks(voxels.dtype, output):
        return plan.mode == "nearest" or is_readable
    return is_readable and plan.mode != "label" and output.dtype in (INTEGER_DTYPES if output.reduces else FLOAT_DTYPES)


def can_locate(plan: Plan) -> bool:
    """Whether the kernels can find the taps of `plan`. They do not search a folded field for second solutions."""
    if plan.is_empty or max(plan.shape[:2]) > _MAX_GRID_SIZE or max(*plan.shape, *plan.source_shape) > _MAX_AXIS_LENGTH:
        return False
    if plan.view_axes is not None:
        return True
    tables = (deformation_table(stage.deformation) for stage in plan.stages if stage.deformation)
    is_folded = any(kind == INVERSE_FIELD and layout[-1] for kind, layout, _ in tables)
    return not (is_folded or plan.mode == "area" or any(plan.blur))


def execute(plan: Plan, voxels: torch.Tensor, output: Output, needs_gradient: bool = False) -> torch.Tensor:
    """See `resample.executor.execute`. The caller has asked `supports`."""
    device, settings = voxels.device, _create_settings(voxels, output)
    is_float64 = voxels.dtype == torch.float64 and output.dtype != torch.float32
    is_gather = plan.picks(voxels.dtype, output)
    kernel = Kernel.GATHER if is_gather else Kernel.INTERPOLATE
    if needs_gradient:
        strides = tuple([math.prod(plan.source_shape[axis:]) for axis in range(4)])
        adjoint = Request(Kernel.SCATTER, plan, voxels.shape[0], strides, is_float64)
        passes = get_passes(adjoint._replace(kernel=kernel, is_float64=is_float64 and not is_gather), device)
        return resample_with_gradient(voxels.resolve_neg(), settings, output.dtype, passes, get_passes(adjoint, device))

    source = voxels.resolve_neg()
    if source.dtype == torch.bool or (is_gather and plan.mode == "nearest"):
        source = source.view(_BITS[source.itemsize])  # one variant for all dtypes of a size
    if is_gather:
        passes = get_passes(Request(kernel, plan, source.shape[0], source.stride()), device)
        return run_passes(passes, source, settings, source.dtype).view(output.dtype)
    reduction = header.ARGMAX if output.argmax else header.VALUES if output.threshold is None else header.MASK
    is_nearest_for_labels = output.defaults is not None and output.defaults.is_nearest_for_labels
    options = (is_float64, reduction.value, output.threshold or 0.0, is_nearest_for_labels)
    passes = get_passes(Request(kernel, plan, source.shape[0], source.stride(), *options), device)
    return run_passes(passes, source, settings, output.dtype)


def _create_settings(voxels: torch.Tensor, output: Output) -> torch.Tensor | None:
    """The call's settings on the device, or None for the default: see `header`."""
    settings = None
    if output.fill is not None:
        words = (*[0] * header.FILL_STRIDE.value, 1, *output.fill.view(_BITS[output.fill.itemsize]).tolist())
        settings = get_cached_upload(_upload_words, words, voxels.device)
    if (defaults := output.defaults) is None:
        return settings
    settings = _create_empty_settings(voxels) if settings is None else settings.clone()
    first, *others = defaults.test.tensors
    is_whole_call = not others and first.data_ptr() == voxels.data_ptr() and first.numel() == voxels.numel()
    if is_whole_call or defaults.fills_minimum:
        summarize_scores(voxels, settings, defaults)
    if not is_whole_call:
        flag_count = header.HAS_SMALL_VALUE.value + 1
        settings[:flag_count] = _evaluate_on_device(defaults.test, voxels)[:flag_count]
    return settings


def _create_empty_settings(voxels: torch.Tensor) -> torch.Tensor:
    return voxels.new_zeros(header.FILL.value + 1, dtype=torch.int64)


def _evaluate_on_device(test: LabelMapTest, voxels: torch.Tensor) -> torch.Tensor:
    """Settings with the flags of all the tensors of `test`, on the device of `voxels`."""
    if voxels.device not in test.device_results:
        settings = test.device_results[voxels.device] = _create_empty_settings(voxels)
        for tensor in test.tensors:
            summarize_scores(tensor.to(voxels.device), settings, ValueDefaults(test))
    return test.device_results[voxels.device]


def _upload_words(words: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return upload(np.array(words, np.int64), device)


def accumulate(
    plan: Plan, scores: torch.Tensor, tally: Tally, order: tuple[int, ...], volumes: torch.Tensor | None = None
) -> None:
    """See `resample.accumulate`. The caller has asked `can_locate`."""
    flags = header.IS_EXCLUSIVE.value * (tally.threshold is None) + header.HAS_VOLUMES.value * (volumes is not None)
    flags += header.HAS_SQUARES.value * (tally.squares is not None)
    flags += header.HAS_ENTROPY.value * (tally.entropy is not None)
    options = {"threshold": tally.threshold or 0.0, "flags": flags, "channel_order": order}
    request = Request(Kernel.ACCUMULATE, plan, scores.shape[0], scores.stride(), **options)
    ((launch, packed),) = get_passes(request, scores.device)
    # In place of a statistic that is not kept, the kernel gets any tensor of its type.
    statistics = [tally.mean if each is None else each for each in (tally.mean, tally.squares, tally.entropy)]
    launch_kernel(
        launch, scores.resolve_neg(), tally.count, *statistics, packed if volumes is None else volumes, packed
    )
