"""Several patches from one image. Each has its own trace, and inverts into its place."""

import functools
import operator
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.config import KeysCollection
from monai.transforms import MultiSampleTrait

from monai_inv.convert import convert_data_type
from monai_inv.errors import GeometryError, MonaiInvError
from monai_inv.geometry import Grid, Step
from monai_inv.geometry.matrices import Shape
from monai_inv.transforms.arguments import Size, size_or
from monai_inv.transforms.base import RandomSpatialTransform, Recorded
from monai_inv.transforms.cropping import RandSpatialCrop
from monai_inv.transforms.keyed import SamplingDictTransform
from monai_inv.transforms.pools import IndexPool, MaskPool, Pool, weighted_picks
from monai_inv.transforms.volume import Volume

__all__ = [
    "RandCropByLabelClasses",
    "RandCropByLabelClassesd",
    "RandCropByPosNegLabel",
    "RandCropByPosNegLabeld",
    "RandSpatialCropSamples",
    "RandSpatialCropSamplesd",
    "RandWeightedCrop",
    "RandWeightedCropd",
]


class Patch(NamedTuple):
    number: int
    start: Shape
    size: Shape


class _Sampler(RandomSpatialTransform, MultiSampleTrait):
    makes_samples = True
    spatial_size: Size
    allow_smaller = True

    def __init__(self, num_samples: int, lazy: bool) -> None:
        super().__init__(1.0, lazy)
        if num_samples < 1:
            raise MonaiInvError(f"{type(self).__name__}: `num_samples` must be at least 1, got {num_samples}.")
        self.num_samples = int(num_samples)

    def step(self, grid: Grid, draw: Patch) -> Step:
        return Step.window(grid.shape, draw.start, draw.size)

    def apply(self, volume: Volume, draw: Patch, author: Recorded, lazy: bool) -> None:
        super().apply(volume, draw, author, lazy)
        centre = tuple([start + n // 2 for start, n in zip(draw.start, draw.size)])
        volume.meta = {**volume.meta, "patch_index": draw.number, "crop_center": centre}

    def patch_size(self, shape: Shape) -> Shape:
        size = size_or("spatial_size", self.spatial_size, shape)
        if not self.allow_smaller and any(wanted > n for wanted, n in zip(size, shape)):
            raise GeometryError(f"patches of {size} do not fit in {shape}. Pad first, or pass allow_smaller=True.")
        return tuple(map(min, size, shape))

    def patches_around(self, centres: Sequence[Sequence[int]], shape: Shape) -> list[Patch]:
        """Each is moved as little as it takes to lie inside the image."""
        size = self.patch_size(shape)
        starts = np.clip(np.subtract(centres, np.array(size) // 2), 0, np.subtract(shape, size)).tolist()
        return [Patch(number, tuple(start), size) for number, start in enumerate(starts)]


def _values(name: str, image: Any, shape: Shape) -> Any:
    """The voxels of an image that guides the sampling. They stay on a GPU; on the host NumPy is faster than torch."""
    if image is None:
        raise MonaiInvError(f"`{name}` is needed to choose the patches. Give it to the constructor or to the call.")
    voxels = Volume.of(image).realize().detach()
    if voxels.shape[1:] != shape:
        raise GeometryError(f"`{name}` must have the image's spatial shape {shape}, got {tuple(voxels.shape[1:])}.")
    if not _stays_on_device(voxels):
        return convert_data_type(voxels, np.ndarray)[0]
    return voxels if voxels.dtype.is_signed or voxels.itemsize == 1 else voxels.double()  # torch cannot compare uint16


def _stays_on_device(voxels: torch.Tensor) -> bool:
    return voxels.is_cuda  # other devices may lack the float64 that weights are summed in


def _in_any_channel(mask: Any) -> Any:
    return functools.reduce(operator.or_, mask)


def _select_class(label: Any, value: int) -> Any:
    """torch would wrap a `value` that the label's dtype cannot hold."""
    is_held = not isinstance(label, torch.Tensor) or torch.tensor(value).to(label.dtype).item() == value
    return label == value if is_held else torch.zeros_like(label, dtype=torch.bool)


def _intersect_masks(first: Any, second: Any) -> Any:
    """On the GPU if either is."""
    device = next((mask.device for mask in (first, second) if isinstance(mask, torch.Tensor)), None)
    if device is None:
        return first & second
    first, second = (torch.as_tensor(mask, device=device) for mask in (first, second))
    # Draws follow the memory order, which NumPy makes C where the two differ.
    return first & second if first.stride() == second.stride() else (first & second).contiguous()


class RandSpatialCropSamples(_Sampler):
    """`num_samples` independent draws of `RandSpatialCrop`."""

    def __init__(
        self,
        roi_size: Size,
        num_samples: int,
        max_roi_size: Size | None = None,
        random_center: bool = True,
        random_size: bool = False,
        lazy: bool = False,
    ) -> None:
        super().__init__(num_samples, lazy)
        self.crop = RandSpatialCrop(roi_size, max_roi_size, random_center, random_size)

    def __call__(self, img: Any, lazy: bool | None = None) -> Any:
        return self.call(img, lazy)

    def new_draws(self, volume: Volume) -> list[Patch]:
        crop = self.crop.with_options(R=self.R)
        return [Patch(number, *crop.draw(volume.grid)) for number in range(self.num_samples)]


class RandWeightedCrop(_Sampler):
    """Patches inside the image whose centres are drawn in proportion to the first channel of `weight_map`."""

    def __init__(self, spatial_size: Size, num_samples: int = 1, weight_map: Any = None, lazy: bool = False) -> None:
        super().__init__(num_samples, lazy)
        self.spatial_size, self.weight_map = spatial_size, weight_map

    def __call__(self, img: Any, weight_map: Any = None, randomize: bool = True, lazy: bool | None = None) -> Any:
        return self.call(img, lazy, randomize, weight_map=weight_map)

    def randomize(self, weight_map: Any = None) -> None:
        self.with_given(weight_map=weight_map).draws(Volume(self.weight_map if weight_map is None else weight_map))

    def new_draws(self, volume: Volume) -> list[Patch]:
        shape = volume.grid.shape
        size = self.patch_size(shape)
        centres = tuple(slice(kept // 2, kept // 2 + n - kept + 1) for kept, n in zip(size, shape))
        starts = weighted_picks(self.R, _values("weight_map", self.weight_map, shape)[0][centres], self.num_samples)
        return [Patch(number, start, size) for number, start in enumerate(starts)]


class _LabelSampler(_Sampler):
    """Draws a class for each patch, and then its centre from the voxels of that class."""

    def __init__(
        self,
        spatial_size: Size,
        label: Any,
        num_samples: int,
        image: Any,
        image_threshold: float,
        allow_smaller: bool,
        lazy: bool,
    ) -> None:
        super().__init__(num_samples, lazy)
        self.spatial_size, self.label, self.allow_smaller = spatial_size, label, allow_smaller
        self.image, self.image_threshold = image, image_threshold

    def eligible(self, shape: Shape) -> Callable[[Any], Any]:
        """A function that takes the voxels where `image` is not above its threshold out of a mask."""
        if self.image is None:
            return lambda mask: mask
        bright = _in_any_channel(_values("image", self.image, shape) > float(self.image_threshold))
        return lambda mask: _intersect_masks(mask, bright)

    def sample(self, pools: Sequence[Pool], ratios: Sequence[float], shape: Shape, warn: bool) -> list[Patch]:
        if len(ratios) != len(pools) or min(ratios) < 0:
            raise MonaiInvError(
                f"`ratios` must be {len(pools)} numbers, one for each class, none negative; got {ratios}."
            )
        shares = np.array([ratio if len(pool) else 0 for ratio, pool in zip(ratios, pools)], dtype=np.float64)
        if not shares.any():
            raise MonaiInvError("no class with a ratio above 0 has a voxel to centre a patch on.")
        if warn and (missing := [number for number, ratio in enumerate(ratios) if ratio and not shares[number]]):
            warnings.warn(f"The label has no voxel of class {missing}; patches come from the others.", stacklevel=2)
        classes = self.R.choice(len(pools), self.num_samples, p=shares / shares.sum())
        return self.patches_around([pools[c].voxel(self.R.randint(len(pools[c]))) for c in classes], shape)


class RandCropByPosNegLabel(_LabelSampler):
    """Patches centred on foreground or background, in the ratio `pos` to `neg`.

    A `label` of several channels is one-hot, with the background first. With `image`, background counts only where
    that is above `image_threshold`. `fg_indices` and `bg_indices`, flat indices, take the place of both.
    """

    def __init__(
        self,
        spatial_size: Size,
        label: Any = None,
        pos: float = 1.0,
        neg: float = 1.0,
        num_samples: int = 1,
        image: Any = None,
        image_threshold: float = 0.0,
        fg_indices: Any = None,
        bg_indices: Any = None,
        allow_smaller: bool = False,
        lazy: bool = False,
    ) -> None:
        super().__init__(spatial_size, label, num_samples, image, image_threshold, allow_smaller, lazy)
        if pos < 0 or neg < 0 or pos + neg == 0:
            raise MonaiInvError(f"`pos` and `neg` must not be negative or both 0, got {pos} and {neg}.")
        self.pos, self.neg, self.fg_indices, self.bg_indices = pos, neg, fg_indices, bg_indices

    def __call__(
        self,
        img: Any,
        label: Any = None,
        image: Any = None,
        fg_indices: Any = None,
        bg_indices: Any = None,
        randomize: bool = True,
        lazy: bool | None = None,
    ) -> Any:
        return self.call(img, lazy, randomize, label=label, image=image, fg_indices=fg_indices, bg_indices=bg_indices)

    def randomize(self, label: Any = None, fg_indices: Any = None, bg_indices: Any = None, image: Any = None) -> None:
        transform = self.with_given(label=label, image=image, fg_indices=fg_indices, bg_indices=bg_indices)
        transform.draws(Volume(transform.image if transform.label is None else transform.label))

    def new_draws(self, volume: Volume) -> list[Patch]:
        shape = volume.grid.shape
        pools: list[Pool]
        if self.fg_indices is None or self.bg_indices is None:
            label = _values("label", self.label, shape)
            foreground = _in_any_channel(label[len(label) > 1 :] != 0)
            pool = MaskPool(foreground)
            pools = [pool.complement() if self.image is None else MaskPool(self.eligible(shape)(~foreground)), pool]
        else:
            pools = [IndexPool(self.bg_indices, shape), IndexPool(self.fg_indices, shape)]
        ratios = [self.neg, self.pos]
        if not all(pools):  # the other kind then serves, even if its ratio is 0
            ratios = [ratio or float(bool(pool)) for ratio, pool in zip(ratios, pools)]
        return self.sample(pools, ratios, shape, warn=True)


class RandCropByLabelClasses(_LabelSampler):
    """Patches centred on each class in proportion to `ratios`. `label` is one-hot, or holds `num_classes` values.

    With `image`, a voxel counts only where that is above `image_threshold`. `indices`, flat indices for each class,
    takes the place of both. `max_samples_per_class` keeps that many evenly spread voxels of each class.
    """

    def __init__(
        self,
        spatial_size: Size,
        ratios: Sequence[float] | None = None,
        label: Any = None,
        num_classes: int | None = None,
        num_samples: int = 1,
        image: Any = None,
        image_threshold: float = 0.0,
        indices: Any = None,
        allow_smaller: bool = False,
        warn: bool = True,
        max_samples_per_class: int | None = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(spatial_size, label, num_samples, image, image_threshold, allow_smaller, lazy)
        self.ratios, self.num_classes, self.indices = ratios, num_classes, indices
        self.warn, self.max_samples_per_class = warn, max_samples_per_class

    def __call__(
        self,
        img: Any,
        label: Any = None,
        image: Any = None,
        indices: Any = None,
        randomize: bool = True,
        lazy: bool | None = None,
    ) -> Any:
        return self.call(img, lazy, randomize, label=label, image=image, indices=indices)

    def randomize(self, label: Any = None, indices: Any = None, image: Any = None) -> None:
        transform = self.with_given(label=label, image=image, indices=indices)
        transform.draws(Volume(transform.image if transform.label is None else transform.label))

    def new_draws(self, volume: Volume) -> list[Patch]:
        shape = volume.grid.shape
        pools = self._pools(shape) if self.indices is None else [IndexPool(own, shape) for own in self.indices]
        return self.sample(pools, [1] * len(pools) if self.ratios is None else self.ratios, shape, self.warn)

    def _pools(self, shape: Shape) -> Sequence[Pool]:
        label, eligible = _values("label", self.label, shape), self.eligible(shape)
        if len(label) == 1 and self.num_classes is None:
            raise MonaiInvError("a label of one channel needs `num_classes`.")
        masks = (
            (_select_class(label[0], c) for c in range(self.num_classes or 0))
            if len(label) == 1
            else (own != 0 for own in label)
        )
        return [MaskPool(eligible(mask), self.max_samples_per_class) for mask in masks]


class _GuidedSampler(SamplingDictTransform):
    """`guides` maps options of the sampler to the keys that hold them. `indices` are taken out of the samples."""

    guides: dict[str, Hashable]
    indices: dict[str, Hashable]

    def draw_for(self, data: dict, first_key: Hashable) -> tuple[Volume, list]:
        options = {option: data.pop(key) for option, key in self.indices.items() if key is not None and key in data}
        for option, key in self.guides.items():
            if key is not None and (key in data or not options):
                options[option] = Volume.of(self.lookup(data, key))
        drawn_on = next((options[option] for option in self.guides if option in options), data[first_key])
        return drawn_on, self.transform.with_options(**options).draws(drawn_on)


class RandSpatialCropSamplesd(SamplingDictTransform):
    """`RandSpatialCropSamples` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        roi_size: Size,
        num_samples: int,
        max_roi_size: Size | None = None,
        random_center: bool = True,
        random_size: bool = False,
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        transform = RandSpatialCropSamples(roi_size, num_samples, max_roi_size, random_center, random_size, lazy)
        super().__init__(keys, transform, allow_missing_keys)


class RandWeightedCropd(_GuidedSampler):
    """`RandWeightedCrop` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        w_key: Hashable,
        spatial_size: Size,
        num_samples: int = 1,
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        super().__init__(keys, RandWeightedCrop(spatial_size, num_samples, lazy=lazy), allow_missing_keys)
        self.guides, self.indices = {"weight_map": w_key}, {}


class RandCropByPosNegLabeld(_GuidedSampler):
    """`RandCropByPosNegLabel` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        label_key: Hashable,
        spatial_size: Size,
        pos: float = 1.0,
        neg: float = 1.0,
        num_samples: int = 1,
        image_key: Hashable = None,
        image_threshold: float = 0.0,
        fg_indices_key: Hashable = None,
        bg_indices_key: Hashable = None,
        allow_smaller: bool = False,
        allow_missing_keys: bool = False,
        lazy: bool = False,
    ) -> None:
        transform = RandCropByPosNegLabel(
            spatial_size,
            pos=pos,
            neg=neg,
            num_samples=num_samples,
            image_threshold=image_threshold,
            allow_smaller=allow_smaller,
            lazy=lazy,
        )
        super().__init__(keys, transform, allow_missing_keys)
        self.guides = {"label": label_key, "image": image_key}
        self.indices = {"fg_indices": fg_indices_key, "bg_indices": bg_indices_key}


class RandCropByLabelClassesd(_GuidedSampler):
    """`RandCropByLabelClasses` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        label_key: Hashable,
        spatial_size: Size,
        ratios: Sequence[float] | None = None,
        num_classes: int | None = None,
        num_samples: int = 1,
        image_key: Hashable = None,
        image_threshold: float = 0.0,
        indices_key: Hashable = None,
        allow_smaller: bool = False,
        allow_missing_keys: bool = False,
        warn: bool = True,
        max_samples_per_class: int | None = None,
        lazy: bool = False,
    ) -> None:
        transform = RandCropByLabelClasses(
            spatial_size,
            ratios,
            num_classes=num_classes,
            num_samples=num_samples,
            image_threshold=image_threshold,
            allow_smaller=allow_smaller,
            warn=warn,
            max_samples_per_class=max_samples_per_class,
            lazy=lazy,
        )
        super().__init__(keys, transform, allow_missing_keys)
        self.guides, self.indices = {"label": label_key, "image": image_key}, {"indices": indices_key}
