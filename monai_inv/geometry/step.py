"""`Step`: what a spatial transform does, stated as geometry."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from monai_inv.errors import GeometryError
from monai_inv.geometry import matrices
from monai_inv.geometry.matrices import Rows, Shape
from monai_inv.geometry.warps import Warp

MODES = ("nearest", "linear", "cubic", "bicubic", "area", "label", *(f"spline{order}" for order in range(6)))
PADDINGS = ("constant", "zeros", "border", "reflection", "mirror", "wrap", "library")

# Rounding noise in a matrix is removed where no voxel moves further than this.
_NOISE_IN_VOXELS = 5e-5

# For each input axis: the output axis that runs along it, the direction, and the index at output index 0.
IndexMap = tuple[tuple[int, int, int], ...]


class Step(NamedTuple):
    """Output voxel `p` takes the input's value at `output_to_input @ warp(p)`.

    Build one with `Step.affine`, `Step.window`, `Step.permute`, `Step.flip` or `Step.resize`.

    Attributes:
        mode: how values between voxels are found; one of `MODES`.
        padding: the value outside the input. "constant" is `fill`; "zeros" blends toward 0; "border" repeats the edge;
            "reflection" and "mirror" fold about the edge and about the edge voxel's centre; "wrap" tiles; "library"
            leaves it to NumPy's `pad` (or for a spline to SciPy), with `options`, a JSON object, as its arguments.
        keeps_view: the step is meant to keep the field of view, so its inverse never produces fill.
        merges: it may share one interpolation with the steps before it.
        blur: the width of a Gaussian along each input axis, applied first.
    """

    input_shape: Shape
    output_shape: Shape
    output_to_input: Rows
    mode: str = "nearest"
    padding: str = "constant"
    fill: float = 0.0
    keeps_view: bool = False
    merges: bool = False
    blur: tuple[float, ...] | None = None
    warp: Warp | None = None
    options: str = ""

    @classmethod
    def affine(cls, input_shape: Shape, output_shape: Sequence[int], output_to_input: Any, **fields: Any) -> "Step":
        """Any homogeneous matrix from output to input voxel coordinates. The mode defaults to linear."""
        shape = _checked_shape(output_shape)
        matrix = np.asarray(output_to_input, dtype=np.float64)
        if matrix.shape != (len(input_shape) + 1, len(shape) + 1):
            raise GeometryError(
                f"expected a {len(input_shape) + 1}x{len(shape) + 1} matrix for {len(shape)} spatial axes, "
                f"got shape {matrix.shape}."
            )
        rows = matrix.tolist()
        if not math.isfinite(sum(map(sum, rows))):
            raise GeometryError(f"the matrix must be finite, got {rows}. Check the arguments for NaN.")
        reach = (*shape, 1)
        rows = [list(map(_denoised, row, reach)) for row in rows]
        if rows[-1] != [0.0] * len(shape) + [1.0] or not matrices.has_full_rank(list(zip(*rows[:-1]))[:-1]):
            raise GeometryError(f"the matrix must be affine and not singular, got {rows}. Is a scale 0?")
        step = cls(tuple(input_shape), shape, tuple(map(tuple, rows)), **{"mode": "linear", **fields})
        for name, value, allowed in (("mode", step.mode, MODES), ("padding", step.padding, PADDINGS)):
            if value not in allowed:
                raise GeometryError(f"a step's `{name}` must be one of {allowed}, got {value!r}.")
        if step.mode == "label" and step.padding == "wrap":
            raise GeometryError("mode='label' cannot be combined with padding='wrap'. Pad in a step of its own.")
        return step

    @classmethod
    def window(cls, input_shape: Shape, start: Sequence[int], size: Sequence[int], **fields: Any) -> "Step":
        """The box of `size` voxels from `start`: a crop inside the input, and padding outside it."""
        return cls(input_shape, _checked_shape(size), _scale_and_shift([1.0] * len(start), start), **fields)

    @classmethod
    def identity(cls, shape: Shape, **fields: Any) -> "Step":
        return cls(shape, shape, _permutation(shape, tuple(range(len(shape))), ()), **fields)

    @classmethod
    def permute(cls, input_shape: Shape, order: Sequence[int], flipped: Sequence[int] = ()) -> "Step":
        """Output axis `i` is input axis `order[i]`, reversed if that is in `flipped`. Axes left out have length 1."""
        shape = tuple([input_shape[axis] for axis in order])
        return cls(input_shape, shape, _permutation(input_shape, tuple(order), tuple(flipped)))

    @classmethod
    def flip(cls, input_shape: Shape, axes: Sequence[int]) -> "Step":
        return cls.permute(input_shape, range(len(input_shape)), axes)

    @classmethod
    def quarter_turns(cls, input_shape: Shape, turns: int, first: int, second: int) -> "Step":
        """Right angles from axis `first` toward axis `second`, as `np.rot90`."""
        order = list(range(len(input_shape)))
        if turns % 2:
            order[first], order[second] = second, first
        return cls.permute(input_shape, order, ((), (second,), (first, second), (first,))[turns % 4])

    @classmethod
    def resize(cls, input_shape: Shape, size: Sequence[int], align_corners: bool = False, **fields: Any) -> "Step":
        """The same field of view in `size` voxels. `align_corners` matches the outer centres, not the outer edges."""
        shape = _checked_shape(size)
        scales, shifts = [], []
        for old, new in zip(input_shape, shape):
            on_centres = align_corners and old > 1
            scales.append((old - 1) / (new - 1) if on_centres and new > 1 else old / new)
            shifts.append(0.0 if on_centres else (scales[-1] - 1) / 2)
        fields = {"mode": "linear", "padding": "border", "keeps_view": True, **fields}
        return cls(input_shape, shape, _scale_and_shift(scales, shifts), **fields)

    @property
    def index_map(self) -> IndexMap | None:
        """Set when the step only moves whole voxels, so that it needs no interpolation."""
        if (self.warp and self.warp.values) or (self.blur and any(self.blur)):
            return None
        return index_map_of(self.output_to_input)

    @property
    def is_identity(self) -> bool:
        unmoved = ((0, 1, 0), (1, 1, 0), (2, 1, 0))[: len(self.input_shape)]
        return self.input_shape == self.output_shape and self.index_map == unmoved

    def square(self, size: int) -> np.ndarray:
        """`output_to_input` as `size` x `size`. Axes that the step drops, then axes that the data lacks, come last."""
        return _square(self.output_to_input, size)

    def covers_input(self) -> bool:
        """Whether the output reaches every input voxel, to within an output voxel or half an input voxel."""
        input_to_output = np.linalg.inv(self.output_to_input)
        last = np.array(self.input_shape) - 1
        reached = matrices.map_points(input_to_output, matrices.corners(last * 0, last))
        slack = np.maximum(0.999, np.abs(input_to_output[:-1, :-1]).max(axis=1) / 2)
        return bool(((reached > -slack) & (reached < np.array(self.output_shape) - 1 + slack)).all())


def _checked_shape(size: Sequence[int]) -> Shape:
    shape = tuple(map(int, size))
    if min(shape) < 1:
        raise GeometryError(f"the output would be empty, with shape {shape}. Check the sizes against the input's.")
    return shape


def _denoised(value: float, length: int) -> float:
    whole = round(value)
    return float(whole) if abs(value - whole) * length < _NOISE_IN_VOXELS else value


def _scale_and_shift(scales: Sequence[float], shifts: Sequence[float]) -> Rows:
    zeros = (0.0,) * len(scales)
    rows = [(*zeros[:axis], scale, *zeros[axis + 1 :], float(shifts[axis])) for axis, scale in enumerate(scales)]
    return (*rows, (*zeros, 1.0))


@functools.lru_cache(maxsize=128)
def _permutation(input_shape: Shape, order: tuple[int, ...], flipped: tuple[int, ...]) -> Rows:
    matrix = np.zeros((len(input_shape) + 1, len(order) + 1))
    matrix[-1, -1] = 1
    for output_axis, axis in enumerate(order):
        matrix[axis, [output_axis, -1]] = (-1, input_shape[axis] - 1) if axis in flipped else (1, 0)
    return matrices.rows_of(matrix)


def index_map_of(rows: Rows) -> IndexMap | None:
    found = []
    for row in rows[:-1]:
        offset, factors = row[-1], row[:-1]
        used = len(factors) - factors.count(0.0)
        direction = sum(factors) if used else 1.0
        if used > 1 or offset % 1 or abs(direction) != 1:
            return None
        found.append((factors.index(direction) if used else -1, int(direction), int(offset)))
    return tuple(found)


@functools.lru_cache(maxsize=128)
def _square(rows: Rows, size: int) -> np.ndarray:
    matrix = np.array(rows)
    if len(rows) != len(rows[0]):
        dropped = matrices.identity(len(rows))[:, :-1][:, ~matrix[:-1, :-1].any(axis=1)]
        matrix = np.hstack([matrix[:, :-1], dropped, matrix[:, -1:]])
    matrix = matrices.resized(matrix, size)
    matrix.flags.writeable = False  # shared through the cache
    return matrix
