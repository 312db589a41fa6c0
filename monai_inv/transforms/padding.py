"""Padding: to a size, by a border, or to a multiple. `mode` and further arguments are NumPy's or torch's."""

from collections.abc import Sequence
from typing import Any

from monai.config import KeysCollection

from monai_inv.errors import GeometryError
from monai_inv.geometry import Grid, Step
from monai_inv.trace.modes import choose, padding
from monai_inv.transforms.arguments import Size, as_tuple, size_or
from monai_inv.transforms.base import SpatialTransform
from monai_inv.transforms.cropping import centred_window
from monai_inv.transforms.keyed import DictTransform, PerKey

__all__ = [
    "BorderPad",
    "BorderPadd",
    "DivisiblePad",
    "DivisiblePadd",
    "ResizeWithPadOrCrop",
    "ResizeWithPadOrCropd",
    "SpatialPad",
    "SpatialPadd",
]


class _Padding(SpatialTransform):
    def __init__(self, method: str, mode: str, lazy: bool, kwargs: dict[str, Any]) -> None:
        super().__init__(lazy)
        self.pad_at_end = choose("method", method, {"symmetric": False, "end": True})
        self.mode, self.kwargs = mode, kwargs

    def __call__(
        self,
        img: Any,
        to_pad: Sequence[tuple[int, int]] | None = None,
        mode: str | None = None,
        lazy: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        if to_pad is None:
            return self.call(img, lazy, mode=mode, kwargs=self.kwargs | kwargs)
        if any(to_pad[0]):
            raise GeometryError(f"`to_pad` must start with (0, 0): channels cannot be padded. Got {to_pad}.")
        border = BorderPad([width for pair in to_pad[1:] for width in pair], mode or self.mode, **self.kwargs | kwargs)
        return border.call(img, lazy, origin=self.origin)

    def to_size(self, grid: Grid, size: Sequence[int]) -> Step:
        return centred_window(grid.shape, size, self.pad_at_end, **padding(self.mode, self.kwargs))


class SpatialPad(_Padding):
    """Pad the axes that are shorter than `spatial_size`, on both sides or (method="end") at the end."""

    def __init__(
        self, spatial_size: Size, method: str = "symmetric", mode: str = "constant", lazy: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(method, mode, lazy, kwargs)
        self.spatial_size = spatial_size

    def step(self, grid: Grid) -> Step:
        return self.to_size(grid, list(map(max, grid.shape, size_or("spatial_size", self.spatial_size, grid.shape))))


class BorderPad(_Padding):
    """Pad by `spatial_border`: one width, one for each axis, or one for each side of each axis."""

    def __init__(self, spatial_border: Size, mode: str = "constant", lazy: bool = False, **kwargs: Any) -> None:
        super().__init__("symmetric", mode, lazy, kwargs)
        self.spatial_border = spatial_border

    def step(self, grid: Grid) -> Step:
        widths = as_tuple(self.spatial_border)
        if len(widths) not in (1, grid.ndim, 2 * grid.ndim) or any(width % 1 for width in widths):
            raise GeometryError(f"`spatial_border` must be 1, {grid.ndim} or {2 * grid.ndim} integers, got {widths}.")
        sides = [max(width, 0) for width in widths for _ in range(2 * grid.ndim // len(widths))]
        size = [before + n + after for before, n, after in zip(sides[::2], grid.shape, sides[1::2])]
        return Step.window(grid.shape, [-before for before in sides[::2]], size, **padding(self.mode, self.kwargs))


class DivisiblePad(_Padding):
    """Pad each axis to a multiple of `k`."""

    def __init__(
        self, k: Size, mode: str = "constant", method: str = "symmetric", lazy: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(method, mode, lazy, kwargs)
        self.k = k

    def step(self, grid: Grid) -> Step:
        return self.to_size(grid, [n + -n % k for n, k in zip(grid.shape, size_or("k", self.k, (1,) * grid.ndim))])


class ResizeWithPadOrCrop(_Padding):
    """Reach `spatial_size` by cropping the longer axes about their centre and padding the shorter ones."""

    def __init__(
        self,
        spatial_size: Size,
        method: str = "symmetric",
        mode: str = "constant",
        lazy: bool = False,
        **pad_kwargs: Any,
    ) -> None:
        super().__init__(method, mode, lazy, pad_kwargs)
        self.spatial_size = spatial_size

    def __call__(self, img: Any, mode: str | None = None, lazy: bool | None = None, **pad_kwargs: Any) -> Any:
        return super().__call__(img, None, mode, lazy, **pad_kwargs)

    def step(self, grid: Grid) -> Step:
        return self.to_size(grid, size_or("spatial_size", self.spatial_size, grid.shape))


class SpatialPadd(DictTransform):
    """`SpatialPad` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        spatial_size: Size,
        method: str = "symmetric",
        mode: PerKey[str] = "constant",
        allow_missing_keys: bool = False,
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(keys, SpatialPad(spatial_size, method, lazy=lazy, **kwargs), allow_missing_keys, mode=mode)


class BorderPadd(DictTransform):
    """`BorderPad` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        spatial_border: Size,
        mode: PerKey[str] = "constant",
        allow_missing_keys: bool = False,
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(keys, BorderPad(spatial_border, lazy=lazy, **kwargs), allow_missing_keys, mode=mode)


class DivisiblePadd(DictTransform):
    """`DivisiblePad` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        k: Size,
        mode: PerKey[str] = "constant",
        method: str = "symmetric",
        allow_missing_keys: bool = False,
        lazy: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(keys, DivisiblePad(k, method=method, lazy=lazy, **kwargs), allow_missing_keys, mode=mode)


class ResizeWithPadOrCropd(DictTransform):
    """`ResizeWithPadOrCrop` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        spatial_size: Size,
        mode: PerKey[str] = "constant",
        allow_missing_keys: bool = False,
        method: str = "symmetric",
        lazy: bool = False,
        **pad_kwargs: Any,
    ) -> None:
        transform = ResizeWithPadOrCrop(spatial_size, method, lazy=lazy, **pad_kwargs)
        super().__init__(keys, transform, allow_missing_keys, mode=mode)
