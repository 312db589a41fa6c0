"""Deformations, held compactly as plain data."""

import base64
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from monai_inv.errors import GeometryError
from monai_inv.geometry.matrices import Shape

_STORED_AS = {"spline": "<f2", "axes": "<f4"}


class Warp(NamedTuple):
    """A map of a grid's voxel coordinates that no matrix describes.

    A "spline" adds a displacement: a cubic B-spline with `counts` control points, `spacing` voxels apart and centred
    on the grid, sampled on a lattice and linear in between. "axes" moves each axis on its own, through a table of
    one coordinate for each of its `counts` voxels. `values` is the numbers in base64, or empty for no movement.
    """

    kind: str
    counts: Shape
    spacing: tuple[float, ...]
    values: str = ""

    @classmethod
    def none(cls, kind: str, ndim: int) -> "Warp":
        return cls(kind, (0,) * ndim, (1.0,) * ndim)

    @classmethod
    def spline(cls, displacements: np.ndarray, spacing: Sequence[float]) -> "Warp":
        """From control points of shape (d, *counts), in voxels."""
        return cls("spline", displacements.shape[1:], tuple(map(float, spacing)), _packed(displacements, "spline"))

    @classmethod
    def axes(cls, tables: Sequence[np.ndarray]) -> "Warp":
        return cls("axes", tuple(map(len, tables)), (1.0,) * len(tables), _packed(np.concatenate(tables), "axes"))

    def numbers(self) -> np.ndarray:
        expected = sum(self.counts) if self.kind == "axes" else len(self.counts) * math.prod(self.counts)
        numbers = np.frombuffer(base64.b64decode(self.values, validate=True), _STORED_AS[self.kind])
        if len(numbers) != expected or not np.isfinite(numbers).all():
            raise GeometryError(f"a deformation must hold {expected} finite numbers, got {len(numbers)} numbers.")
        return numbers.astype(np.float64)

    def lattice(self, shape: Shape) -> tuple[np.ndarray, Shape]:
        """A spline's displacements (*nodes, d) at every `stride`-th voxel of a grid of `shape`, and those strides.

        Nodes lie on voxels, so that interpolating a deformed image linearly follows the deformation exactly.
        """
        strides = tuple(min(max(round(distance / 3), 1), 4) for distance in self.spacing)
        bases = []
        for length, count, distance, stride in zip(shape, self.counts, self.spacing, strides):
            nodes = np.arange(0, length - 1 + stride, stride)
            bases.append(bspline((nodes[:, None] - control_positions(length, count, distance)) / distance))
        control = self.numbers().reshape(len(shape), *self.counts)
        return np.moveaxis(along_each_axis(control.astype(np.float32), bases), 0, -1), strides

    def tables(self) -> list[np.ndarray]:
        return np.split(self.numbers(), np.cumsum(self.counts)[:-1])


def control_count(length: int, spacing: float) -> int:
    """How many control points give every voxel of an axis its full four."""
    return math.ceil((length - 1) / spacing) + 3


def control_positions(length: int, count: int, spacing: float) -> np.ndarray:
    return (length - 1) / 2 + (np.arange(count) - (count - 1) / 2) * spacing


def along_each_axis(field: np.ndarray, operators: Sequence[np.ndarray]) -> np.ndarray:
    """Multiply each spatial axis of a (components, *spatial) field by its (new, old) matrix."""
    for operator in operators:
        # Many small products, for which BLAS starts no threads that would compete with the kernels'.
        field = np.moveaxis(field, 1, -1) @ operator.T.astype(field.dtype)
    return field


def inverse_knots(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Knots (x, y) of the inverse of the piecewise linear `index -> table[index]`; y is NaN where it is not unique.

    One more knot at each end carries it on at unit slope.
    """
    values = np.concatenate([[table[0] - 1], table, [table[-1] + 1]])
    indices = np.arange(-1.0, len(table) + 1)
    above_all_before = values >= np.maximum.accumulate(values)
    below_all_after = values <= np.minimum.accumulate(values[::-1])[::-1]
    order = np.argsort(values, kind="stable")
    return values[order], np.where(above_all_before & below_all_after, indices, np.nan)[order]


def _packed(numbers: np.ndarray, kind: str) -> str:
    if not (np.abs(numbers) < np.finfo(_STORED_AS[kind]).max).all():
        raise GeometryError("the deformation is not finite, or far larger than any image. Check its magnitude.")
    return base64.b64encode(numbers.astype(_STORED_AS[kind]).tobytes()).decode("ascii")


def gaussian_weights(sigma: float, radius: int) -> np.ndarray:
    """A Gaussian's share in each of the voxels from -`radius` to `radius`."""
    return np.diff([math.erf((edge - 0.5) / (sigma * math.sqrt(2) + 1e-12)) / 2 for edge in range(-radius, radius + 2)])


def bspline(distance: np.ndarray) -> np.ndarray:
    distance = np.abs(distance)
    return (np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6
