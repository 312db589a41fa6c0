"""Single passes over the values of a CUDA tensor: what decides an inverse's defaults, moments, and a linear map."""

import numpy as np
import torch
import triton
import triton.language as tl

from monai_inv.resample.cpu.values import in_memory_order
from monai_inv.resample.defaults import ValueDefaults, get_fraction_limit, get_logit_margin
from monai_inv.resample.gpu.elements import any_of, convert, read
from monai_inv.resample.gpu.header import FILL, HAS_FRACTION, HAS_SMALL_VALUE, LABEL_FILL, MINIMUM_FILL, ZERO_FILL
from monai_inv.resample.gpu.launching import upload

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
READABLE_DTYPES = (*FLOAT_DTYPES, *INTEGER_DTYPES)
_BLOCK = 4096


def _to_dense(voxels: torch.Tensor) -> torch.Tensor:
    voxels = voxels.detach().resolve_neg()
    return voxels if voxels.is_contiguous() else in_memory_order(voxels)[0]


def summarize_scores(voxels: torch.Tensor, settings: torch.Tensor, defaults: ValueDefaults) -> None:
    """Set the flags of `settings` for `voxels` and, if `defaults` asks for that, lower its FILL from 0."""
    flags = defaults.fills_minimum + 2 * defaults.fills_zero_for_labels + 4 * defaults.fills_below_zero
    limits = {"FRACTION_LIMIT": get_fraction_limit(voxels.dtype), "MARGIN": get_logit_margin(voxels.dtype)}
    with torch.cuda.device_of(voxels):
        grid = (-(-voxels.numel() // _BLOCK),)
        _summarize_scores[grid](_to_dense(voxels), settings, voxels.numel(), flags, BLOCK=_BLOCK, **limits)


@triton.jit(do_not_specialize=["length", "flags"])
def _summarize_scores(
    source: tl.tensor,
    settings: tl.tensor,
    length: tl.tensor,
    flags: tl.tensor,
    FRACTION_LIMIT: tl.constexpr,
    MARGIN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    fills_minimum, fills_zero_for_labels, fills_below_zero = (flags & 1) != 0, (flags & 2) != 0, (flags & 4) != 0
    start = tl.program_id(0).to(tl.int64) * BLOCK
    # Other programs write this flag, so threads can disagree on it: it may mask a load, but not decide a branch.
    is_undecided = tl.load(settings + HAS_FRACTION, volatile=True) == 0
    is_needed = is_undecided | fills_minimum
    if start + BLOCK <= length:  # with one mask for all, loads are vectorized
        value = tl.where(is_needed, read(source + start + tl.arange(0, BLOCK), is_needed), 0.0)
    else:
        value = read(source + tl.minimum(start + tl.arange(0, BLOCK), length - 1), None)
    tl.store(settings + HAS_FRACTION, 1, mask=any_of(tl.floor(value) != value) & is_undecided)
    tl.store(settings + HAS_SMALL_VALUE, 1, mask=any_of(tl.abs(value) <= FRACTION_LIMIT - 1) & is_undecided)

    value = tl.where(tl.abs(value) < float("inf"), value, 0.0)
    is_logit = ((value < 0) | (value > 1)) & fills_below_zero
    minimum = tl.min(tl.where(is_logit, tl.minimum(value, -MARGIN), value), axis=0)
    label_fill = tl.where((minimum <= -1) & ~fills_zero_for_labels, MINIMUM_FILL, ZERO_FILL).to(tl.int64)
    is_higher = label_fill > tl.load(settings + LABEL_FILL)
    tl.atomic_max(settings + LABEL_FILL, label_fill, mask=is_higher & fills_minimum, sem="relaxed")
    # Among negative floats, the lowest has the highest bits.
    stored = convert(minimum, source.dtype.element_ty)
    bits = stored.to(tl.core.get_int_dtype(stored.dtype.primitive_bitwidth, False), bitcast=True).to(tl.uint64)
    fill = (settings + FILL).to(tl.pointer_type(tl.uint64))
    tl.atomic_max(fill, bits, mask=(minimum < 0) & fills_minimum & (bits > tl.load(fill)), sem="relaxed")


def compute_block_moments(voxels: torch.Tensor, only_nonzero: bool) -> np.ndarray:
    """In float64, as three rows: each block's count, mean and sum of squared deviations."""
    moments = voxels.new_empty((-(-voxels.numel() // _BLOCK), 3), dtype=torch.float64)
    with torch.cuda.device_of(voxels):
        _compute_moments[(len(moments),)](_to_dense(voxels), moments, voxels.numel(), int(only_nonzero), BLOCK=_BLOCK)
    return moments.numpy(force=True).T


@triton.jit(do_not_specialize=["source", "length", "only_nonzero"])
def _compute_moments(
    source: tl.tensor, moments: tl.tensor, length: tl.tensor, only_nonzero: tl.tensor, BLOCK: tl.constexpr
) -> None:
    block = tl.program_id(0).to(tl.int64)
    offsets = block * BLOCK + tl.arange(0, BLOCK)
    value = read(source + offsets, offsets < length).to(tl.float64)
    is_counted = (offsets < length) & ((value != 0) | (only_nonzero == 0))
    count = tl.sum(is_counted.to(tl.int32), axis=0)
    mean = tl.sum(tl.where(is_counted, value, 0.0), axis=0) / tl.maximum(count, 1).to(tl.float64)
    deviation = tl.where(is_counted, value - mean, 0.0)
    tl.store(moments + 3 * block, count.to(tl.float64))
    tl.store(moments + 3 * block + 1, mean)
    tl.store(moments + 3 * block + 2, tl.sum(deviation * deviation, axis=0))


def map_linearly(voxels: torch.Tensor, dtype: torch.dtype, numbers: np.ndarray, only_nonzero: bool) -> torch.Tensor:
    """See `resample.values.map_linearly`. Each row of `numbers` maps an equal part of contiguous `voxels`."""
    output, length = voxels.new_empty(voxels.shape, dtype=dtype), voxels.numel() // len(numbers)
    maps = upload(numbers.astype(np.float64 if dtype == torch.float64 else np.float32), voxels.device)
    block_size = _BLOCK // 4
    with torch.cuda.device_of(voxels):
        _map_linearly[(len(numbers) * -(-length // block_size),)](
            voxels.resolve_neg(), output, maps, length, int(only_nonzero), BLOCK=block_size, enable_fp_fusion=False
        )
    return output


@triton.jit(do_not_specialize=["source", "length", "only_nonzero"])
def _map_linearly(
    source: tl.tensor,
    output: tl.tensor,
    maps: tl.tensor,
    length: tl.tensor,
    only_nonzero: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    block_count = tl.cdiv(length.to(tl.int64), BLOCK).to(tl.int32)
    row, start = tl.program_id(0) // block_count, (tl.program_id(0) % block_count).to(tl.int64) * BLOCK
    offsets, exists = row.to(tl.int64) * length + start + tl.arange(0, BLOCK), start + tl.arange(0, BLOCK) < length
    numbers = maps + 7 * row
    center, divisor, factor, offset = tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2), tl.load(numbers + 3)
    low, high, zero = tl.load(numbers + 4), tl.load(numbers + 5), tl.load(numbers + 6)
    value = read(source + offsets, exists).to(center.dtype)
    # `/` is only approximate in float32, and `div_rn` takes nothing else.
    scaled = tl.div_rn(value - center, divisor) if value.dtype == tl.float32 else (value - center) / divisor
    mapped = scaled * factor + offset
    mapped = tl.where(mapped < low, low, tl.where(mapped > high, high, mapped))
    mapped = tl.where(mapped == 0, zero, mapped)
    tl.store(output + offsets, tl.where((value == 0) & (only_nonzero != 0), 0.0, mapped), mask=exists)
