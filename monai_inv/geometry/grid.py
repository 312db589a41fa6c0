"""`Grid`: where the voxels of an image lie."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from monai_inv.errors import GeometryError
from monai_inv.geometry import matrices
from monai_inv.geometry.matrices import Shape
from monai_inv.geometry.step import Step

# An output is refused when it is past both limits, as it is after a `pixdim` given in metres.
MAX_VOXELS = 2**28
MAX_GROWTH = 4096


class Grid:
    """A spatial `shape` of 1 to 3 axes, and the `affine` from voxel coordinates to the world.

    The affine keeps the size that it came in: 2D data may have a 4x4 one, whose first two columns are its axes.
    """

    __slots__ = ("affine", "shape")
    shape: Shape
    affine: np.ndarray

    def __init__(self, shape: Sequence[int], affine: Any = None) -> None:
        self.shape = tuple(map(int, shape))
        if not 1 <= len(self.shape) <= 3 or min(self.shape) < 1:
            raise GeometryError(
                f"expected 1 to 3 non-empty spatial axes after the channel axis, got {self.shape}. "
                "Give one item as (channels, *spatial): add a missing channel axis, or decollate a batch."
            )
        matrix = matrices.identity(4) if affine is None else np.array(affine, dtype=np.float64)
        if matrix.ndim != 2 or not 2 <= matrix.shape[0] == matrix.shape[1] <= 5:
            raise GeometryError(
                f"expected one square affine such as 4x4, got shape {matrix.shape}. If this is a batch, decollate it."
            )
        size = max(len(matrix), len(self.shape) + 1)
        self.affine = matrices.resized(matrix, size)
        _require_regular(self.affine.tobytes(), size, len(self.shape))

    def copy(self) -> "Grid":
        """An equal grid with an affine of its own."""
        grid = object.__new__(Grid)
        grid.shape, grid.affine = self.shape, self.affine.copy()
        return grid

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def axes(self) -> np.ndarray:
        """The world vector of one voxel along each axis, as columns."""
        return self.affine[:-1, : self.ndim]

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(math.hypot(*column) for column in self.axes.T.tolist())

    def to_world(self, points: np.ndarray) -> np.ndarray:
        return points @ self.axes.T + self.affine[:-1, -1]

    def after(self, step: Step) -> "Grid":
        """The grid of the output of `step`, given that this is the grid of its input."""
        if step.input_shape != self.shape:
            raise GeometryError(f"the step takes shape {step.input_shape}, but the data has shape {self.shape}.")
        voxels = math.prod(step.output_shape)
        if voxels > MAX_VOXELS and voxels > MAX_GROWTH * math.prod(self.shape):
            raise GeometryError(
                f"an output of shape {step.output_shape} from {self.shape} is too large to be meant (the limit is "
                f"{MAX_GROWTH} times the input). Check the sizes, and that spacings are in mm."
            )
        grid = object.__new__(Grid)  # regular by construction
        grid.shape = step.output_shape
        grid.affine = self.affine.dot(step.square(len(self.affine)))
        return grid

    def before(self, step: Step) -> "Grid":
        """The grid of the input of `step`, given that this is the grid of its output."""
        size = max(len(self.affine), len(step.input_shape) + 1)
        return Grid(step.input_shape, matrices.resized(self.affine, size) @ np.linalg.inv(step.square(size)))

    def distance_to(self, other: "Grid") -> float:
        """How far apart the two grids' outer corners are in the world, at most."""
        mine, theirs = self.outline(), other.outline()
        shared = min(mine.shape[1], theirs.shape[1])
        return float(np.abs(mine[:, :shared] - theirs[:, :shared]).max()) if len(mine) == len(theirs) else math.inf

    def coincides_with(self, other: "Grid") -> bool:
        """Whether two grids are one, but for the rounding that a file may have given an affine."""
        return self.shape == other.shape and (self == other or self.distance_to(other) <= 0.1 * min(self.spacing))

    def overlays(self, other: "Grid") -> bool:
        """Whether two grids are one to half a voxel. Data without a position lies on any grid of its shape."""
        are_placed = self.is_placed and other.is_placed
        return self.shape == other.shape and (not are_placed or self.distance_to(other) <= min(other.spacing) / 2)

    def outline(self) -> np.ndarray:
        """The outer corners of the field of view, in the world."""
        return self.to_world(matrices.corners([-0.5] * self.ndim, [n - 0.5 for n in self.shape]))

    @property
    def is_placed(self) -> bool:
        """False for the identity affine, which data without a position is given."""
        return not matrices.is_identity(self.affine)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self.shape == other.shape and self.affine.tolist() == other.affine.tolist()

    def __hash__(self) -> int:
        return hash((self.shape, tuple(self.affine.tolist()[0])))

    def __repr__(self) -> str:
        return f"Grid(shape={self.shape}, affine={self.affine.tolist()})"


@functools.lru_cache(maxsize=128)
def _require_regular(affine_bytes: bytes, size: int, ndim: int) -> None:
    affine = np.frombuffer(affine_bytes).reshape(size, size)
    if not math.isfinite(sum(affine.ravel().tolist())):
        raise GeometryError(f"the affine must be finite, got {affine.tolist()}. Repair the image's header.")
    if not matrices.has_full_rank(affine[:-1, :ndim].T.tolist()):
        raise GeometryError(
            f"the affine is singular: its first {ndim} columns must be independent, got {affine.tolist()}. "
            "Repair the image's header."
        )
