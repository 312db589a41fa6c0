"""The base classes of the dictionary forms: one draw, applied to the image under each key."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.transforms import LazyTransform, MapTransform, MultiSampleTrait, RandomizableTransform
from monai.utils import ensure_tuple

from monai_inv.errors import GeometryError, MissingKeyError, MonaiInvError
from monai_inv.transforms.arguments import one_for_each_key, require_dictionary
from monai_inv.transforms.base import ImageTransform, Lazy, Recorded
from monai_inv.transforms.volume import Volume, finished

__all__ = ["DictTransform", "RandomDictTransform"]

type PerKey[Value] = Value | Sequence[Value]


class Keyed(Recorded, MapTransform):
    """Applies `transform` to each of `keys`. Each of `per_key` is one value, or one for each key, for an attribute."""

    def __init__(
        self, keys: KeysCollection, transform: ImageTransform, allow_missing_keys: bool = False, **per_key: Any
    ) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        self.transform = transform
        columns = {name: one_for_each_key(name, value, self.keys) for name, value in per_key.items()}
        self.for_each_key = [
            transform.with_options(**{name: values[index] for name, values in columns.items()})
            for index in range(len(self.keys))
        ]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "keys" and "for_each_key" in self.__dict__:
            value = ensure_tuple(value)
            self.for_each_key = self._transforms_for(value)
        super().__setattr__(name, value)

    def _transforms_for(self, keys: tuple) -> list:
        """A key that stays keeps its options. A new one takes those of its place, or those that all keys share."""
        known, first = dict(zip(self.keys, self.for_each_key)), self.for_each_key[0]
        if len(keys) == len(self.keys):
            return [known.get(key, own) for key, own in zip(keys, self.for_each_key)]
        are_alike = all(value is vars(own)[name] for own in self.for_each_key for name, value in vars(first).items())
        if not are_alike and (new := [key for key in keys if key not in known]):
            raise MonaiInvError(f"{type(self).__name__} has options for each key, but none for {new}. Build a new one.")
        return [known.get(key, first) for key in keys]

    def __call__(self, data: Mapping[Hashable, Any]) -> Any:
        return finished(self.run(data, None))

    def run(self, data: Any, lazy: bool | None) -> Any:
        key = None  # the one being worked on, for an error
        try:
            require_dictionary(data, self.keys)
            data, transforms = dict(data), {}
            for key, transform in zip(self.keys, self.for_each_key):
                if key in data or not self.allow_missing_keys:
                    data[key], transforms[key] = Volume.of(self.lookup(data, key)), transform
            if not transforms:
                return [data] if self.transform.makes_samples else data
            key = next(iter(transforms))
            transforms = self.adapted(transforms, data)
            drawn_on, draws = self.draw_for(data, key)
            if draws[0] is not None:
                for key in transforms:
                    self._require_same_motion(drawn_on, data[key], draws[0])
            samples = [_separate_copy(data) for _ in draws] if self.transform.makes_samples else [data]
            merges = bool(self._lazy if lazy is None else lazy)
            for sample, draw in zip(samples, draws):
                for key, transform in transforms.items():
                    transform.apply(sample[key], draw, self, merges)
            return samples if self.transform.makes_samples else data
        except MonaiInvError as error:
            where = "" if key is None else f", key {key!r}"
            raise error.within(type(self).__name__ + where) from error.__cause__

    def draw_for(self, data: dict, first_key: Hashable) -> tuple[Volume, list]:
        """The volume that the draws are made on, and the draws. May change `data`."""
        return data[first_key], self.transform.draws(data[first_key])

    def adapted(self, transforms: dict[Hashable, ImageTransform], data: dict) -> dict[Hashable, ImageTransform]:
        """The transform for each key that is present, for where that depends on the rest of the item."""
        return transforms

    def lookup(self, data: Mapping, key: Hashable) -> Any:
        if key not in data:
            raise MissingKeyError(
                f"the data has no key {key!r}; it has {list(data)}. Correct the key, or pass allow_missing_keys=True "
                "if it is an image that only some items have."
            )
        return data[key]

    def _require_same_motion(self, drawn_on: Volume, volume: Volume, draw: Any) -> None:
        reference, grid = drawn_on.grid, volume.grid
        if grid is reference or grid == reference:
            return
        if grid.shape == reference.shape and not (volume.has_affine and drawn_on.has_affine):
            return  # an image without an affine lies on the other's grid
        voxel, apart = max(*grid.spacing, *reference.spacing), grid.distance_to(reference)
        if apart <= voxel:
            if grid.shape == reference.shape:
                return
            # The same field of view at two resolutions: flips and turns agree, but distances in voxels do not.
            moved = [self.transform.outcome(each, draw) for each in (grid, reference)]
            if moved[0] and moved[1] and moved[0].distance_to(moved[1]) <= 3 * apart + voxel / 20:
                return
        raise GeometryError(
            f"its grid, {grid}, is not that of the other keys, {reference}, so one draw would move them differently. "
            "Bring them onto one grid first, with ResampleToMatchd; or give unrelated images a transform each."
        )


class DictTransform(Keyed, Lazy):
    """The dictionary form of a `SpatialTransform`: `DictTransform(keys, transform)`, or a subclass's constructor."""

    def __init__(
        self, keys: KeysCollection, transform: ImageTransform, allow_missing_keys: bool = False, **per_key: Any
    ) -> None:
        Keyed.__init__(self, keys, transform, allow_missing_keys, **per_key)
        LazyTransform.__init__(self, transform._lazy)
        if isinstance(transform, RandomizableTransform) and not isinstance(self, RandomizableTransform):
            raise MonaiInvError(f"{type(transform).__name__} is random, so it needs RandomDictTransform.")

    def __call__(self, data: Mapping[Hashable, Any], lazy: bool | None = None) -> Any:
        return finished(self.run(data, lazy))


class RandomDictTransform(DictTransform, RandomizableTransform):
    """The dictionary form of a `RandomSpatialTransform`. All keys get the same draw."""

    @property
    def R(self) -> np.random.RandomState:
        return self.transform.R

    @R.setter
    def R(self, state: np.random.RandomState) -> None:
        self.transform.R = state

    @property
    def prob(self) -> float:
        return self.transform.prob

    @prob.setter
    def prob(self, value: float) -> None:
        self.transform.prob = value

    def randomize(self, data: Any = None) -> None:
        """Nothing to do: each call draws for itself."""


class SamplingDictTransform(RandomDictTransform, MultiSampleTrait):
    """Gives a list of dictionaries."""


def _separate_copy(data: dict) -> dict:
    """Samples share nothing that a later transform could change."""
    # An image's own metadata is replaced when the image is finished, and must be recognized then.
    memo = {id(meta): meta for meta in (value.input_meta for value in data.values() if type(value) is Volume)}
    return {
        key: value.fork() if type(value) is Volume else copy.deepcopy(value, dict(memo)) for key, value in data.items()
    }
