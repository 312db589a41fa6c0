"""Uploading packed plans and launching kernels, without ever waiting for the device."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl

from monai_inv.resample.gpu import header, kernels, paired, tallying
from monai_inv.resample.gpu.packing import BLOCK_SIZES, Kernel, Launch, Request, pack_request

Passes = Sequence[tuple[Launch, torch.Tensor]]

_KERNELS = {
    Kernel.GATHER: kernels.gather,
    Kernel.INTERPOLATE: kernels.interpolate,
    Kernel.INTERPOLATE_PAIRS: paired.interpolate_pairs,
    Kernel.SCATTER: kernels.scatter,
    Kernel.ACCUMULATE: tallying.accumulate,
}
# A CUDA graph repeats its uploads in every replay, so their host buffers are never freed.
_captured_buffers: list[torch.Tensor] = []


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Queued on the current stream. From pinned memory, since a copy from any other may wait for that stream."""
    with torch.inference_mode(False):  # autograd may save the result in a later call
        tensor = torch.from_numpy(array)
        if device.type == "cuda":
            tensor = tensor.pin_memory()
            if torch.cuda.is_current_stream_capturing():
                _captured_buffers.append(tensor)
        return tensor.to(device, non_blocking=True)


def get_cached_upload[Result](
    function: Callable[[Any, torch.device], Result], key: Hashable, device: torch.device
) -> Result:
    """`function(key, device)`, which uploads. Cached by stream, since only that one is ordered after the upload."""
    if device.type != "cuda":
        return _call_cached(function, key, device, 0)
    if torch.cuda.is_current_stream_capturing():  # a graph must not point into a cache that evicts
        return function(key, device)
    return _call_cached(function, key, device, torch._C._cuda_getCurrentRawStream(device.index))


@functools.lru_cache(maxsize=128)
def _call_cached(function: Callable, key: Hashable, device: torch.device, stream: int) -> Any:
    return function(key, device)


def get_passes(request: Request, device: torch.device) -> Passes:
    """The launches of `request`, each with its packed plan on `device`."""
    if request.plan.is_deformed:  # large, and never recurring
        return _upload_passes(request, device)
    return get_cached_upload(_upload_passes, request, device)


def _upload_passes(request: Request, device: torch.device) -> Passes:
    return [(launch, upload(words, device)) for launch, words in pack_request(request)]


def run_passes(passes: Passes, source: torch.Tensor, settings: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """A new contiguous tensor of `dtype`. `settings`, which holds the fill, applies to the last pass."""
    for index, (launch, plan) in enumerate(passes, 1):
        is_last, working = index == len(passes), torch.float64 if launch.is_float64 else torch.float32
        shape = (1 if launch.reduction == header.ARGMAX.value else source.shape[0], *launch[-3:])
        if launch.kernel == Kernel.SCATTER:
            output = source.new_zeros(shape, dtype=working)
        else:
            output = source.new_empty(shape, dtype=dtype if is_last else working)
        launch_kernel(launch, source, output, plan, settings if is_last and settings is not None else plan)
        source = output
    return source if source.dtype == dtype else source.to(dtype)


def launch_kernel(launch: Launch, source: torch.Tensor, *tensors: torch.Tensor) -> None:
    kernel, constants = _get_variant(launch[:6], BLOCK_SIZES[launch.kernel])  # type: ignore[index]
    with torch.cuda.device_of(source):  # Triton launches on the current device, on its current stream
        kernel[launch.grid_x, launch.grid_y, launch.grid_z](source, *tensors, **constants)


@functools.cache
def _get_variant(variant: tuple[int, ...], block_size: tuple[int, int]) -> tuple[Any, dict]:
    kernel_id, geometry, span, reduction, is_float64, has_int64_offsets = variant
    kernel = _KERNELS[Kernel(kernel_id)]
    constants = {
        "GEOMETRY": geometry,
        "SPAN": span,
        "REDUCTION": reduction,
        "WORKING": tl.float64 if is_float64 else tl.float32,
        "INDEX": tl.int64 if has_int64_offsets else tl.int32,
        "BLOCK": block_size[0],
    }
    # These need too many registers for more than one element in a thread.
    is_large = span > 2 or geometry == header.DEFORMED.value or (kernel_id, span) == (Kernel.GATHER, 2)
    # Without fusion the compiler rounds where the interpreter does, and alike in every variant.
    options = {"num_warps": block_size[0] // 32 if is_large else block_size[1], "enable_fp_fusion": False}
    return kernel, {name: value for name, value in constants.items() if name in kernel.arg_names} | options
