"""Sets of voxels to draw patch centres from, without listing every voxel."""

import copy
import functools
from typing import Any, Protocol

import numpy as np
import torch

from monai_inv.convert import convert_data_type
from monai_inv.geometry.matrices import Shape
from monai_inv.tensors import unwrap


class Pool(Protocol):
    def __len__(self) -> int: ...

    def voxel(self, number: int) -> Shape: ...


class IndexPool:
    """Voxels given by flat indices into `shape`."""

    def __init__(self, indices: Any, shape: Shape) -> None:
        is_on_gpu = isinstance(indices, torch.Tensor) and indices.is_cuda
        self.indices = unwrap(indices) if is_on_gpu else convert_data_type(indices, np.ndarray, wrap_sequence=True)[0]
        self.shape = shape

    def __len__(self) -> int:
        return len(self.indices)

    def voxel(self, number: int) -> Shape:
        return tuple(map(int, np.unravel_index(int(self.indices[number]), self.shape)))


class MaskPool:
    """The true voxels of a mask, or `limit` of them, evenly spread. They are counted by plane, and found on demand.

    A NumPy mask is kept on the host, and a tensor on its device. Both give the same voxel for a number.
    """

    def __init__(self, mask: Any, limit: int | None = None) -> None:
        if isinstance(mask, np.ndarray):
            self.reversed = mask.flags.f_contiguous and not mask.flags.c_contiguous
            mask = mask.T if self.reversed else mask
        else:
            reverse = mask.permute(*range(mask.ndim)[::-1])
            self.reversed = reverse.is_contiguous() and not mask.is_contiguous()
            mask = reverse if self.reversed else mask
        planes = mask.reshape(len(mask) if mask.ndim > 1 else 1, -1)
        self.shape, self.plane_size, self.limit = tuple(mask.shape), planes.shape[1], limit
        # As bits, a hundred classes take little more memory than the label did.
        if isinstance(planes, np.ndarray):
            self.ends = np.cumsum([np.count_nonzero(plane) for plane in planes])
            self.planes: Any = np.packbits(planes, axis=1)
        else:
            self.planes = _pack_bits(planes)
            self.ends = np.cumsum(planes.sum(dim=1).tolist())

    def complement(self) -> "MaskPool":
        other = copy.copy(self)
        other.planes, other.ends = ~self.planes, self.plane_size * np.arange(1, len(self.ends) + 1) - self.ends
        return other

    def __len__(self) -> int:
        return int(min(self.ends[-1], self.limit or self.ends[-1]))

    def voxel(self, number: int) -> Shape:
        number = round(number * int(self.ends[-1] - 1) / max(len(self) - 1, 1))
        plane = int(np.searchsorted(self.ends, number, side="right"))
        bits = self.planes[plane]
        found: Any
        if isinstance(bits, np.ndarray):
            found = np.flatnonzero(np.unpackbits(bits, count=self.plane_size).view(bool))
        else:
            found = (bits[:, None] & _get_bit_values(bits.device)).flatten()[: self.plane_size].nonzero()
        index = plane * self.plane_size + int(found[int(number - self.ends[plane])])
        voxel = tuple(map(int, np.unravel_index(index, self.shape)))
        return voxel[::-1] if self.reversed else voxel


@functools.cache
def _get_bit_values(device: torch.device) -> torch.Tensor:
    return torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=device)


def _pack_bits(rows: torch.Tensor) -> torch.Tensor:
    """Eight booleans to a byte, along the last axis."""
    octets = torch.nn.functional.pad(rows.view(torch.uint8), (0, -rows.shape[1] % 8)).view(len(rows), -1, 8)
    return (octets * _get_bit_values(rows.device)).sum(dim=2, dtype=torch.uint8)


def weighted_picks(random: np.random.RandomState, weights: Any, count: int) -> list[Shape]:
    """Indices drawn in proportion to `weights`, less their minimum if that is negative; uniformly if all are 0.

    `weights` is a NumPy array, or a tensor of which only each plane's total comes to the host.
    """
    library: Any = np if isinstance(weights, np.ndarray) else torch
    if (lowest := weights.min()) < 0:
        weights = library.asarray(weights, dtype=library.float64) - lowest
    planes = weights if weights.ndim > 1 else weights[:, None]
    totals = np.array(planes.sum(axis=tuple(range(1, planes.ndim)), dtype=library.float64).tolist())
    if not (np.isfinite(totals.sum()) and totals.sum() > 0):
        return [tuple(random.randint(n) for n in weights.shape) for _ in range(count)]
    picks = []
    for plane in random.choice(len(totals), count, p=totals / totals.sum()).tolist():
        running = library.cumsum(planes[plane].reshape(-1), 0, dtype=library.float64)
        within = int(library.searchsorted(running, random.rand() * running[-1], side="right"))
        picks.append((plane, *map(int, np.unravel_index(within, weights.shape[1:]))))
    return picks
