"""The same field of view in another number of voxels: by size, or by a zoom factor."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection

from monai_inv.errors import GeometryError, MonaiInvError
from monai_inv.geometry import Grid, Step
from monai_inv.trace.modes import MODE_NAMES, choose, padding
from monai_inv.transforms.arguments import Numbers, Size, as_tuple, per_axis, size_or
from monai_inv.transforms.base import RandomSpatialTransform, SpatialTransform
from monai_inv.transforms.cropping import centred_window
from monai_inv.transforms.keyed import DictTransform, PerKey, RandomDictTransform

__all__ = ["RandZoom", "RandZoomd", "Resize", "Resized", "Zoom", "Zoomd"]


class Resize(SpatialTransform):
    """The same field of view in `spatial_size` voxels; with size_mode="longest", that many along the longest axis."""

    def __init__(
        self,
        spatial_size: Size,
        size_mode: str = "all",
        mode: str = "area",
        align_corners: bool | None = None,
        anti_aliasing: bool = False,
        anti_aliasing_sigma: Numbers | None = None,
        dtype: Any = torch.float32,
        lazy: bool = False,
    ) -> None:
        super().__init__(lazy)
        self.spatial_size, self.mode, self.align_corners = spatial_size, mode, align_corners
        self.size_mode = choose("size_mode", size_mode, {"all": "all", "longest": "longest"})
        self.anti_aliasing, self.anti_aliasing_sigma = anti_aliasing, anti_aliasing_sigma

    def __call__(
        self,
        img: Any,
        mode: str | None = None,
        align_corners: bool | None = None,
        anti_aliasing: bool | None = None,
        anti_aliasing_sigma: Numbers | None = None,
        dtype: Any = None,
        lazy: bool | None = None,
    ) -> Any:
        return self.call(
            img,
            lazy,
            mode=mode,
            align_corners=align_corners,
            anti_aliasing=anti_aliasing,
            anti_aliasing_sigma=anti_aliasing_sigma,
        )

    def step(self, grid: Grid) -> Step:
        if self.size_mode == "all":
            size = size_or("spatial_size", self.spatial_size, grid.shape)
        elif isinstance(self.spatial_size, int):
            size = tuple(max(1, round(n * (self.spatial_size / max(grid.shape)))) for n in grid.shape)
        else:
            raise GeometryError(f"size_mode='longest' needs one integer `spatial_size`, got {self.spatial_size!r}.")
        step = _resize(self, grid, size)
        if self.anti_aliasing and step.mode == "label":
            raise MonaiInvError("anti_aliasing would blur the labels that mode='label' keeps. Leave it out.")
        return step._replace(blur=self._blur(grid, size)) if self.anti_aliasing else step

    def _blur(self, grid: Grid, size: tuple[int, ...]) -> tuple[float, ...]:
        widths = [(old / new - 1) / 2 for old, new in zip(grid.shape, size)]
        given = (
            widths
            if self.anti_aliasing_sigma is None
            else per_axis("anti_aliasing_sigma", self.anti_aliasing_sigma, grid.ndim)
        )
        return tuple(float(sigma) if width > 0 else 0.0 for sigma, width in zip(given, widths))


def _resize(transform: Any, grid: Grid, size: Sequence[int]) -> Step:
    mode = choose("mode", transform.mode, MODE_NAMES)
    if transform.align_corners and mode == "area":
        raise MonaiInvError("align_corners=True does not apply to mode='area'. Choose a linear mode, or leave it out.")
    return Step.resize(grid.shape, size, bool(transform.align_corners), mode=mode)


class _Zooming:
    """What `Zoom` and `RandZoom` share."""

    def __init__(self, mode: str, padding_mode: str, align_corners: bool | None, keep_size: bool, kwargs: dict) -> None:
        self.mode, self.padding_mode, self.align_corners = mode, padding_mode, align_corners
        self.keep_size, self.kwargs = keep_size, kwargs

    def zoomed(self, grid: Grid, factors: Sequence[float]) -> list[Step]:
        resize = _resize(self, grid, [math.floor(n * factor) for n, factor in zip(grid.shape, factors)])
        if not self.keep_size:
            return [resize]
        return [resize, centred_window(resize.output_shape, grid.shape, **padding(self.padding_mode, self.kwargs))]


class Zoom(SpatialTransform, _Zooming):
    """Magnify by `zoom`. With `keep_size`, crop or pad the result to the input's shape."""

    def __init__(
        self,
        zoom: Numbers,
        mode: str = "area",
        padding_mode: str = "edge",
        align_corners: bool | None = None,
        dtype: Any = torch.float32,
        keep_size: bool = True,
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        SpatialTransform.__init__(self, lazy)
        _Zooming.__init__(self, mode, padding_mode, align_corners, keep_size, kwargs)
        self.zoom = zoom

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

    def step(self, grid: Grid) -> list[Step]:
        return self.zoomed(grid, per_axis("zoom", self.zoom, grid.ndim))


class RandZoom(RandomSpatialTransform, _Zooming):
    """`Zoom` by one factor for all axes, one for each, or in 3D one for the first two and one for the last."""

    def __init__(
        self,
        prob: float = 0.1,
        min_zoom: Numbers = 0.9,
        max_zoom: Numbers = 1.1,
        mode: str = "area",
        padding_mode: str = "edge",
        align_corners: bool | None = None,
        dtype: Any = torch.float32,
        keep_size: bool = True,
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        RandomSpatialTransform.__init__(self, prob, lazy)
        _Zooming.__init__(self, mode, padding_mode, align_corners, keep_size, kwargs)
        self.min_zoom, self.max_zoom = as_tuple(min_zoom), as_tuple(max_zoom)
        if len(self.min_zoom) != len(self.max_zoom):
            raise GeometryError(f"RandZoom: min_zoom and max_zoom must be equally long, got {min_zoom} and {max_zoom}.")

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
        return [self.R.uniform(low, high) for low, high in zip(self.min_zoom, self.max_zoom)]

    def step(self, grid: Grid, draw: list[float]) -> list[Step]:
        return self.zoomed(grid, per_axis("min_zoom", draw[:1] * (grid.ndim - len(draw)) + draw, grid.ndim))

    def skip(self, grid: Grid) -> list[Step]:
        return self.step(grid, [1.0])


class Resized(DictTransform):
    """`Resize` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        spatial_size: Size,
        size_mode: str = "all",
        mode: PerKey[str] = "area",
        align_corners: PerKey[bool | None] = None,
        anti_aliasing: PerKey[bool] = False,
        anti_aliasing_sigma: PerKey[Numbers | None] = None,
        dtype: Any = np.float32,
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        transform = Resize(spatial_size, size_mode, lazy=lazy)
        super().__init__(
            keys,
            transform,
            allow_missing_keys,
            mode=mode,
            align_corners=align_corners,
            anti_aliasing=anti_aliasing,
            anti_aliasing_sigma=anti_aliasing_sigma,
        )


class Zoomd(DictTransform):
    """`Zoom` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        zoom: Numbers,
        mode: PerKey[str] = "area",
        padding_mode: PerKey[str] = "edge",
        align_corners: PerKey[bool | None] = None,
        dtype: Any = np.float32,
        keep_size: bool = True,
        allow_missing_keys: bool = False,
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        transform = Zoom(zoom, keep_size=keep_size, lazy=lazy, **kwargs)
        super().__init__(
            keys, transform, allow_missing_keys, mode=mode, padding_mode=padding_mode, align_corners=align_corners
        )


class RandZoomd(RandomDictTransform):
    """`RandZoom` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        prob: float = 0.1,
        min_zoom: Numbers = 0.9,
        max_zoom: Numbers = 1.1,
        mode: PerKey[str] = "area",
        padding_mode: PerKey[str] = "edge",
        align_corners: PerKey[bool | None] = None,
        dtype: Any = np.float32,
        keep_size: bool = True,
        allow_missing_keys: bool = False,
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        transform = RandZoom(prob, min_zoom, max_zoom, keep_size=keep_size, lazy=lazy, **kwargs)
        super().__init__(
            keys, transform, allow_missing_keys, mode=mode, padding_mode=padding_mode, align_corners=align_corners
        )
