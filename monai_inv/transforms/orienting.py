"""Flips, right-angle turns and other moves of whole axes."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import nibabel as nib
import numpy as np
import torch
from monai.config import KeysCollection

from monai_inv.errors import GeometryError, MonaiInvError
from monai_inv.geometry import Grid, Step
from monai_inv.trace.operations import Layout
from monai_inv.transforms.arguments import as_tuple, axes_of
from monai_inv.transforms.base import (
    GeometricTransform,
    ImageTransform,
    RandomSpatialTransform,
    Recorded,
    SpatialTransform,
)
from monai_inv.transforms.keyed import DictTransform, Keyed, RandomDictTransform
from monai_inv.transforms.volume import Volume

__all__ = [
    "Flip",
    "Flipd",
    "Orientation",
    "Orientationd",
    "RandAxisFlip",
    "RandAxisFlipd",
    "RandFlip",
    "RandFlipd",
    "RandRotate90",
    "RandRotate90d",
    "Rotate90",
    "Rotate90d",
    "SqueezeDim",
    "SqueezeDimd",
    "Transpose",
    "Transposed",
]

Axes = Sequence[int] | int | None
Labels = Sequence[tuple[str, str]] | None

_LABELS = {"RAS": (("L", "R"), ("P", "A"), ("I", "S")), "LPS": (("R", "L"), ("A", "P"), ("I", "S"))}


class Orientation(GeometricTransform):
    """Flip and permute the axes to point the way `axcodes` says, such as "RAS"."""

    needs_affine = True

    def __init__(
        self, axcodes: str | None = None, as_closest_canonical: bool = False, labels: Labels = None, lazy: bool = False
    ) -> None:
        super().__init__(lazy)
        if axcodes is None and not as_closest_canonical:
            raise MonaiInvError("Orientation needs `axcodes`, such as 'RAS', or as_closest_canonical=True.")
        if axcodes is not None and as_closest_canonical:
            warnings.warn("as_closest_canonical=True takes the place of `axcodes`.", stacklevel=2)
        self.axcodes, self.as_closest_canonical, self.labels = axcodes, as_closest_canonical, labels

    def __call__(self, data_array: Any, lazy: bool | None = None) -> Any:
        return self.call(data_array, lazy)

    def steps_for(self, volume: Volume, draw: None) -> Step:
        volume.require_spatial_axes("axcodes", 3 if self.as_closest_canonical else len(self.axcodes or ()))
        grid = volume.world_grid()
        labels = _LABELS.get(str(volume.meta.get("space")), _LABELS["RAS"]) if self.labels is None else self.labels
        codes = None if self.as_closest_canonical else tuple(self.axcodes or ())
        return Step.permute(
            grid.shape, *_reorientation(grid.axes.tobytes(), grid.ndim, codes, tuple(map(tuple, labels)))
        )


@functools.lru_cache(maxsize=256)
def _reorientation(axes: bytes, ndim: int, codes: tuple[str, ...] | None, labels: tuple) -> tuple[tuple, tuple]:
    """The order of the input's axes, and those to flip."""
    columns = np.frombuffer(axes).reshape(-1, ndim)[:3]
    present = nib.io_orientation(np.pad(columns, ((0, 1), (0, 1)))).astype(int).tolist()
    axis_along = {world: (axis, direction) for axis, (world, direction) in enumerate(present)}
    wanted = [(world, 1) for world in sorted(axis_along)]
    if codes is not None:
        meanings = {code: (world, sign) for world, pair in enumerate(labels) for code, sign in zip(pair, (-1, 1))}
        wanted = [meanings[code] for code in codes if code in meanings and meanings[code][0] in axis_along]
        if not set(codes) <= set(meanings) or sorted(world for world, _ in wanted) != sorted(axis_along):
            choices = " and ".join("/".join(labels[world]) for world in sorted(axis_along) if world < len(labels))
            raise GeometryError(f"`axcodes` must have one letter each of {choices}, got {''.join(codes)!r}.")
    order = tuple(axis_along[world][0] for world, _ in wanted)
    return order, tuple(axis_along[world][0] for world, sign in wanted if axis_along[world][1] != sign)


class Flip(SpatialTransform):
    """Reverse the given spatial axes, or all of them."""

    def __init__(self, spatial_axis: Axes = None, lazy: bool = False) -> None:
        super().__init__(lazy)
        self.spatial_axis = spatial_axis

    def step(self, grid: Grid) -> Step:
        return Step.flip(grid.shape, axes_of("spatial_axis", self.spatial_axis, grid.ndim))


class RandFlip(RandomSpatialTransform):
    """`Flip`, with probability `prob`."""

    def __init__(self, prob: float = 0.1, spatial_axis: Axes = None, lazy: bool = False) -> None:
        super().__init__(prob, lazy)
        self.spatial_axis = spatial_axis

    def draw(self, grid: Grid) -> bool:
        return True

    def step(self, grid: Grid, draw: bool) -> Step:
        return Step.flip(grid.shape, axes_of("spatial_axis", self.spatial_axis, grid.ndim))


class RandAxisFlip(RandomSpatialTransform):
    """Reverse one spatial axis, chosen at random."""

    def __init__(self, prob: float = 0.1, lazy: bool = False) -> None:
        super().__init__(prob, lazy)

    def draw(self, grid: Grid) -> int:
        return self.R.randint(grid.ndim)

    def step(self, grid: Grid, draw: int) -> Step:
        return Step.flip(grid.shape, [draw])


def _quarter_turns(grid: Grid, turns: int, spatial_axes: Sequence[int]) -> Step:
    axes = axes_of("spatial_axes", spatial_axes, grid.ndim)
    if len(axes) != 2:
        raise GeometryError(f"`spatial_axes` must be the two axes of a plane, got {spatial_axes!r}.")
    return Step.quarter_turns(grid.shape, turns, *axes)


class Rotate90(SpatialTransform):
    """Turn by `k` right angles in the plane of `spatial_axes`."""

    def __init__(self, k: int = 1, spatial_axes: tuple[int, int] = (0, 1), lazy: bool = False) -> None:
        super().__init__(lazy)
        self.k, self.spatial_axes = k, spatial_axes

    def step(self, grid: Grid) -> Step:
        return _quarter_turns(grid, self.k, self.spatial_axes)


class RandRotate90(RandomSpatialTransform):
    """Turn by 1 to `max_k` right angles in the plane of `spatial_axes`."""

    def __init__(
        self, prob: float = 0.1, max_k: int = 3, spatial_axes: tuple[int, int] = (0, 1), lazy: bool = False
    ) -> None:
        super().__init__(prob, lazy)
        self.max_k, self.spatial_axes = max_k, spatial_axes

    def draw(self, grid: Grid) -> int:
        return self.R.randint(self.max_k) + 1

    def step(self, grid: Grid, draw: int) -> Step:
        return _quarter_turns(grid, draw, self.spatial_axes)


class _Rearrangement(ImageTransform):
    """Reorders or drops axes, counting the channel axis as 0. The affine follows the spatial ones."""

    def axes(self, shape: tuple[int, ...]) -> list[int]:
        """The input axis that each output axis is."""
        raise NotImplementedError

    def apply(self, volume: Volume, draw: None, author: Recorded, lazy: bool) -> None:
        shape = volume.shape
        axes = self.axes(shape)
        if len(axes) > 1 and axes[0] == 0 and len(shape) <= 4:
            step = Step.permute(shape[1:], [axis - 1 for axis in axes[1:]])
            volume.add([step], type(author).__name__, author.origin, lazy, author.is_traced)
            return
        dropped = [axis for axis in range(len(shape)) if axis not in axes]
        voxels = volume.realize().permute(*axes, *dropped).clone(memory_format=torch.contiguous_format)
        volume.replace(voxels.view([shape[axis] for axis in axes]))
        if author.is_traced:
            volume.note(Layout(type(author).__name__, author.origin, shape[1:], tuple(axes)))


class Transpose(_Rearrangement):
    """Permute all axes, the channel axis included. None reverses their order."""

    def __init__(self, indices: Sequence[int] | None) -> None:
        self.indices = indices

    def axes(self, shape: tuple[int, ...]) -> list[int]:
        ndim = len(shape)
        axes = [axis + ndim if axis < 0 else axis for axis in as_tuple(self.indices)] or list(range(ndim))[::-1]
        if sorted(axes) != list(range(ndim)):
            raise GeometryError(f"`indices` must name each axis of shape {shape} once, got {self.indices!r}.")
        return axes


class SqueezeDim(_Rearrangement):
    """Drop axis `dim`, of length 1, counting the channel axis as 0. None drops all such axes."""

    def __init__(self, dim: int | None = 0, update_meta: bool = True) -> None:
        self.dim, self.update_meta = dim, update_meta

    def axes(self, shape: tuple[int, ...]) -> list[int]:
        if self.dim is None:
            return [axis for axis, length in enumerate(shape) if length != 1]
        if not (isinstance(self.dim, int) and -len(shape) <= self.dim < len(shape) and shape[self.dim] == 1):
            raise GeometryError(f"`dim` must be an axis of length 1 in shape {shape}, got {self.dim!r}.")
        dim = self.dim % len(shape)
        if not self.update_meta and 0 < dim < len(shape) - 1:
            raise GeometryError("update_meta=False would leave an affine that is untrue to the data. Remove it.")
        return [axis for axis in range(len(shape)) if axis != dim]


class Orientationd(DictTransform):
    """`Orientation` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        axcodes: str | None = None,
        as_closest_canonical: bool = False,
        labels: Labels = None,
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        super().__init__(keys, Orientation(axcodes, as_closest_canonical, labels, lazy), allow_missing_keys)


class Flipd(DictTransform):
    """`Flip` on each key."""

    def __init__(
        self, keys: KeysCollection, spatial_axis: Axes = None, allow_missing_keys: bool = False, lazy: bool = False
    ) -> None:
        super().__init__(keys, Flip(spatial_axis, lazy), allow_missing_keys)


class RandFlipd(RandomDictTransform):
    """`RandFlip` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        prob: float = 0.1,
        spatial_axis: Axes = None,
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        super().__init__(keys, RandFlip(prob, spatial_axis, lazy), allow_missing_keys)


class RandAxisFlipd(RandomDictTransform):
    """`RandAxisFlip` on each key."""

    def __init__(
        self, keys: KeysCollection, prob: float = 0.1, allow_missing_keys: bool = False, lazy: bool = False
    ) -> None:
        super().__init__(keys, RandAxisFlip(prob, lazy), allow_missing_keys)


class Rotate90d(DictTransform):
    """`Rotate90` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        k: int = 1,
        spatial_axes: tuple[int, int] = (0, 1),
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        super().__init__(keys, Rotate90(k, spatial_axes, lazy), allow_missing_keys)


class RandRotate90d(RandomDictTransform):
    """`RandRotate90` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        prob: float = 0.1,
        max_k: int = 3,
        spatial_axes: tuple[int, int] = (0, 1),
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        super().__init__(keys, RandRotate90(prob, max_k, spatial_axes, lazy), allow_missing_keys)


class Transposed(Keyed):
    """`Transpose` on each key."""

    def __init__(self, keys: KeysCollection, indices: Sequence[int] | None, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, Transpose(indices), allow_missing_keys)


class SqueezeDimd(Keyed):
    """`SqueezeDim` on each key."""

    def __init__(
        self, keys: KeysCollection, dim: int | None = 0, update_meta: bool = True, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, SqueezeDim(dim, update_meta), allow_missing_keys)
