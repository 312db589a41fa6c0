"""Crops of a given box, of the centre, at random, and of the foreground."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.transforms.utils import is_positive

from monai_inv.convert import convert_data_type
from monai_inv.errors import GeometryError
from monai_inv.geometry import Grid, Step
from monai_inv.geometry.matrices import Shape
from monai_inv.resample.values import in_memory_order
from monai_inv.trace.modes import padding
from monai_inv.transforms.arguments import Numbers, Size, as_tuple, per_axis, size_or
from monai_inv.transforms.base import GeometricTransform, ImageTransform, RandomSpatialTransform, SpatialTransform
from monai_inv.transforms.keyed import DictTransform, PerKey, RandomDictTransform
from monai_inv.transforms.volume import Volume, finished

__all__ = [
    "CenterScaleCrop",
    "CenterScaleCropd",
    "CenterSpatialCrop",
    "CenterSpatialCropd",
    "CropForeground",
    "CropForegroundd",
    "RandScaleCrop",
    "RandScaleCropd",
    "RandSpatialCrop",
    "RandSpatialCropd",
    "SpatialCrop",
    "SpatialCropd",
]

Box = tuple[Shape, Shape]  # its first voxel and its size


def centred_window(shape: Shape, size: Sequence[int], pad_at_end: bool = False, **fields: Any) -> Step:
    """Crop the axes that are longer than `size` about their centre, and pad the others."""
    start = [
        old // 2 - new // 2 if new < old else 0 if pad_at_end else -((new - old) // 2) for old, new in zip(shape, size)
    ]
    return Step.window(shape, start, size, **fields)


def _centre_crop(shape: Shape, size: Sequence[int]) -> Step:
    return centred_window(shape, list(map(min, shape, size)))


def _scaled(name: str, scale: Any, shape: Shape) -> Shape:
    return size_or(name, [math.ceil(factor * n) for factor, n in zip(per_axis(name, scale, len(shape)), shape)], shape)


class SpatialCrop(SpatialTransform):
    """Crop to a box, given by centre and size, by start and end, or by slices. It stops at the image's edge."""

    def __init__(
        self,
        roi_center: Size | None = None,
        roi_size: Size | None = None,
        roi_start: Size | None = None,
        roi_end: Size | None = None,
        roi_slices: Sequence[slice] | None = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(lazy)
        self.slices = _slices(roi_center, roi_size, roi_start, roi_end, roi_slices)

    def step(self, grid: Grid) -> Step:
        kept = [range(n)[part] for n, part in zip(grid.shape, (*self.slices, *[slice(None)] * grid.ndim))]
        if not all(kept):
            raise GeometryError(f"the box {self.slices} holds no voxel of an image of shape {grid.shape}.")
        return Step.window(grid.shape, [part.start for part in kept], [len(part) for part in kept])


def _slices(centre: Any, size: Any, start: Any, end: Any, slices: Sequence[slice] | None) -> tuple[slice, ...]:
    if slices:
        if any(part.step not in (None, 1) for part in slices):
            raise GeometryError(f"`roi_slices` must have steps of 1, got {slices}.")
        return tuple(slices)
    by_centre = centre is not None and size is not None
    first, second = (as_tuple(value) for value in ((centre, size) if by_centre else (start, end)))
    if not (first and second) or (len(first) != len(second) and 1 not in (len(first), len(second))):
        raise GeometryError(
            "a crop needs roi_center and roi_size, or roi_start and roi_end, of one length; or roi_slices."
        )
    pairs = np.column_stack(np.broadcast_arrays(first, second)).astype(int).tolist()
    if by_centre:
        pairs = [(max(middle - n // 2, 0), max(middle - n // 2, 0) + n) for middle, n in pairs]
    return tuple(slice(max(low, 0), max(low, high, 0)) for low, high in pairs)


class CenterSpatialCrop(SpatialTransform):
    """Keep at most `roi_size` voxels about the centre. An axis whose size is not positive is kept whole."""

    def __init__(self, roi_size: Size, lazy: bool = False) -> None:
        super().__init__(lazy)
        self.roi_size = roi_size

    def step(self, grid: Grid) -> Step:
        return _centre_crop(grid.shape, size_or("roi_size", self.roi_size, grid.shape))


class CenterScaleCrop(SpatialTransform):
    """Keep the share `roi_scale` of each axis, about the centre."""

    def __init__(self, roi_scale: Numbers, lazy: bool = False) -> None:
        super().__init__(lazy)
        self.roi_scale = roi_scale

    def step(self, grid: Grid) -> Step:
        return _centre_crop(grid.shape, _scaled("roi_scale", self.roi_scale, grid.shape))


class RandSpatialCrop(RandomSpatialTransform):
    """Keep `roi_size` voxels, or with `random_size` up to `max_roi_size`, at a random place."""

    def __init__(
        self,
        roi_size: Size,
        max_roi_size: Size | None = None,
        random_center: bool = True,
        random_size: bool = False,
        lazy: bool = False,
    ) -> None:
        super().__init__(1.0, lazy)
        self.roi_size, self.max_roi_size = roi_size, max_roi_size
        self.random_center, self.random_size = random_center, random_size

    def size_limits(self, shape: Shape) -> tuple[Shape, Shape]:
        return size_or("roi_size", self.roi_size, shape), size_or("max_roi_size", self.max_roi_size, shape)

    def draw(self, grid: Grid) -> Box:
        size, largest = self.size_limits(grid.shape)
        if self.random_size:
            if any(low > high for low, high in zip(size, largest)):
                raise GeometryError(f"the smallest crop, {size}, is larger than the largest, {largest}.")
            size = tuple([self.R.randint(low, high + 1) for low, high in zip(size, largest)])
        size = tuple(map(min, size, grid.shape))
        if self.random_center:
            return tuple([self.R.randint(n - kept + 1) for n, kept in zip(grid.shape, size)]), size
        return tuple([n // 2 - kept // 2 for n, kept in zip(grid.shape, size)]), size

    def step(self, grid: Grid, draw: Box) -> Step:
        return Step.window(grid.shape, *draw)


class RandScaleCrop(RandSpatialCrop):
    """`RandSpatialCrop`, with sizes as shares of the image's."""

    def __init__(
        self,
        roi_scale: Numbers,
        max_roi_scale: Numbers | None = None,
        random_center: bool = True,
        random_size: bool = False,
        lazy: bool = False,
    ) -> None:
        super().__init__(-1, None, random_center, random_size, lazy)
        self.roi_scale, self.max_roi_scale = roi_scale, max_roi_scale

    def size_limits(self, shape: Shape) -> tuple[Shape, Shape]:
        largest = 1 if self.max_roi_scale is None else self.max_roi_scale
        return _scaled("roi_scale", self.roi_scale, shape), _scaled("max_roi_scale", largest, shape)


class CropForeground(GeometricTransform):
    """Crop to the box of the voxels that `select_fn` picks in any channel. An image with none is kept whole.

    The box grows by `margin`, and then to a multiple of `k_divisible`. What lies outside the image is padded, though
    with `allow_smaller` the margin stops at the image's edge.
    """

    def __init__(
        self,
        select_fn: Callable = is_positive,
        channel_indices: Size | None = None,
        margin: Size = 0,
        allow_smaller: bool = False,
        return_coords: bool = False,
        k_divisible: Size = 1,
        mode: str = "constant",
        lazy: bool = False,
        **pad_kwargs: Any,
    ) -> None:
        super().__init__(lazy)
        self.select_fn, self.channel_indices, self.margin = select_fn, as_tuple(channel_indices), margin
        self.allow_smaller, self.return_coords, self.k_divisible = allow_smaller, return_coords, k_divisible
        self.mode, self.kwargs = mode, pad_kwargs

    def __call__(self, img: Any, mode: str | None = None, lazy: bool | None = None, **pad_kwargs: Any) -> Any:
        box = self.compute_bounding_box(img)
        cropped = finished(self.with_given(mode=mode, kwargs=self.kwargs | pad_kwargs).run(img, lazy, [box]))
        return (cropped, *box) if self.return_coords else cropped

    def compute_bounding_box(self, img: Any) -> tuple[np.ndarray, np.ndarray]:
        """The box's first voxel, and one past its last."""
        volume = Volume.of(img)
        shape, voxels = np.array(volume.grid.shape), volume.realize().detach()
        margin = np.array(per_axis("margin", self.margin, len(shape)))
        if margin.min() < 0:
            raise GeometryError(f"`margin` must not be negative, got {self.margin}.")
        voxels = voxels[list(self.channel_indices)] if self.channel_indices else voxels
        # NumPy compares several times faster than torch, but a user's function may need a tensor.
        as_array = self.select_fn is is_positive and voxels.is_cpu and voxels.dtype != torch.bfloat16
        selected = self.select_fn(voxels.numpy() if as_array else voxels)
        selected = convert_data_type(selected, torch.Tensor, dtype=torch.bool)[0]
        if selected.shape[1:] != voxels.shape[1:]:
            raise GeometryError(
                f"`select_fn` must keep the shape {tuple(voxels.shape)}, but gave {tuple(selected.shape)}."
            )
        start, end = shape * 0, shape
        if extents := _extents(selected):
            start, end = np.array(extents[1:]).T + np.array([-margin, margin])
        if self.allow_smaller:
            start, end = np.maximum(start, 0), np.minimum(end, shape)
        growth = -(end - start) % size_or("k_divisible", self.k_divisible, (1,) * len(shape))
        return start - growth // 2, end + growth - growth // 2

    def draws(self, volume: Volume) -> list:
        return [self.compute_bounding_box(volume)]

    def steps_for(self, volume: Volume, draw: tuple[np.ndarray, np.ndarray]) -> list[Step]:
        shape, (start, end) = volume.grid.shape, draw
        inside = np.maximum(start, 0)
        crop = Step.window(shape, inside.tolist(), np.minimum(end, shape) - inside)
        return [
            crop,
            Step.window(crop.output_shape, (start - inside).tolist(), end - start, **padding(self.mode, self.kwargs)),
        ]


def _extents(mask: torch.Tensor) -> list[tuple[int, int]] | None:
    """For each axis, the first index with a true value and one past the last."""
    rest, order = in_memory_order(mask.view(torch.uint8))
    extents = {}
    for axis in order:
        if len(rest) == 1 and rest.ndim > 1:
            extents[axis], rest = (0, 1), rest[0]
            continue
        occupied = rest.reshape(len(rest), -1).amax(dim=1).nonzero().flatten().tolist()
        if not occupied:
            return None
        extents[axis] = (occupied[0], occupied[-1] + 1)
        rest = rest[slice(*extents[axis])].amax(dim=0)
    return [extents[axis] for axis in range(mask.ndim)]


class SpatialCropd(DictTransform):
    """`SpatialCrop` on each key. A centre, size, start or end may be the name of the key that holds it."""

    def __init__(
        self,
        keys: KeysCollection,
        roi_center: Size | str | None = None,
        roi_size: Size | str | None = None,
        roi_start: Size | str | None = None,
        roi_end: Size | str | None = None,
        roi_slices: Sequence[slice] | None = None,
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        self.box: Any = (roi_center, roi_size, roi_start, roi_end, roi_slices)
        self.reads_keys = any(isinstance(part, str) for part in self.box)
        box: Any = (0, 1) if self.reads_keys else self.box
        crop = SpatialCrop(*box)
        crop.lazy = lazy
        super().__init__(keys, crop, allow_missing_keys)

    def adapted(self, transforms: dict[Hashable, ImageTransform], data: dict) -> dict[Hashable, ImageTransform]:
        if not self.reads_keys:
            return transforms
        box: Any = [_rounded(self.lookup(data, part)) if isinstance(part, str) else part for part in self.box]
        return dict.fromkeys(transforms, self.transform.with_options(slices=_slices(*box)))


def _rounded(coordinates: Any) -> np.ndarray:
    return np.rint(convert_data_type(coordinates, np.ndarray, dtype=np.float64, wrap_sequence=True)[0]).ravel()


class CenterSpatialCropd(DictTransform):
    """`CenterSpatialCrop` on each key."""

    def __init__(
        self, keys: KeysCollection, roi_size: Size, allow_missing_keys: bool = False, lazy: bool = False
    ) -> None:
        super().__init__(keys, CenterSpatialCrop(roi_size, lazy), allow_missing_keys)


class CenterScaleCropd(DictTransform):
    """`CenterScaleCrop` on each key."""

    def __init__(
        self, keys: KeysCollection, roi_scale: Numbers, allow_missing_keys: bool = False, lazy: bool = False
    ) -> None:
        super().__init__(keys, CenterScaleCrop(roi_scale, lazy), allow_missing_keys)


class RandSpatialCropd(RandomDictTransform):
    """`RandSpatialCrop` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        roi_size: Size,
        max_roi_size: Size | None = None,
        random_center: bool = True,
        random_size: bool = False,
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        transform = RandSpatialCrop(roi_size, max_roi_size, random_center, random_size, lazy)
        super().__init__(keys, transform, allow_missing_keys)


class RandScaleCropd(RandomDictTransform):
    """`RandScaleCrop` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        roi_scale: Numbers,
        max_roi_scale: Numbers | None = None,
        random_center: bool = True,
        random_size: bool = False,
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        transform = RandScaleCrop(roi_scale, max_roi_scale, random_center, random_size, lazy)
        super().__init__(keys, transform, allow_missing_keys)


class CropForegroundd(DictTransform):
    """`CropForeground` on each key. The box is found in `source_key`, and stored under the two coordinate keys."""

    def __init__(
        self,
        keys: KeysCollection,
        source_key: Hashable,
        select_fn: Callable = is_positive,
        channel_indices: Size | None = None,
        margin: Size = 0,
        allow_smaller: bool = False,
        k_divisible: Size = 1,
        mode: PerKey[str] = "constant",
        start_coord_key: Hashable = "foreground_start_coord",
        end_coord_key: Hashable = "foreground_end_coord",
        allow_missing_keys: bool = False,
        lazy: bool = False,
        **pad_kwargs: Any,
    ) -> None:
        transform = CropForeground(
            select_fn, channel_indices, margin, allow_smaller, k_divisible=k_divisible, lazy=lazy, **pad_kwargs
        )
        super().__init__(keys, transform, allow_missing_keys, mode=mode)
        self.source_key, self.coordinate_keys = source_key, (start_coord_key, end_coord_key)

    def draw_for(self, data: dict, first_key: Hashable) -> tuple[Volume, list]:
        source = Volume.of(self.lookup(data, self.source_key))
        draws = self.transform.draws(source)
        data.update({key: corner for key, corner in zip(self.coordinate_keys, draws[0]) if key is not None})
        return source, draws
