"""Linear intensity transforms, which `intensity=True` undoes. What clipping removed stays removed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.utils import get_equivalent_dtype

from monai_inv.convert import convert_data_type
from monai_inv.errors import MonaiInvError
from monai_inv.resample.values import LinearMap, map_linearly, mean_and_deviation, value_range
from monai_inv.trace.operations import Intensity
from monai_inv.transforms.base import ImageTransform, Recorded
from monai_inv.transforms.keyed import Keyed
from monai_inv.transforms.volume import Volume

__all__ = [
    "NormalizeIntensity",
    "NormalizeIntensityd",
    "ScaleIntensity",
    "ScaleIntensityRange",
    "ScaleIntensityRanged",
    "ScaleIntensityd",
]

# With nonzero=True, a voxel that equals the mean gets this rather than 0, which marks the background.
_ALMOST_ZERO = 1e-30


class _Linear(ImageTransform):
    dtype: Any
    channel_wise = False
    nonzero = False

    def linear_map(self, voxels: torch.Tensor, channel: int | None) -> LinearMap:
        """For one channel, or with None for the whole image."""
        raise NotImplementedError

    def apply(self, volume: Volume, draw: None, author: Recorded, lazy: bool) -> None:
        voxels = volume.realize()
        if not voxels.numel() or not voxels.ndim or voxels.is_complex():
            raise MonaiInvError(
                f"expected an image of real numbers, got {voxels.dtype} of shape {tuple(voxels.shape)}."
            )
        parts = list(enumerate(voxels)) if self.channel_wise else [(None, voxels)]
        maps = [self.linear_map(part, channel) for channel, part in parts]
        volume.replace(map_linearly(voxels, maps, self.output_dtype(voxels), self.nonzero))
        # A map that sends every value to one is undone by its centre.
        scale = tuple(float(each.divisor / each.factor) if each.factor else 0.0 for each in maps)
        offset = tuple(float(each.centre - each.offset * factor) for each, factor in zip(maps, scale))
        self.record(volume, author, scale, offset)

    def output_dtype(self, voxels: torch.Tensor) -> torch.dtype:
        return voxels.dtype if self.dtype is None else get_equivalent_dtype(self.dtype, torch.Tensor)

    def record(self, volume: Volume, author: Recorded, scale: tuple, offset: tuple, undoable: bool = True) -> None:
        if author.is_traced:
            head = (type(author).__name__, author.origin, volume.shape[1:] or (1,))
            volume.note(Intensity(*head, scale, offset, bool(self.nonzero), undoable))


class ScaleIntensityRange(_Linear):
    """Map [`a_min`, `a_max`] to [`b_min`, `b_max`], or to [0, 1] if either is None. `clip` clips to those given."""

    def __init__(
        self,
        a_min: float,
        a_max: float,
        b_min: float | None = None,
        b_max: float | None = None,
        clip: bool = False,
        dtype: Any = np.float32,
    ) -> None:
        self.a_min, self.a_max, self.b_min, self.b_max, self.clip, self.dtype = a_min, a_max, b_min, b_max, clip, dtype
        if any(isinstance(limit, str) for limit in (a_min, a_max, b_min, b_max)) or a_min is None or a_max is None:
            raise MonaiInvError(f"ScaleIntensityRange: the limits must be numbers, got {(a_min, a_max, b_min, b_max)}.")
        if clip and b_min is None and b_max is None:
            raise MonaiInvError("ScaleIntensityRange: clip=True needs `b_min` or `b_max` to clip to.")

    def linear_map(self, voxels: torch.Tensor, channel: int | None) -> LinearMap:
        if self.a_min == self.a_max:
            return LinearMap(self.a_min, offset=self.b_min or 0.0)
        mapped = LinearMap(self.a_min, self.a_max - self.a_min)
        if self.b_min is not None and self.b_max is not None:
            mapped = mapped._replace(factor=self.b_max - self.b_min, offset=self.b_min)
        if not self.clip:
            return mapped
        low, high = sorted(
            [-math.inf if self.b_min is None else self.b_min, math.inf if self.b_max is None else self.b_max]
        )
        return mapped._replace(low=low, high=high)


class ScaleIntensity(_Linear):
    """Map the image's own range to [`minv`, `maxv`]. If both are None, multiply by `1 + factor`."""

    def __init__(
        self,
        minv: float | None = 0.0,
        maxv: float | None = 1.0,
        factor: float | None = None,
        channel_wise: bool = False,
        dtype: Any = np.float32,
    ) -> None:
        self.minv, self.maxv, self.factor, self.channel_wise, self.dtype = minv, maxv, factor, channel_wise, dtype

    def linear_map(self, voxels: torch.Tensor, channel: int | None) -> LinearMap:
        if self.minv is None and self.maxv is None:
            return LinearMap(factor=1 + (self.factor or 0.0))
        low, high = value_range(voxels)
        if low == high:  # MONAI multiplies a constant image by `minv`
            return LinearMap(low, offset=low if self.minv is None else low * self.minv)
        if self.minv is None or self.maxv is None:
            return LinearMap(low, high - low)
        return LinearMap(low, high - low, self.maxv - self.minv, self.minv)


class NormalizeIntensity(_Linear):
    """Subtract `subtrahend` and divide by `divisor`; by default the mean and the standard deviation.

    With `nonzero`, zeros neither count nor change. With `channel_wise`, the two hold one element for each channel.
    """

    def __init__(
        self,
        subtrahend: Any = None,
        divisor: Any = None,
        nonzero: bool = False,
        channel_wise: bool = False,
        dtype: Any = np.float32,
    ) -> None:
        self.subtrahend, self.divisor = (
            convert_data_type(given, np.ndarray, dtype=np.float64, wrap_sequence=True)[0]
            for given in (subtrahend, divisor)
        )
        self.nonzero, self.channel_wise, self.dtype = nonzero, channel_wise, dtype

    def apply(self, volume: Volume, draw: None, author: Recorded, lazy: bool) -> None:
        given = [each for each in (self.subtrahend, self.divisor) if each is not None]
        if self.channel_wise and any(each.shape[:1] != volume.shape[:1] for each in given):
            raise MonaiInvError(
                f"with channel_wise=True, `subtrahend` and `divisor` need one element for each of the "
                f"{volume.shape[0]} channels, got shapes {[each.shape for each in given]}."
            )
        if all(each.size == (len(each) if self.channel_wise else 1) for each in given):
            super().apply(volume, draw, author, lazy)
        else:
            self._apply_arrays(volume, author)

    def linear_map(self, voxels: torch.Tensor, channel: int | None) -> LinearMap:
        centre, divisor = (float(np.ravel(each)[0]) for each in self._numbers(voxels, channel))
        return LinearMap(centre, divisor, zero=_ALMOST_ZERO * self.nonzero)

    def _numbers(self, voxels: torch.Tensor, channel: int | None) -> Sequence[Any]:
        given = [each if each is None or channel is None else each[channel] for each in (self.subtrahend, self.divisor)]
        measured = mean_and_deviation(voxels, self.nonzero) if any(each is None for each in given) else given
        centre, divisor = (own if each is None else each for each, own in zip(given, measured))
        return centre, np.where(divisor == 0, 1.0, divisor)

    def _apply_arrays(self, volume: Volume, author: Recorded) -> None:
        """Arrays that broadcast against the image. They can be undone if they vary only from channel to channel."""
        voxels = volume.realize()
        parts = list(enumerate(voxels)) if self.channel_wise else [(None, voxels)]
        results, centres, divisors = [], [], []
        for channel, part in parts:
            centre, divisor = (
                torch.as_tensor(each).to(part.device, torch.float32) for each in self._numbers(part, channel)
            )
            mapped = (part - centre) / divisor
            results.append(torch.where(part == 0, 0, mapped) if self.nonzero else mapped)
            centres.append(centre.expand_as(part))
            divisors.append(divisor.expand_as(part))
        volume.replace((torch.stack(results) if self.channel_wise else results[0]).to(self.output_dtype(voxels)))
        by_channel = [each if self.channel_wise else list(each[0]) for each in (divisors, centres)]
        undoable = all(plane.min() == plane.max() for planes in by_channel for plane in planes)
        scale, offset = (tuple(float(plane.max()) for plane in planes) for planes in by_channel)
        self.record(volume, author, scale, offset, undoable)


class ScaleIntensityRanged(Keyed):
    """`ScaleIntensityRange` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        a_min: float,
        a_max: float,
        b_min: float | None = None,
        b_max: float | None = None,
        clip: bool = False,
        dtype: Any = np.float32,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, ScaleIntensityRange(a_min, a_max, b_min, b_max, clip, dtype), allow_missing_keys)


class ScaleIntensityd(Keyed):
    """`ScaleIntensity` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        minv: float | None = 0.0,
        maxv: float | None = 1.0,
        factor: float | None = None,
        channel_wise: bool = False,
        dtype: Any = np.float32,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, ScaleIntensity(minv, maxv, factor, channel_wise, dtype), allow_missing_keys)


class NormalizeIntensityd(Keyed):
    """`NormalizeIntensity` on each key."""

    def __init__(
        self,
        keys: KeysCollection,
        subtrahend: Any = None,
        divisor: Any = None,
        nonzero: bool = False,
        channel_wise: bool = False,
        dtype: Any = np.float32,
        allow_missing_keys: bool = False,
    ) -> None:
        transform = NormalizeIntensity(subtrahend, divisor, nonzero, channel_wise, dtype)
        super().__init__(keys, transform, allow_missing_keys)
