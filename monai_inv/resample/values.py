"""Facts about a tensor's values, and linear maps of them, on any device."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from monai_inv.resample.cpu import values as cpu
from monai_inv.resample.cpu.elements import runs_numba
from monai_inv.resample.cpu.values import in_memory_order as in_memory_order
from monai_inv.resample.gpu.availability import import_gpu_module, runs_triton

# Off the CPU, temporary copies are made of no more than this many elements at a time.
PIECE_ELEMENTS = 2**22


class LinearMap(NamedTuple):
    """`(value - centre) / divisor * factor + offset`, clipped to [`low`, `high`]. An exact 0 becomes `zero`."""

    centre: float = 0.0
    divisor: float = 1.0
    factor: float = 1.0
    offset: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    zero: float = 0.0


def value_range(voxels: torch.Tensor) -> tuple[float, float]:
    if runs_numba(voxels):
        return cpu.value_range(voxels, only_finite=False)
    if voxels.dtype.is_signed:  # `aminmax` would copy a tensor that is not contiguous
        low, high = torch.stack([voxels.detach().amin(), voxels.detach().amax()]).tolist()
        return float(low), float(high)
    ends = torch.stack([torch.stack(piece.aminmax()) for piece in _widened_pieces(voxels)])
    return float(ends[:, 0].amin()), float(ends[:, 1].amax())


def finite_range(voxels: torch.Tensor) -> tuple[float, float]:
    """The lowest and highest finite value; infinity and minus infinity if there is none."""
    if runs_numba(voxels):
        return cpu.value_range(voxels, only_finite=True)
    low, high = value_range(voxels)
    if math.isfinite(low) and math.isfinite(high):
        return low, high
    lows = [piece.nan_to_num(math.inf, math.inf, math.inf).amin() for piece in _widened_pieces(voxels)]
    highs = [piece.nan_to_num(-math.inf, -math.inf, -math.inf).amax() for piece in _widened_pieces(voxels)]
    return float(torch.stack(lows).amin()), float(torch.stack(highs).amax())


def all_whole(voxels: torch.Tensor) -> bool:
    """Whether floating-point `voxels` hold only whole numbers."""
    if runs_numba(voxels):
        return cpu.all_whole(voxels)
    return all(torch.equal(piece.floor(), piece) for piece in _pieces(voxels))


def mean_and_deviation(voxels: torch.Tensor, only_nonzero: bool) -> tuple[float, float]:
    """With the population's deviation. Both are 0 if no value counts."""
    if backend := _select_backend(voxels):
        counts, means, squares = backend.compute_block_moments(voxels, only_nonzero)
        total = max(counts.sum(), 1)
        mean = (counts * means).sum() / total
        return mean, np.sqrt((squares.sum() + (counts * (means - mean) ** 2).sum()) / total)
    count = max(1, int(sum(map(torch.count_nonzero, _widened_pieces(voxels)))) if only_nonzero else voxels.numel())
    mean = float(sum(piece.sum() for piece in _widened_pieces(voxels))) / count
    squares = sum(
        ((piece - mean).masked_fill_(piece == 0, 0) if only_nonzero else piece - mean).square_().sum()
        for piece in _widened_pieces(voxels)
    )
    return mean, math.sqrt(float(squares) / count)


def map_linearly(
    voxels: torch.Tensor, maps: Sequence[LinearMap], dtype: torch.dtype, only_nonzero: bool = False
) -> torch.Tensor:
    """New voxels, from one map for each channel or one for all. `only_nonzero` leaves zeros as they are."""
    working = torch.float64 if dtype == torch.float64 else torch.float32
    if not voxels.requires_grad and (backend := _select_backend(voxels)):
        if voxels.is_contiguous():
            return backend.map_linearly(voxels, working, np.array(maps), only_nonzero).to(dtype)
        order = sorted(range(voxels.ndim), key=lambda axis: (len(maps) > 1 and axis > 0, -voxels.stride()[axis]))
        result = map_linearly(voxels.permute(order).contiguous(), maps, dtype, only_nonzero)
        return result.permute(*np.argsort(order).tolist())
    numbers = torch.tensor(maps, dtype=working, device=voxels.device).T
    numbers = numbers.reshape(len(numbers), -1, *[1] * (voxels.ndim - 1)).expand(-1, *voxels.shape)

    def mapped(box: tuple[slice, ...]) -> torch.Tensor:
        centre, divisor, factor, offset, low, high, zero = numbers[:, *box]
        piece = voxels[box].to(working)
        result = ((piece - centre) / divisor * factor + offset).clamp(low, high)
        return torch.where(piece == 0, 0, result + (result == 0) * zero) if only_nonzero else result

    if voxels.requires_grad:  # written into one tensor, each piece would copy the whole gradient
        return mapped(()).to(dtype)
    out = torch.empty_like(voxels, dtype=dtype)
    for box in _boxes(voxels.shape):
        out[box] = mapped(box)
    return out


def _select_backend(voxels: torch.Tensor) -> Any:
    """The module whose kernels can read `voxels`, or None to use torch's operations."""
    if runs_triton(voxels.device) and voxels.dtype in (gpu := import_gpu_module("values")).READABLE_DTYPES:
        return gpu
    return cpu if runs_numba(voxels) else None


def _boxes(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most `PIECE_ELEMENTS` that tile `shape`."""
    sizes = [max(1, PIECE_ELEMENTS // max(1, math.prod(shape[axis + 1 :]))) for axis in range(len(shape))]
    return itertools.product(*([slice(i, i + size) for i in range(0, n, size)] for n, size in zip(shape, sizes)))


def _pieces(voxels: torch.Tensor) -> Iterator[torch.Tensor]:
    return (voxels.detach()[box] for box in _boxes(voxels.shape))


def _widened_pieces(voxels: torch.Tensor) -> Iterator[torch.Tensor]:
    widest = torch.float32 if voxels.is_mps else torch.float64
    return (piece.to(widest) for piece in _pieces(voxels))
