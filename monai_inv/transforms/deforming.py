"""Elastic deformations and grid distortion."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from monai.config import KeysCollection

from monai_inv.errors import GeometryError
from monai_inv.geometry import Grid, Step, random_fields
from monai_inv.geometry.warps import Warp
from monai_inv.trace.modes import interpolation
from monai_inv.transforms.arguments import Numbers, Ranges, Size, interval, per_axis, size_or
from monai_inv.transforms.base import RandomSpatialTransform, SpatialTransform
from monai_inv.transforms.keyed import DictTransform, PerKey, RandomDictTransform
from monai_inv.transforms.rotating import RandomMotion

__all__ = [
    "GridDistortion",
    "GridDistortiond",
    "Rand2DElastic",
    "Rand2DElasticd",
    "Rand3DElastic",
    "Rand3DElasticd",
    "RandGridDistortion",
    "RandGridDistortiond",
]


class _Elastic(RandomMotion):
    """A random displacement of the output's voxels, and then a random affine map. The affine follows only that map."""

    ndim: int

    def __call__(
        self,
        img: Any,
        spatial_size: Size | None = None,
        mode: str | int | None = None,
        padding_mode: str | None = None,
        randomize: bool = True,
        lazy: bool | None = None,
    ) -> Any:
        return self.call(img, lazy, randomize, spatial_size=spatial_size, mode=mode, padding_mode=padding_mode)

    def field(self, shape: tuple[int, ...]) -> Warp:
        raise NotImplementedError

    def draw(self, grid: Grid) -> tuple:
        return super().draw(grid), self.field(size_or("spatial_size", self.spatial_size, self._checked(grid).shape))

    def step(self, grid: Grid, draw: tuple) -> Step:
        return super().step(grid, draw[0])._replace(warp=draw[1])

    def skip(self, grid: Grid) -> Step:
        return super().skip(self._checked(grid))._replace(warp=Warp.none("spline", grid.ndim))

    def _checked(self, grid: Grid) -> Grid:
        if grid.ndim != self.ndim:
            raise GeometryError(f"expected {self.ndim} spatial axes after the channel axis, got {grid.shape}.")
        return grid


class Rand2DElastic(_Elastic):
    """Move control points `spacing` pixels apart by normal noise, with a deviation from `magnitude_range`."""

    ndim = 2

    def __init__(
        self,
        spacing: Numbers,
        magnitude_range: tuple[float, float],
        prob: float = 0.1,
        rotate_range: Ranges = None,
        shear_range: Ranges = None,
        translate_range: Ranges = None,
        scale_range: Ranges = None,
        spatial_size: Size | None = None,
        mode: str | int = "bilinear",
        padding_mode: str = "reflection",
        device: Any = None,
    ) -> None:
        super().__init__(
            prob, (rotate_range, shear_range, translate_range, scale_range), spatial_size, mode, padding_mode
        )
        self.spacing = [max(distance or 1, 1) for distance in per_axis("spacing", spacing, 2)]
        self.magnitude_range = interval("magnitude_range", magnitude_range)

    def field(self, shape: tuple[int, ...]) -> Warp:
        return random_fields.through_random_points(self.R, shape, self.spacing, self.R.uniform(*self.magnitude_range))


class Rand3DElastic(_Elastic):
    """Displace by uniform noise, smoothed with a sigma from `sigma_range` and scaled from `magnitude_range`."""

    ndim = 3

    def __init__(
        self,
        sigma_range: tuple[float, float],
        magnitude_range: tuple[float, float],
        prob: float = 0.1,
        rotate_range: Ranges = None,
        shear_range: Ranges = None,
        translate_range: Ranges = None,
        scale_range: Ranges = None,
        spatial_size: Size | None = None,
        mode: str | int = "bilinear",
        padding_mode: str = "reflection",
        device: Any = None,
    ) -> None:
        super().__init__(
            prob, (rotate_range, shear_range, translate_range, scale_range), spatial_size, mode, padding_mode
        )
        self.sigma_range = interval("sigma_range", sigma_range)
        self.magnitude_range = interval("magnitude_range", magnitude_range)

    def field(self, shape: tuple[int, ...]) -> Warp:
        sigma, magnitude = self.R.uniform(*self.sigma_range), self.R.uniform(*self.magnitude_range)
        return random_fields.smoothed_noise(self.R, shape, abs(sigma), magnitude)


def _distortion(transform: Any, grid: Grid, stretches: Sequence[Sequence[float]]) -> Step:
    counts = per_axis("num_cells", transform.num_cells, grid.ndim)
    if len(stretches) != grid.ndim or any(len(own) <= count for own, count in zip(stretches, counts)):
        raise GeometryError(f"`distort_steps` must hold num_cells + 1 factors for each of the {grid.ndim} axes.")
    warp = Warp.axes([_stretched_axis(*each) for each in zip(grid.shape, counts, stretches)])
    return Step.identity(grid.shape, warp=warp, **interpolation(transform.mode, transform.padding_mode))


def _stretched_axis(length: int, cells: int, stretches: Sequence[float]) -> np.ndarray:
    """The input coordinate of each voxel. Whole cells are stretched, and a part of one runs to the end of the axis."""
    if cells < 1:
        raise GeometryError(f"`num_cells` must be at least 1, got {cells}.")
    size = length // cells
    if size == 0:
        return np.arange(float(length))
    whole = min(length // size, cells + 1)
    knots = np.concatenate([[0.0], np.cumsum(np.multiply(stretches[:whole], size))])
    pieces = [np.linspace(start, stop, size) for start, stop in zip(knots, knots[1:])]
    return np.concatenate([*pieces, np.linspace(knots[-1], length, length - whole * size)])


class GridDistortion(SpatialTransform):
    """Cut each axis into `num_cells` cells, and sample each with its own factor from `distort_steps`."""

    def __init__(
        self,
        num_cells: Size,
        distort_steps: Sequence[Sequence[float]],
        mode: str | int = "bilinear",
        padding_mode: str = "border",
        device: Any = None,
    ) -> None:
        super().__init__()
        self.num_cells, self.distort_steps, self.mode, self.padding_mode = num_cells, distort_steps, mode, padding_mode

    def __call__(
        self,
        img: Any,
        distort_steps: Sequence[Sequence[float]] | None = None,
        mode: str | int | None = None,
        padding_mode: str | None = None,
        lazy: bool | None = None,
    ) -> Any:
        return self.call(img, lazy, distort_steps=distort_steps, mode=mode, padding_mode=padding_mode)

    def step(self, grid: Grid) -> Step:
        return _distortion(self, grid, self.distort_steps)


class RandGridDistortion(RandomSpatialTransform):
    """`GridDistortion` with factors of 1 plus a uniform draw from `distort_limit`."""

    def __init__(
        self,
        num_cells: Size = 5,
        prob: float = 0.1,
        distort_limit: tuple[float, float] | float = (-0.03, 0.03),
        mode: str | int = "bilinear",
        padding_mode: str = "border",
        device: Any = None,
    ) -> None:
        super().__init__(prob)
        self.num_cells, self.mode, self.padding_mode = num_cells, mode, padding_mode
        self.distort_limit = interval("distort_limit", distort_limit)

    def __call__(
        self,
        img: Any,
        mode: str | int | None = None,
        padding_mode: str | None = None,
        randomize: bool = True,
        lazy: bool | None = None,
    ) -> Any:
        return self.call(img, lazy, randomize, mode=mode, padding_mode=padding_mode)

    def draw(self, grid: Grid) -> list[np.ndarray]:
        return [
            1 + self.R.uniform(*self.distort_limit, n + 1) for n in per_axis("num_cells", self.num_cells, grid.ndim)
        ]

    def step(self, grid: Grid, draw: list) -> Step:
        return _distortion(self, grid, draw)

    def skip(self, grid: Grid) -> Step:
        return Step.identity(
            grid.shape, warp=Warp.none("axes", grid.ndim), **interpolation(self.mode, self.padding_mode)
        )


class Rand2DElasticd(RandomDictTransform):
    """`Rand2DElastic` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        spacing: Numbers,
        magnitude_range: tuple[float, float],
        spatial_size: Size | None = None,
        prob: float = 0.1,
        rotate_range: Ranges = None,
        shear_range: Ranges = None,
        translate_range: Ranges = None,
        scale_range: Ranges = None,
        mode: PerKey[str | int] = "bilinear",
        padding_mode: PerKey[str] = "reflection",
        device: Any = None,
        allow_missing_keys: bool = False,
    ) -> None:
        transform = Rand2DElastic(
            spacing, magnitude_range, prob, rotate_range, shear_range, translate_range, scale_range, spatial_size
        )
        super().__init__(keys, transform, allow_missing_keys, mode=mode, padding_mode=padding_mode)


class Rand3DElasticd(RandomDictTransform):
    """`Rand3DElastic` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        sigma_range: tuple[float, float],
        magnitude_range: tuple[float, float],
        spatial_size: Size | None = None,
        prob: float = 0.1,
        rotate_range: Ranges = None,
        shear_range: Ranges = None,
        translate_range: Ranges = None,
        scale_range: Ranges = None,
        mode: PerKey[str | int] = "bilinear",
        padding_mode: PerKey[str] = "reflection",
        device: Any = None,
        allow_missing_keys: bool = False,
    ) -> None:
        transform = Rand3DElastic(
            sigma_range, magnitude_range, prob, rotate_range, shear_range, translate_range, scale_range, spatial_size
        )
        super().__init__(keys, transform, allow_missing_keys, mode=mode, padding_mode=padding_mode)


class GridDistortiond(DictTransform):
    """`GridDistortion` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        num_cells: Size,
        distort_steps: Sequence[Sequence[float]],
        mode: PerKey[str | int] = "bilinear",
        padding_mode: PerKey[str] = "border",
        device: Any = None,
        allow_missing_keys: bool = False,
    ) -> None:
        transform = GridDistortion(num_cells, distort_steps)
        super().__init__(keys, transform, allow_missing_keys, mode=mode, padding_mode=padding_mode)


class RandGridDistortiond(RandomDictTransform):
    """`RandGridDistortion` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        num_cells: Size = 5,
        prob: float = 0.1,
        distort_limit: tuple[float, float] | float = (-0.03, 0.03),
        mode: PerKey[str | int] = "bilinear",
        padding_mode: PerKey[str] = "border",
        device: Any = None,
        allow_missing_keys: bool = False,
    ) -> None:
        transform = RandGridDistortion(num_cells, prob, distort_limit)
        super().__init__(keys, transform, allow_missing_keys, mode=mode, padding_mode=padding_mode)
