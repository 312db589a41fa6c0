"""Single passes over the values of a tensor: its range and moments, and a linear map."""

from typing import Any

import numba
import numpy as np
import torch

from monai_inv.resample.cpu.access import load, read
from monai_inv.resample.cpu.crews import shared_kernel
from monai_inv.resample.cpu.elements import allocate, flat
from monai_inv.resample.cpu.jit import OPTIONS, at
from monai_inv.resample.cpu.lanes import WIDTH, any_of, converted, lane, magnitude, spread, where
from monai_inv.resample.cpu.threads import crew_size, share_out

_BLOCK = 2**16


def in_memory_order(voxels: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """`voxels` with its axes permuted to be contiguous (copied only if it has gaps), and that permutation."""
    order = sorted(range(voxels.ndim), key=lambda axis: -voxels.stride()[axis])
    return voxels.permute(order).contiguous(), order


def _by_block(summarise: Any, voxels: torch.Tensor, *arguments: Any) -> np.ndarray:
    """The up to three numbers that a kernel finds for each block of `voxels`, as columns."""
    values = flat(voxels if voxels.is_contiguous() else in_memory_order(voxels)[0])
    found = np.zeros((3, -(-len(values) // _BLOCK)))
    cost = (found.shape[1], len(values) * 0.15)
    share_out(summarise, *cost, crew_size(*cost), (values, found, *arguments))
    return found


def value_range(voxels: torch.Tensor, only_finite: bool) -> tuple[float, float]:
    """The lowest and highest value; infinite if there are none. Unless `only_finite`, one NaN makes both NaN."""
    kind = np.float32 if voxels.dtype.itemsize <= 2 or voxels.dtype == torch.float32 else np.float64
    lows, highs, undefined = _by_block(_range, voxels, kind(np.inf), only_finite).tolist()
    return (np.nan, np.nan) if any(undefined) else (min(lows), max(highs))


@shared_kernel
def _range(
    first: int, stop: int, member: int, everything: np.ndarray, found: np.ndarray, infinity: float, only_finite: bool
) -> None:
    for block in range(first, stop):
        values = everything[block * _BLOCK : (block + 1) * _BLOCK]
        lows, highs = spread(infinity), spread(-infinity)
        undefined, last = lows != lows, len(values) - WIDTH
        for start in range(0, len(values), WIDTH if last >= 0 else 1):
            # The last lanes overlap those before them.
            lanes = load(values, min(start, last)) if last >= 0 else spread(read(values, start))
            value = converted(lanes, type(infinity))
            undefined = undefined | (value != value)
            if only_finite:
                value = where(magnitude(value) < infinity, value, np.nan)
            lows, highs = where(value < lows, value, lows), where(value > highs, value, highs)
        low, high = infinity, -infinity
        for k in range(WIDTH):
            low, high = min(low, lane(lows, k)), max(high, lane(highs, k))
        found[0, block], found[1, block], found[2, block] = low, high, any_of(undefined) and not only_finite


def all_whole(voxels: torch.Tensor) -> bool:
    if voxels.numel() and voxels[tuple([length // 2 for length in voxels.shape])].item() % 1 > 0:
        return False  # as for nearly all scores, and sooner than a kernel starts
    return not _by_block(_find_fractions, voxels).any()


@shared_kernel
def _find_fractions(first: int, stop: int, member: int, values: np.ndarray, found: np.ndarray) -> None:
    end = min(stop * _BLOCK, len(values))
    for start in range(first * _BLOCK, end, 4096):
        fractional = False
        for i in range(start, min(start + 4096, end)):
            value = read(values, i)
            fractional |= np.floor(value) != value
        if fractional:
            found[0, first] = 1
            return


def compute_block_moments(voxels: torch.Tensor, only_nonzero: bool) -> np.ndarray:
    """In float64, as three rows: each block's count, mean and sum of squared deviations."""
    return _by_block(_moments, voxels, only_nonzero)


@numba.extending.register_jitable(fastmath={"reassoc"}, **OPTIONS)
def _sums(values: np.ndarray, pivot: float, only_nonzero: bool) -> tuple:
    count = total = squares = 0.0
    for i in range(len(values)):
        value = np.float64(read(values, i))
        counts = (value != 0) | (not only_nonzero)
        distance = value - pivot if counts else 0.0
        count += 1.0 if counts else 0.0
        total += distance
        squares += distance * distance
    return count, total, squares


@shared_kernel
def _moments(first: int, stop: int, member: int, everything: np.ndarray, found: np.ndarray, only_nonzero: bool) -> None:
    for block in range(first, stop):
        values = everything[block * _BLOCK : (block + 1) * _BLOCK]
        pivot = 0.0  # sums of distances from a value that counts lose no precision to a large mean
        for i in range(len(values)):
            pivot = np.float64(read(values, i))
            if pivot or not only_nonzero:
                break
        count, total, squares = _sums(values, pivot, only_nonzero)
        shift = total / max(count, 1.0)
        found[0, block], found[1, block], found[2, block] = count, pivot + shift, max(squares - total * shift, 0.0)


def map_linearly(voxels: torch.Tensor, dtype: torch.dtype, numbers: np.ndarray, only_nonzero: bool) -> torch.Tensor:
    """See `resample.values.map_linearly`. Each row of `numbers` maps an equal part of contiguous `voxels`."""
    rows = len(numbers)
    result = allocate(tuple(voxels.shape), dtype)
    values, out = flat(voxels), flat(result)
    length = len(values) // rows
    cost = (rows * -(-length // _BLOCK), 0.25 * len(out))
    share_out(_map, *cost, crew_size(*cost), (length, values, out, numbers.astype(out.dtype), only_nonzero))
    return result


@shared_kernel
def _map(
    first: int,
    stop: int,
    member: int,
    length: int,
    values: np.ndarray,
    out: np.ndarray,
    numbers: np.ndarray,
    only_nonzero: bool,
) -> None:
    kind = out.dtype.type
    blocks = (length + _BLOCK - 1) // _BLOCK
    for task in range(first, stop):
        row, start = task // blocks, task % blocks * _BLOCK
        centre, divisor, factor, offset = numbers[row, 0], numbers[row, 1], numbers[row, 2], numbers[row, 3]
        low, high, in_place_of_zero = numbers[row, 4], numbers[row, 5], numbers[row, 6]
        for i in range(row * length + start, row * length + min(start + _BLOCK, length)):
            value = kind(read(values, i))
            mapped = (value - centre) / divisor * factor + offset
            mapped = low if mapped < low else high if mapped > high else mapped
            mapped = in_place_of_zero if mapped == 0 else mapped
            out[at(i)] = kind(0) if only_nonzero & (value == 0) else mapped
