"""Rotations and general affine maps about the image's centre."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection

from monai_inv.convert import convert_data_type
from monai_inv.errors import GeometryError
from monai_inv.geometry import Grid, Step, matrices
from monai_inv.trace.modes import MODE_NAMES, interpolation
from monai_inv.transforms.arguments import Numbers, Ranges, Size, as_tuple, interval, per_axis, size_or
from monai_inv.transforms.base import RandomSpatialTransform, SpatialTransform
from monai_inv.transforms.keyed import DictTransform, PerKey, RandomDictTransform
from monai_inv.transforms.volume import Volume

__all__ = ["Affine", "Affined", "RandAffine", "RandAffined", "RandRotate", "RandRotated", "Rotate", "Rotated"]


def _rotation(transform: Any, grid: Grid, angles: Sequence[float], order: str = "XYZ") -> Step:
    motion, shape = matrices.rotation(grid.ndim, angles, order), grid.shape
    if not transform.keep_size:
        shape = tuple((np.abs(motion[:-1, :-1]) @ grid.shape + 0.5).astype(int).tolist())
    return Step.affine(grid.shape, shape, matrices.about_centres(motion, grid.shape, shape), **_sampling(transform))


def _sampling(transform: Any) -> dict[str, Any]:
    """Here MONAI reads the orders 0, 1 and 3 as names of torch's modes, rather than as splines."""
    return interpolation(
        MODE_NAMES.get(transform.mode, transform.mode), transform.padding_mode, transform.align_corners
    )


class Rotate(SpatialTransform):
    """Turn by `angle` radians: one angle in 2D, three in 3D."""

    def __init__(
        self,
        angle: Numbers,
        keep_size: bool = True,
        mode: str = "bilinear",
        padding_mode: str = "border",
        align_corners: bool = False,
        dtype: Any = torch.float32,
        lazy: bool = False,
        rotate_order: str = "XYZ",
    ) -> None:
        super().__init__(lazy)
        self.angle, self.keep_size, self.rotate_order = angle, keep_size, rotate_order
        self.mode, self.padding_mode, self.align_corners = mode, padding_mode, align_corners

    def __call__(
        self,
        img: Any,
        mode: str | None = None,
        padding_mode: str | None = None,
        align_corners: bool | None = None,
        dtype: Any = None,
        lazy: bool | None = None,
    ) -> Any:
        return self.call(img, lazy, mode=mode, padding_mode=padding_mode, align_corners=align_corners)

    def step(self, grid: Grid) -> Step:
        return _rotation(self, grid, per_axis("angle", self.angle, 3 if grid.ndim == 3 else 1), self.rotate_order)


class RandRotate(RandomSpatialTransform):
    """`Rotate` by uniform angles. A range is (low, high), or `x` for (-x, x). 2D images use `range_x`."""

    def __init__(
        self,
        range_x: Numbers = 0.0,
        range_y: Numbers = 0.0,
        range_z: Numbers = 0.0,
        prob: float = 0.1,
        keep_size: bool = True,
        mode: str = "bilinear",
        padding_mode: str = "border",
        align_corners: bool = False,
        dtype: Any = np.float32,
        lazy: bool = False,
    ) -> None:
        super().__init__(prob, lazy)
        self.ranges = [interval("range_x", range_x), interval("range_y", range_y), interval("range_z", range_z)]
        self.keep_size, self.mode, self.padding_mode, self.align_corners = keep_size, mode, padding_mode, align_corners

    def __call__(
        self,
        img: Any,
        mode: str | None = None,
        padding_mode: str | None = None,
        align_corners: bool | None = None,
        dtype: Any = None,
        randomize: bool = True,
        lazy: bool | None = None,
    ) -> Any:
        return self.call(img, lazy, randomize, mode=mode, padding_mode=padding_mode, align_corners=align_corners)

    def draw(self, grid: Grid) -> list[float]:
        return [self.R.uniform(low, high) for low, high in self.ranges]

    def step(self, grid: Grid, draw: list[float]) -> Step:
        return _rotation(self, grid, draw)

    def skip(self, grid: Grid) -> Step:
        return Step.identity(grid.shape, **_sampling(self))


class Affine(SpatialTransform):
    """Sample the input at rotation @ shear @ translation @ scaling of the output's voxels, about the centres.

    `affine` gives that matrix directly. A call returns the image and the output-to-input matrix in voxels, unless
    `image_only`; in a `Compose`, only the image goes on. The result stays on the input's device.
    """

    def __init__(
        self,
        rotate_params: Numbers | None = None,
        shear_params: Numbers | None = None,
        translate_params: Numbers | None = None,
        scale_params: Numbers | None = None,
        affine: Any = None,
        spatial_size: Size | None = None,
        mode: str | int = "bilinear",
        padding_mode: str = "reflection",
        normalized: bool = False,
        device: Any = None,
        dtype: Any = np.float32,
        align_corners: bool = False,
        image_only: bool = False,
        lazy: bool = False,
        rotate_order: str = "XYZ",
    ) -> None:
        super().__init__(lazy)
        given = {"rotate": rotate_params, "shear": shear_params, "translate": translate_params, "scale": scale_params}
        self.parameters = {name: as_tuple(values) for name, values in given.items()}
        self.affine = convert_data_type(affine, np.ndarray, dtype=np.float64, wrap_sequence=True)[0]
        self.spatial_size, self.normalized, self.image_only, self.rotate_order = (
            spatial_size,
            normalized,
            image_only,
            rotate_order,
        )
        self.mode, self.padding_mode, self.align_corners = mode, padding_mode, align_corners

    def __call__(
        self,
        img: Any,
        spatial_size: Size | None = None,
        mode: str | int | None = None,
        padding_mode: str | None = None,
        lazy: bool | None = None,
    ) -> Any:
        options: dict[str, Any] = {"spatial_size": spatial_size, "mode": mode, "padding_mode": padding_mode}
        image = self.call(img, lazy, **options)
        if self.image_only:
            return image
        return image, torch.tensor(
            self.with_given(**options).step(Volume(img).grid).output_to_input, dtype=torch.float64
        )

    def step(self, grid: Grid) -> Step:
        if self.affine is None:
            motion = matrices.motion(grid.ndim, **self.parameters, rotate_order=self.rotate_order)
        elif self.affine.ndim == 2 and len(self.affine) == self.affine.shape[1]:
            motion = matrices.resized(self.affine, grid.ndim + 1)
        else:
            raise GeometryError(f"`affine` must be a square matrix, got shape {self.affine.shape}.")
        if self.normalized:  # the matrix then gives coordinates that run from -1 to 1 across the input
            motion = np.diag([*(n / 2 for n in grid.shape), 1]) @ motion
        return centred_step(self, grid, motion, self.align_corners)


def centred_step(transform: Any, grid: Grid, motion: np.ndarray, align_corners: bool = False) -> Step:
    """`motion` about the centres, with the `spatial_size`, `mode` and `padding_mode` of `transform`."""
    shape = size_or("spatial_size", transform.spatial_size, grid.shape)
    matrix = matrices.about_centres(motion, grid.shape, shape, align_corners)
    return Step.affine(
        grid.shape, shape, matrix, **interpolation(transform.mode, transform.padding_mode, align_corners)
    )


class RandomMotion(RandomSpatialTransform):
    """The random affine part of `RandAffine` and of the elastic transforms."""

    def __init__(
        self,
        prob: float,
        ranges: Sequence[Ranges],
        spatial_size: Size | None,
        mode: str | int,
        padding_mode: str,
        lazy: bool = False,
    ) -> None:
        super().__init__(prob, lazy)
        names = ("rotate_range", "shear_range", "translate_range", "scale_range")
        self.ranges = [
            [interval(name, 0 if each is None else each) for each in as_tuple(given)]
            for name, given in zip(names, ranges)
        ]
        self.spatial_size, self.mode, self.padding_mode = spatial_size, mode, padding_mode

    def draw(self, grid: Grid) -> Any:
        rotate, shear, translate, scale = ([self.R.uniform(*limits) for limits in ranges] for ranges in self.ranges)
        return rotate, shear, translate, [1 + change for change in scale]

    def step(self, grid: Grid, draw: Any) -> Step:
        return centred_step(self, grid, matrices.motion(grid.ndim, *draw))

    def skip(self, grid: Grid) -> Step:
        return centred_step(self, grid, matrices.identity(grid.ndim + 1))


class RandAffine(RandomMotion):
    """`Affine` with uniform parameters. Each range has an element per axis: (low, high), or `x` for (-x, x).

    A scale is 1 plus its draw. There is no coordinate grid, so `cache_grid` changes nothing.
    """

    def __init__(
        self,
        prob: float = 0.1,
        rotate_range: Ranges = None,
        shear_range: Ranges = None,
        translate_range: Ranges = None,
        scale_range: Ranges = None,
        spatial_size: Size | None = None,
        mode: str | int = "bilinear",
        padding_mode: str = "reflection",
        cache_grid: bool = False,
        device: Any = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(
            prob, (rotate_range, shear_range, translate_range, scale_range), spatial_size, mode, padding_mode, lazy
        )

    def __call__(
        self,
        img: Any,
        spatial_size: Size | None = None,
        mode: str | int | None = None,
        padding_mode: str | None = None,
        randomize: bool = True,
        grid: None = None,
        lazy: bool | None = None,
    ) -> Any:
        if grid is not None:
            raise GeometryError("RandAffine cannot record a dense `grid`. Use Affine with its matrix.")
        return self.call(img, lazy, randomize, spatial_size=spatial_size, mode=mode, padding_mode=padding_mode)


class Rotated(DictTransform):
    """`Rotate` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        angle: Numbers,
        keep_size: bool = True,
        mode: PerKey[str] = "bilinear",
        padding_mode: PerKey[str] = "border",
        align_corners: PerKey[bool] = False,
        dtype: Any = np.float32,
        allow_missing_keys: bool = False,
        lazy: bool = False,
        rotate_order: str = "XYZ",
    ) -> None:
        transform = Rotate(angle, keep_size, lazy=lazy, rotate_order=rotate_order)
        super().__init__(
            keys, transform, allow_missing_keys, mode=mode, padding_mode=padding_mode, align_corners=align_corners
        )


class RandRotated(RandomDictTransform):
    """`RandRotate` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        range_x: Numbers = 0.0,
        range_y: Numbers = 0.0,
        range_z: Numbers = 0.0,
        prob: float = 0.1,
        keep_size: bool = True,
        mode: PerKey[str] = "bilinear",
        padding_mode: PerKey[str] = "border",
        align_corners: PerKey[bool] = False,
        dtype: Any = np.float32,
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        transform = RandRotate(range_x, range_y, range_z, prob, keep_size, lazy=lazy)
        super().__init__(
            keys, transform, allow_missing_keys, mode=mode, padding_mode=padding_mode, align_corners=align_corners
        )


class Affined(DictTransform):
    """`Affine` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        rotate_params: Numbers | None = None,
        shear_params: Numbers | None = None,
        translate_params: Numbers | None = None,
        scale_params: Numbers | None = None,
        affine: Any = None,
        spatial_size: Size | None = None,
        mode: PerKey[str | int] = "bilinear",
        padding_mode: PerKey[str] = "reflection",
        device: Any = None,
        dtype: Any = np.float32,
        align_corners: bool = False,
        allow_missing_keys: bool = False,
        lazy: bool = False,
        rotate_order: str = "XYZ",
    ) -> None:
        transform = Affine(
            rotate_params,
            shear_params,
            translate_params,
            scale_params,
            affine,
            spatial_size,
            align_corners=align_corners,
            lazy=lazy,
            rotate_order=rotate_order,
        )
        super().__init__(keys, transform, allow_missing_keys, mode=mode, padding_mode=padding_mode)


class RandAffined(RandomDictTransform):
    """`RandAffine` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        spatial_size: Size | None = None,
        prob: float = 0.1,
        rotate_range: Ranges = None,
        shear_range: Ranges = None,
        translate_range: Ranges = None,
        scale_range: Ranges = None,
        mode: PerKey[str | int] = "bilinear",
        padding_mode: PerKey[str] = "reflection",
        cache_grid: bool = False,
        device: Any = None,
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        transform = RandAffine(prob, rotate_range, shear_range, translate_range, scale_range, spatial_size, lazy=lazy)
        super().__init__(keys, transform, allow_missing_keys, mode=mode, padding_mode=padding_mode)
