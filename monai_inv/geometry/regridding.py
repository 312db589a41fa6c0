"""The matrix and shape that take one grid to another spacing or onto another grid."""

import numpy as np

from monai_inv.errors import GeometryError
from monai_inv.geometry import matrices
from monai_inv.geometry.grid import Grid
from monai_inv.geometry.matrices import Shape

# Spacings (in mm) and matrices that differ by no more than this count as the same, as they do in MONAI.
SAME = 1e-3


def between(source: Grid, target: Grid) -> np.ndarray:
    """From voxels of `target` to voxels of `source`. A slice is projected onto the other's plane."""
    if source.ndim != target.ndim:
        raise GeometryError(f"cannot resample {source.ndim} spatial axes onto {target.ndim}.")
    size = min(len(source.affine), len(target.affine))
    old, new = (matrices.resized(grid.affine, size)[:-1] for grid in (source, target))
    wanted = np.column_stack([new[:, : source.ndim], new[:, -1] - old[:, -1]])
    solved = np.linalg.lstsq(old[:, : source.ndim], wanted, rcond=None)[0]
    return matrices.homogeneous(solved[:, :-1], solved[:, -1])


def enclosing_shape(shape: Shape, output_to_input: np.ndarray) -> Shape:
    """How many voxels, along the columns of the linear `output_to_input`, span the voxel centres of `shape`."""
    return _whole(np.abs(np.linalg.inv(output_to_input)) @ (np.array(shape) - 1.0) + 1)


def respaced(grid: Grid, spacing: tuple[float, ...], diagonal: bool, keep_extent: bool) -> tuple[Shape, np.ndarray]:
    """The shape and the output-to-input matrix of a grid over `grid`, with `spacing` and at right angles.

    It lies along the world's axes if `diagonal`. It spans the outer edges if `keep_extent`, else the outer centres.
    """
    if diagonal:
        frame = grid.axes[: grid.ndim]
        if not matrices.has_full_rank(frame.T.tolist()):
            raise GeometryError("diagonal=True needs a slice that lies in the world's first two axes. Leave it out.")
    else:
        frame = np.linalg.cholesky(grid.axes.T @ grid.axes).T
    linear = np.linalg.inv(frame) * spacing
    size = np.array(grid.shape, dtype=np.float64)
    margin = 0.5 * keep_extent
    corners = matrices.corners(size * 0 - margin, size - 1 + margin)
    reached = corners @ (frame.T / spacing)
    extent = np.ptp(reached, axis=0)
    shape = _whole(extent + (not keep_extent))
    if keep_extent:
        offset = linear @ (reached.min(axis=0) + extent / shape / 2)
    else:
        # MONAI's placement, which trained models expect: from the corner that comes first on every axis, if any does.
        first = np.flatnonzero((reached - reached.min(axis=0) <= 1e-8).all(axis=1))
        offset = corners[first[0]] if len(first) else (size - linear @ shape) / 2
    return shape, matrices.homogeneous(linear, offset)


def _whole(lengths: np.ndarray) -> Shape:
    return tuple(max(1, round(min(length, 1e18))) for length in lengths.tolist())
