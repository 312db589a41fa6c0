"""The base classes of the transforms on one image. A transform states its geometry; these record and execute it."""

import copy
from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any, ClassVar, Self

import torch
from monai.transforms import InvertibleTransform, LazyTransform, RandomizableTransform
from monai.utils import TransformBackends

from monai_inv.errors import MonaiInvError
from monai_inv.geometry import Grid, Step
from monai_inv.transforms import pipelines
from monai_inv.transforms.origins import origin_of
from monai_inv.transforms.overriding import fixed_arguments, require_hooks_called
from monai_inv.transforms.volume import Volume, finished

__all__ = ["RandomSpatialTransform", "SpatialTransform"]

Steps = Step | Sequence[Step]


class Recorded(InvertibleTransform):
    """A transform that signs its entries with `origin`, and so needs no inverse code of its own."""

    backend: ClassVar = [TransformBackends.TORCH]
    needs_affine: ClassVar[bool] = False
    origin: str
    _lazy: bool | None = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        require_hooks_called(cls)  # type: ignore[arg-type]
        transform = object.__new__(cls)
        transform.origin = origin_of(cls, args, kwargs)
        return transform

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "randomize" or name in fixed_arguments(type(self)):  # type: ignore[arg-type]
            raise MonaiInvError(f"{type(self).__name__}: `{name}` cannot be changed later. Build a new transform.")
        super().__setattr__(name, value)

    def run(self, data: Any, lazy: bool | None) -> Any:
        """As calling it, but images come and go as volumes, so that the next transform can share their pass."""
        raise NotImplementedError

    def inverse(self, data: Any, intensity: bool = False) -> Any:
        """Undo this transform and whatever came after it. Intensity steps are undone only if `intensity`."""
        transform = self
        if type(self).inverse is not Recorded.inverse:  # so this call is by `super()`, and must not lead back there
            transform = copy.copy(self)
            transform.__dict__["inverse"] = MethodType(Recorded.inverse, transform)
        return pipelines.inverse(transform, data, intensity)

    @property
    def is_traced(self) -> bool:
        return "_tracing" not in self.__dict__ or self.tracing


class Lazy(LazyTransform):
    """With `lazy=True`, our `Compose` may merge this transform's interpolation with earlier ones."""

    @property
    def requires_current_data(self) -> bool:
        return True  # so MONAI's Compose first applies whatever its own transforms left pending


class ImageTransform(Recorded):
    """A transform of one channel-first image. It draws once, and then applies that draw to each image of an item."""

    makes_samples: ClassVar[bool] = False

    def __call__(self, img: Any) -> Any:
        return self.call(img)

    def call(self, img: Any, lazy: bool | None = None, randomize: bool = True, **options: Any) -> Any:
        """Transform `img`. Those `options` that are not None replace the constructor's, for this call."""
        transform = self.with_given(**options)
        if not randomize and isinstance(self, RandomSpatialTransform):
            return finished(transform.run(img, lazy, self.latest_draws()))
        return finished(transform.run(img, lazy))

    def run(self, data: Any, lazy: bool | None, draws: list | None = None) -> Any:
        try:
            if isinstance(data, Mapping):
                raise MonaiInvError(f"expected an image, got a dictionary. Use {type(self).__name__}d with keys.")
            volume = Volume.of(data)
            draws = self.draws(volume) if draws is None else draws
            if not self.makes_samples:
                self.apply(volume, draws[0], self, bool(self._lazy if lazy is None else lazy))
                return volume
            samples = [volume.fork() for _ in draws]
            for sample, draw in zip(samples, draws):
                self.apply(sample, draw, self, bool(self._lazy if lazy is None else lazy))
            return samples
        except MonaiInvError as error:
            raise error.within(type(self).__name__) from error.__cause__

    def with_options(self, **options: Any) -> Self:
        """A shallow copy with other values for some attributes."""
        if not options:
            return self
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__ | options | {"original": self.__dict__.get("original", self)}
        return twin

    def with_given(self, **options: Any) -> Self:
        return self.with_options(**{name: value for name, value in options.items() if value is not None})

    def draws(self, volume: Volume) -> list:
        """What all the images of an item must share, for each sample: random numbers, or a box read off the voxels."""
        return [None]

    def outcome(self, grid: Grid, draw: Any) -> Grid | None:
        """The grid that `draw` leads to from `grid`, if that says all about where the voxels go."""
        return None

    def apply(self, volume: Volume, draw: Any, author: Recorded, lazy: bool) -> None:
        """Transform `volume`, and write the entry in the name of `author`."""
        raise NotImplementedError


class GeometricTransform(ImageTransform, Lazy):
    def __init__(self, lazy: bool = False) -> None:
        LazyTransform.__init__(self, lazy)

    def __call__(self, img: Any, lazy: bool | None = None) -> Any:
        return self.call(img, lazy)

    def steps_for(self, volume: Volume, draw: Any) -> Steps:
        raise NotImplementedError

    def apply(self, volume: Volume, draw: Any, author: Recorded, lazy: bool) -> None:
        steps = _as_sequence(self.steps_for(volume, draw))
        volume.add(steps, type(author).__name__, author.origin, lazy, author.is_traced)


class SpatialTransform(GeometricTransform):
    """Subclass this with a `step` method, and the transform fuses, batches and inverts like the built-in ones."""

    def step(self, grid: Grid) -> Steps:
        """What happens to an image on `grid`: a step, or one followed by crops and pads."""
        raise NotImplementedError(f"{type(self).__name__} must define step(grid).")

    def steps_for(self, volume: Volume, draw: Any) -> Steps:
        return self.step(volume.grid)


class RandomSpatialTransform(GeometricTransform, RandomizableTransform):
    """Subclass this with `draw` and `step`. With probability `1 - prob` the transform gives `skip(grid)` instead."""

    prob: float = 1.0

    def __init__(self, prob: float = 1.0, lazy: bool = False) -> None:
        GeometricTransform.__init__(self, lazy)
        RandomizableTransform.__init__(self, prob)

    def __call__(self, img: Any, randomize: bool = True, lazy: bool | None = None) -> Any:
        return self.call(img, lazy, randomize)

    def draw(self, grid: Grid) -> Any:
        """Random numbers from `self.R`, as any plain data but None."""
        raise NotImplementedError(f"{type(self).__name__} must define draw(grid).")

    def step(self, grid: Grid, draw: Any) -> Steps:
        raise NotImplementedError(f"{type(self).__name__} must define step(grid, draw).")

    def skip(self, grid: Grid) -> Steps:
        """Steps that move nothing. Give them the form and the mode of `step`'s, so that all items collate alike."""
        return Step.identity(grid.shape)

    def new_draws(self, volume: Volume) -> list:
        return [self.draw(volume.grid) if self.R.rand() < self.prob else None]

    def draws(self, volume: Volume) -> list:
        draws = self.new_draws(volume)
        self.__dict__.get("original", self)._latest_draws = draws  # read only by a call with randomize=False
        return draws

    def latest_draws(self) -> list:
        if not hasattr(self, "_latest_draws"):
            raise MonaiInvError(f"{type(self).__name__}: randomize=False needs a draw. First call randomize(image).")
        return self._latest_draws

    def randomize(self, data: Any = None) -> None:
        """Draw for calls with `randomize=False`. `data` is the image, or its spatial shape."""
        if data is None or isinstance(data, Sequence):
            data = torch.zeros(()).expand(1, *(data or (1, 1, 1)))
        self.draws(Volume(data))

    def steps_for(self, volume: Volume, draw: Any) -> Steps:
        return self.skip(volume.grid) if draw is None else self.step(volume.grid, draw)

    def outcome(self, grid: Grid, draw: Any) -> Grid | None:
        for step in _as_sequence(self.step(grid, draw)):
            if step.warp:
                return None
            grid = grid.after(step)
        return grid


def _as_sequence(steps: Steps) -> Sequence[Step]:
    return (steps,) if isinstance(steps, Step) else steps
