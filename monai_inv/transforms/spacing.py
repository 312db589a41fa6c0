"""Onto a grid that is given in the world's terms: by its spacing, by an affine, or by another image."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from monai.config import KeysCollection

from monai_inv.convert import convert_data_type
from monai_inv.errors import GeometryError
from monai_inv.geometry import Grid, Step, matrices, regridding
from monai_inv.geometry.matrices import Shape
from monai_inv.trace.modes import interpolation
from monai_inv.transforms.arguments import Numbers, Size, as_tuple, one_for_each_key, per_axis, size_or
from monai_inv.transforms.base import GeometricTransform, ImageTransform
from monai_inv.transforms.keyed import DictTransform, PerKey
from monai_inv.transforms.volume import Volume

__all__ = ["ResampleToMatch", "ResampleToMatchd", "Spacing", "Spacingd", "SpatialResample", "SpatialResampled"]


class Spacing(GeometricTransform):
    """Resample to voxels of `pixdim` mm. An axis whose spacing is within `min_pixdim` and `max_pixdim` keeps it.

    `dtype` and `recompute_affine` change nothing: coordinates are always float64, and the affine is always true.
    """

    needs_affine = True
    output_spatial_shape: Sequence[int] | None = None

    def __init__(
        self,
        pixdim: Numbers,
        diagonal: bool = False,
        mode: str | int = "bilinear",
        padding_mode: str = "border",
        align_corners: bool = False,
        dtype: Any = np.float64,
        scale_extent: bool = False,
        recompute_affine: bool = False,
        min_pixdim: Numbers | None = None,
        max_pixdim: Numbers | None = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(lazy)
        self.pixdim, self.diagonal, self.scale_extent = as_tuple(pixdim), diagonal, scale_extent
        self.mode, self.padding_mode, self.align_corners = mode, padding_mode, align_corners
        self.min_pixdim, self.max_pixdim = as_tuple(min_pixdim), as_tuple(max_pixdim)
        if not self.pixdim or any(isinstance(size, str) or size == math.inf for size in self.pixdim):
            raise GeometryError(f"Spacing: `pixdim` must be finite numbers of millimetres, got {pixdim!r}.")
        if any(low and high and not 0 <= low <= high for low, high in zip(self.min_pixdim, self.max_pixdim)):
            raise GeometryError(f"Spacing: expected 0 <= min_pixdim <= max_pixdim, got {min_pixdim} and {max_pixdim}.")

    def __call__(
        self,
        data_array: Any,
        mode: str | int | None = None,
        padding_mode: str | None = None,
        align_corners: bool | None = None,
        dtype: Any = None,
        scale_extent: bool | None = None,
        output_spatial_shape: Size | None = None,
        lazy: bool | None = None,
    ) -> Any:
        return self.call(
            data_array,
            lazy,
            mode=mode,
            padding_mode=padding_mode,
            align_corners=align_corners,
            scale_extent=scale_extent,
            output_spatial_shape=output_spatial_shape,
        )

    def steps_for(self, volume: Volume, draw: None) -> Step:
        volume.require_spatial_axes("pixdim", len(self.pixdim))
        grid = volume.world_grid()
        sampling = (self.mode, self.padding_mode, self.align_corners)
        size = (
            None
            if self.output_spatial_shape is None
            else per_axis("output_spatial_shape", self.output_spatial_shape, grid.ndim)
        )
        return _respacing(grid, self._spacing(grid), self.diagonal, self.scale_extent, size, sampling)

    def _spacing(self, grid: Grid) -> tuple[float, ...]:
        spacing = []
        for axis, present in enumerate(grid.spacing):
            target = self.pixdim[min(axis, len(self.pixdim) - 1)]
            low = high = target = target if target and target > 0 else present
            if self.min_pixdim or self.max_pixdim:
                low = min(target, _limit(self.min_pixdim, axis, target))
                high = max(target, _limit(self.max_pixdim, axis, target))
            spacing.append(present if low - regridding.SAME <= present <= high + regridding.SAME else target)
        return tuple(spacing)


def _limit(limits: tuple, axis: int, default: float) -> float:
    return default if axis >= len(limits) or limits[axis] is None or math.isnan(limits[axis]) else limits[axis]


@functools.lru_cache(maxsize=64)
def _respacing(grid: Grid, spacing: tuple, diagonal: bool, extent: bool, size: Shape | None, sampling: tuple) -> Step:
    shape, matrix = regridding.respaced(grid, spacing, diagonal, extent)
    size = size_or("output_spatial_shape", size, shape)
    return _resampling(sampling, grid, size, matrix, all(given >= needed - 1 for given, needed in zip(size, shape)))


def _resampling(sampling: tuple, grid: Grid, shape: Sequence[int], matrix: np.ndarray, keeps_view: bool | None) -> Step:
    if tuple(shape) == grid.shape and np.abs(matrix - matrices.identity(len(matrix))).max() <= regridding.SAME:
        matrix = matrices.identity(len(matrix))  # a header's rounding is no reason to blur an image
    step = Step.affine(grid.shape, shape, matrix, **interpolation(*sampling))
    return step._replace(keeps_view=step.covers_input() if keeps_view is None else keeps_view)


class SpatialResample(GeometricTransform):
    """Resample onto the grid of `dst_affine` and `spatial_size`, which are given in the call."""

    needs_affine = True
    dst_affine: Any = None
    spatial_size: Size | None = None

    def __init__(
        self,
        mode: str | int = "bilinear",
        padding_mode: str = "border",
        align_corners: bool = False,
        dtype: Any = np.float64,
        lazy: bool = False,
    ) -> None:
        super().__init__(lazy)
        self.mode, self.padding_mode, self.align_corners = mode, padding_mode, align_corners

    def __call__(
        self,
        img: Any,
        dst_affine: Any = None,
        spatial_size: Size | None = None,
        mode: str | int | None = None,
        padding_mode: str | None = None,
        align_corners: bool | None = None,
        dtype: Any = None,
        lazy: bool | None = None,
    ) -> Any:
        return self.call(
            img,
            lazy,
            dst_affine=dst_affine,
            spatial_size=spatial_size,
            mode=mode,
            padding_mode=padding_mode,
            align_corners=align_corners,
        )

    def steps_for(self, volume: Volume, draw: None) -> Step:
        grid, target = volume.world_grid(), None
        if self.dst_affine is not None:
            target = Grid(grid.shape, convert_data_type(self.dst_affine, np.ndarray, wrap_sequence=True)[0])
        size = None if self.spatial_size is None else size_or("spatial_size", self.spatial_size, grid.shape)
        return _regridding(grid, target, size, (self.mode, self.padding_mode, self.align_corners))


@functools.lru_cache(maxsize=64)
def _regridding(grid: Grid, target: Grid | None, size: Shape | None, sampling: tuple) -> Step:
    matrix = matrices.identity(grid.ndim + 1) if target is None else regridding.between(grid, target)
    return _resampling(sampling, grid, size or regridding.enclosing_shape(grid.shape, matrix[:-1, :-1]), matrix, None)


class ResampleToMatch(SpatialResample):
    """Resample onto the grid of `img_dst`, which is given in the call. The image keeps its own metadata."""

    def __call__(
        self,
        img: Any,
        img_dst: Any,
        mode: str | int | None = None,
        padding_mode: str | None = None,
        align_corners: bool | None = None,
        dtype: Any = None,
        lazy: bool | None = None,
    ) -> Any:
        return self.call(img, lazy, mode=mode, padding_mode=padding_mode, align_corners=align_corners, **_onto(img_dst))


def _onto(image: Any) -> dict[str, Any]:
    grid = Volume.of(image).world_grid()
    return {"dst_affine": grid.affine, "spatial_size": grid.shape}


class Spacingd(DictTransform):
    """`Spacing` on each key. With `ensure_same_shape`, keys of one shape and spacing come out in one shape."""

    def __init__(
        self,
        keys: KeysCollection,
        pixdim: Numbers,
        diagonal: bool = False,
        mode: PerKey[str | int] = "bilinear",
        padding_mode: PerKey[str] = "border",
        align_corners: PerKey[bool] = False,
        dtype: Any = np.float64,
        scale_extent: PerKey[bool] = False,
        recompute_affine: bool = False,
        min_pixdim: Numbers | None = None,
        max_pixdim: Numbers | None = None,
        ensure_same_shape: bool = True,
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        transform = Spacing(pixdim, diagonal, min_pixdim=min_pixdim, max_pixdim=max_pixdim, lazy=lazy)
        super().__init__(
            keys,
            transform,
            allow_missing_keys,
            mode=mode,
            padding_mode=padding_mode,
            align_corners=align_corners,
            scale_extent=scale_extent,
        )
        self.ensure_same_shape = ensure_same_shape

    def adapted(self, transforms: dict[Hashable, ImageTransform], data: dict) -> dict[Hashable, ImageTransform]:
        first, *others = transforms
        for key in others if self.ensure_same_shape else ():
            grid, own = data[first].grid, data[key].grid
            if own != grid and own.shape == grid.shape and np.allclose(own.spacing, grid.spacing, atol=regridding.SAME):
                shape = transforms[first].steps_for(data[first], None).output_shape
                transforms[key] = transforms[key].with_options(output_spatial_shape=shape)
        return transforms


class SpatialResampled(DictTransform):
    """`SpatialResample` on each key. `dst_keys` name the items that hold the target affines."""

    def __init__(
        self,
        keys: KeysCollection,
        mode: PerKey[str | int] = "bilinear",
        padding_mode: PerKey[str] = "border",
        align_corners: PerKey[bool] = False,
        dtype: Any = np.float64,
        dst_keys: KeysCollection = "dst_affine",
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        transform = SpatialResample(lazy=lazy)
        super().__init__(
            keys, transform, allow_missing_keys, mode=mode, padding_mode=padding_mode, align_corners=align_corners
        )
        self.dst_keys = dict(zip(self.keys, one_for_each_key("dst_keys", dst_keys, self.keys)))

    def adapted(self, transforms: dict[Hashable, ImageTransform], data: dict) -> dict[Hashable, ImageTransform]:
        return {
            key: own.with_options(dst_affine=self.lookup(data, self.dst_keys[key])) for key, own in transforms.items()
        }


class ResampleToMatchd(DictTransform):
    """`ResampleToMatch` on each key. `key_dst` names the image to match."""

    def __init__(
        self,
        keys: KeysCollection,
        key_dst: Hashable,
        mode: PerKey[str | int] = "bilinear",
        padding_mode: PerKey[str] = "border",
        align_corners: PerKey[bool] = False,
        dtype: Any = np.float64,
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        transform = ResampleToMatch(lazy=lazy)
        super().__init__(
            keys, transform, allow_missing_keys, mode=mode, padding_mode=padding_mode, align_corners=align_corners
        )
        self.key_dst = key_dst

    def adapted(self, transforms: dict[Hashable, ImageTransform], data: dict) -> dict[Hashable, ImageTransform]:
        target = _onto(self.lookup(data, self.key_dst))
        return {key: own.with_options(**target) for key, own in transforms.items()}
