"""Homogeneous matrices on voxel coordinates, in which the centre of the first voxel is 0."""

import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from monai_inv.errors import GeometryError

Shape = tuple[int, ...]
Rows = tuple[tuple[float, ...], ...]

_IDENTITIES = [np.eye(size) for size in range(6)]
_PLANE_TURNED_ABOUT = {"x": (1, 2), "y": (2, 0), "z": (0, 1)}


def identity(size: int) -> np.ndarray:
    return _IDENTITIES[size].copy()


def is_identity(matrix: np.ndarray) -> bool:
    return np.array_equal(matrix, np.eye(matrix.shape[-1]))


def rows_of(matrix: np.ndarray) -> Rows:
    return tuple(map(tuple, matrix.tolist()))


def homogeneous(linear: np.ndarray, offset: Sequence[float] | np.ndarray) -> np.ndarray:
    matrix = identity(len(linear) + 1)
    matrix[:-1, :-1] = linear
    matrix[:-1, -1] = offset
    return matrix


def resized(matrix: np.ndarray, size: int) -> np.ndarray:
    """A square `matrix` with trailing axes dropped, or added as identity, to be `size` x `size`."""
    if len(matrix) == size:
        return matrix
    shared = min(size, len(matrix)) - 1
    result = identity(size)
    result[:shared, :shared] = matrix[:shared, :shared]
    result[:shared, -1] = matrix[:shared, -1]
    return result


def about_centres(
    motion: np.ndarray, input_shape: Shape, output_shape: Shape, align_corners: bool = False
) -> np.ndarray:
    """Output to input voxels, from a `motion` that is output to input with each grid's centre as its origin.

    With `align_corners`, a grid's length in `motion` is taken from its outer centres rather than its outer edges.
    """
    matrix = motion.copy()
    if align_corners:
        matrix[:-1] *= [[1 - 1 / max(n, 2)] for n in input_shape]
        matrix[:, :-1] /= [1 - 1 / max(n, 2) for n in output_shape]
    rows = zip(matrix.tolist(), input_shape)
    centre = [(1 - n) / 2 for n in output_shape] + [1]
    matrix[:-1, -1] = [(length - 1) / 2 + sum(map(operator.mul, row, centre)) for row, length in rows]
    return matrix


def rotation(ndim: int, angles: Sequence[float], order: str = "XYZ") -> np.ndarray:
    """One turn in 2D. In 3D a turn about each axis of `order`: upper case intrinsic, lower case extrinsic."""
    axes = order.lower() if ndim == 3 else "z"
    if ndim not in (2, 3):
        raise GeometryError(f"a rotation needs 2 or 3 spatial axes, got {ndim}. Is the channel axis missing?")
    valid = set(axes) <= set("xyz") and order in (order.lower(), order.upper())
    if ndim == 3 and not (valid and len(axes) >= min(len(angles), 3)):
        raise GeometryError(f"`rotate_order` must name an axis per angle, like 'XYZ' or 'zyx', got {order!r}.")
    matrix = None
    for axis, angle in zip(axes, angles):
        first, second = _PLANE_TURNED_ABOUT[axis]
        turn = identity(ndim + 1)
        turn[first, first] = turn[second, second] = math.cos(angle)
        turn[first, second], turn[second, first] = -math.sin(angle), math.sin(angle)
        matrix = turn if matrix is None else matrix @ turn if order.isupper() else turn @ matrix
    return identity(ndim + 1) if matrix is None else matrix


def motion(
    ndim: int,
    rotate: Sequence[float] = (),
    shear: Sequence[float] = (),
    translate: Sequence[float] = (),
    scale: Sequence[float] = (),
    rotate_order: str = "XYZ",
) -> np.ndarray:
    """Output to input about the centre: rotation @ shear @ translation @ scaling. Missing values do nothing."""
    matrix = rotation(ndim, rotate, rotate_order) if rotate else identity(ndim + 1)
    off_diagonal = [(row, column) for row in range(ndim) for column in range(ndim) if row != column]
    for (row, column), amount in reversed(list(zip(off_diagonal, shear))):
        matrix[:, column] += amount * matrix[:, row]
    for axis, distance in zip(range(ndim), translate):
        matrix[:, -1] += distance * matrix[:, axis]
    for axis, factor in zip(range(ndim), scale):
        matrix[:, axis] *= factor
    return matrix


def corners(low: Sequence[float] | np.ndarray, high: Sequence[float] | np.ndarray) -> np.ndarray:
    """The corners of a box, as (2**d, d), with the last axis changing fastest."""
    ndim = len(low)
    is_high = (np.arange(2**ndim)[:, None] >> np.arange(ndim)[::-1]) & 1
    return np.where(is_high, high, low).astype(np.float64)


def map_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    moved = points @ np.ascontiguousarray(matrix[:-1, :-1].T)
    for axis, offset in enumerate(matrix[:-1, -1]):  # broadcasting over so short a last axis is several times slower
        moved[..., axis] += offset
    return moved


def has_full_rank(vectors: Sequence[Sequence[float]]) -> bool:
    """Whether up to three finite `vectors` are independent, whatever their lengths."""
    lengths = [math.hypot(*vector) for vector in vectors]
    if not all(lengths):
        return False
    # The determinant of their cosines is the squared volume that they span at unit length.
    cosines = [0.0, 0.0, 0.0]
    for index, (a, b) in enumerate(itertools.combinations(range(len(vectors)), 2)):
        cosines[index] = sum(map(operator.mul, vectors[a], vectors[b])) / lengths[a] / lengths[b]
    x, y, z = cosines
    return 1 + 2 * x * y * z - x * x - y * y - z * z > 1e-13
