"""What a call that leaves no entry did to an image, as far as its voxels before and after show."""

import functools
import itertools
import math
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch

_SAMPLE_COUNT, _MAX_CHANNELS = 256, 4
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A flip or axis permutation explains a result if it reaches this correlation, and leaves at most this fraction of what
# the identity leaves unexplained.
_MIN_CORRELATION, _MAX_RESIDUAL_RATIO = 0.9, 0.25
_MIN_DISTINCT_VALUES = 64
# The audit turns this off: it measures how far a step moves the voxels, where an entry would only say that it did.
detects_motion = ContextVar("detects_motion", default=True)


class Snapshot(NamedTuple):
    """Channel-first `voxels` before a call, and a sample of them, which a call that writes in place cannot change."""

    voxels: torch.Tensor
    sample: np.ndarray
    version: int
    affine: np.ndarray | None

    @classmethod
    def take(cls, voxels: torch.Tensor, affine: np.ndarray | None = None) -> "Snapshot":
        return cls(
            voxels.detach(),
            _read_sample(voxels, _get_sample_points(tuple(voxels.shape[1:]))),
            _get_version(voxels),
            affine,
        )

    def has_same_values(self, voxels: torch.Tensor) -> bool:
        """Whether `voxels` hold the values of the snapshot, in any dtype."""
        if voxels.shape != self.voxels.shape:
            return False
        sample = _read_sample(voxels, _get_sample_points(tuple(voxels.shape[1:])))
        if not np.array_equal(sample, self.sample, equal_nan=True):
            return False
        if _is_same_view(voxels, self.voxels):
            return _get_version(self.voxels) == self.version
        before, after = self.voxels.to(voxels.device), voxels.detach()
        if before.dtype != after.dtype:
            before, after = before.double(), after.double()
        return torch.equal(before, after) or bool(((before == after) | (before.isnan() & after.isnan())).all())

    def is_rearranged(self, voxels: torch.Tensor) -> bool:
        """Whether `voxels`, which differ from the snapshot and have its spatial shape, are it in another order.

        It finds any exact permutation, and flips and axis permutations whose values were also changed a little.
        """
        shape = tuple(voxels.shape[1:])
        if _is_monotonic_map(self.sample, _read_sample(voxels, _get_sample_points(shape))):
            return False
        if voxels.shape != self.voxels.shape:  # other channels, of which one may be the mirror image of another
            return False
        unmoved, *moved = _correlate(self.sample, _read_sample(voxels, _get_moved_points(shape)))
        best = max(moved, default=0.0)
        if best > _MIN_CORRELATION and 1 - best < _MAX_RESIDUAL_RATIO * (1 - unmoved):
            return True
        before, after = self.voxels.to(voxels.device), voxels.detach()
        if np.count_nonzero(self.sample) < self.sample.size // 4:  # a sparse mask, of which the sample shows little
            before, after = before != 0, after != 0
        return _is_permutation(before.to(after.dtype), after)


def _is_permutation(before: torch.Tensor, after: torch.Tensor) -> bool:
    if after.is_floating_point() and not _have_close_norms(before, after):
        return False
    before, after = (each.view(_BITS[each.itemsize]) for each in (before, after))
    if before.sum() != after.sum() or (before * before).sum() != (after * after).sum():
        return False
    return not torch.equal(before.sum(dim=0), after.sum(dim=0))  # which a permutation of the channels keeps


def _is_monotonic_map(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether the values of a varied sample kept their order, as under a window or a scaling, and under no motion."""
    if before.shape != after.shape:
        return False
    order = np.argsort(before, axis=None)
    steps_before, steps_after = np.diff(before.ravel()[order]), np.diff(after.ravel()[order])
    is_varied = np.count_nonzero(steps_before) >= _MIN_DISTINCT_VALUES and steps_after.any()
    return bool(is_varied and (steps_after >= 0).all())


def _have_close_norms(first: torch.Tensor, second: torch.Tensor) -> bool:
    """A fast test before the exact one. Norms that are not finite decide nothing."""
    norms = [float(torch.linalg.vector_norm(each)) for each in (first, second)]
    return not abs(norms[0] - norms[1]) > 0.02 * norms[0]


def _get_version(voxels: torch.Tensor) -> int:
    """torch counts the writes to a tensor and its views, except in inference mode."""
    return 0 if voxels.is_inference() else voxels._version


def _is_same_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (first.data_ptr(), first.stride(), first.dtype) == (second.data_ptr(), second.stride(), second.dtype)


@functools.lru_cache(maxsize=32)
def _get_sample_points(shape: tuple[int, ...]) -> np.ndarray:
    """(axes, points), the same for every image of a shape."""
    if math.prod(shape) <= _SAMPLE_COUNT:
        return np.indices(shape).reshape(len(shape), -1)
    return np.random.default_rng(0).integers(0, np.array(shape)[:, None], (len(shape), _SAMPLE_COUNT))


@functools.lru_cache(maxsize=8)
def _get_moved_points(shape: tuple[int, ...]) -> np.ndarray:
    """(axes, motions, points): the sample points after each flip and permutation that keeps `shape`, identity first."""
    points, last = _get_sample_points(shape), np.array(shape)[:, None] - 1
    orders = [
        list(order) for order in itertools.permutations(range(len(shape))) if tuple(shape[i] for i in order) == shape
    ]
    flips = [np.array(flags)[:, None] for flags in itertools.product((False, True), repeat=len(shape))]
    return np.stack([np.where(flip, last - points[order], points[order]) for order in orders for flip in flips], axis=1)


def _read_sample(voxels: torch.Tensor, points: np.ndarray) -> np.ndarray:
    """(channels, ...) in float64."""
    voxels = voxels.detach()[:_MAX_CHANNELS]
    if voxels.is_cpu and voxels.dtype != torch.bfloat16:
        return voxels.numpy(force=True)[:, *points].astype(np.float64)
    return voxels[:, *torch.from_numpy(points).to(voxels.device)].cpu().double().numpy()


def _correlate(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The magnitude of the correlation over the last axis, averaged over the channels."""
    with np.errstate(all="ignore"):  # constant or non-finite samples correlate with nothing
        before, after = (each - each.mean(axis=-1, keepdims=True) for each in (before, after))
        before = before if after.ndim == 2 else before[:, None]
        correlations = (before * after).sum(axis=-1) / np.sqrt((before**2).sum(axis=-1) * (after**2).sum(axis=-1))
    return np.abs(np.where(np.isfinite(correlations), correlations, 0).mean(axis=0))
