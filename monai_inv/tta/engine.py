"""`TTA`: predict on views of an image, and stream the predictions into statistics on the image's own grid."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from monai.data import MetaTensor
from monai.transforms import Transform

from monai_inv.errors import GeometryError, MissingKeyError, MonaiInvError
from monai_inv.resample.cpu.elements import allocate
from monai_inv.resample.tally import Tally, add_values
from monai_inv.tensors import unwrap
from monai_inv.trace import Trace
from monai_inv.trace.modes import choose
from monai_inv.trace.trace import is_batch
from monai_inv.transforms.volume import Volume
from monai_inv.tta import drawing
from monai_inv.tta.activations import checked_activation, is_sigmoid
from monai_inv.tta.predicting import positive_integer, predict, scores_of
from monai_inv.tta.result import TTAResult, empty_tally
from monai_inv.tta.routes import Route
from monai_inv.tta.seeding import seeded_copies
from monai_inv.tta.sides import channel_order, checked_pairs
from monai_inv.tta.views import applies_to, mirror_views, rotation_views

STATISTICS = ("mean", "count", "labels", "entropy", "std", "mutual_information", "vvc")
DEFAULT_NUM_VIEWS = 16


class TTA:
    """Test-time augmentation. Call it on one channel-first image, or a dictionary that holds one, for a `TTAResult`.

    Args:
        model: maps a plain (batch, channels, *spatial) tensor to scores on the same grid, or to (batch, classes).
            A list of them is an ensemble. It runs without gradients, in whatever mode it is in.
        views: a random transform or pipeline, or a list of transforms that are each applied once.
        num_views: how many views to draw from a random transform; by default 16.
        seed: fixes the views and any randomness in the model. None gives new ones on each call.
        batch_size: the most views that the model gets at once.
        activation: "softmax", "sigmoid" or a function, applied to each batch of outputs before they are averaged.
        statistics: those that will be read. Leaving out "std", "mutual_information" or "vvc" saves time and memory.
        threshold: says that channels are separate structures, each present from this value up. It is 0.5 for one
            channel or a sigmoid; otherwise the channels are classes that exclude each other.
        swap_channels: pairs of channels that trade places when a view mirrors the patient's left and right.
        rescale: accept scores that cover a view's field of view at another resolution.
        key: where the image is in a dictionary, and the key that dictionary transforms find a bare image under.
        device: where to move the image first. Results lie on the device of the model's output.
        progress: show a bar once a run has taken two seconds.
    """

    def __init__(
        self,
        model: Callable | Sequence[Callable],
        views: Callable | Sequence[Callable],
        num_views: int | None = None,
        seed: int | None = 0,
        *,
        batch_size: int = 1,
        activation: str | Callable | None = None,
        statistics: str | Collection[str] = STATISTICS,
        threshold: float | None = None,
        swap_channels: Sequence[tuple[int, int]] = (),
        rescale: bool = False,
        key: Hashable = "image",
        device: torch.device | str | None = None,
        progress: bool = True,
    ) -> None:
        self.models = _callables("model", model, "a network")
        self.views = _callables("views", views, "RandFlip(0.5)")
        _refuse_mixed_up(self.models, self.views)
        self.num_views = _num_views(views, num_views)
        self.batch_size = positive_integer("batch_size", batch_size)
        if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
            raise MonaiInvError(f"`seed` must be a whole number of 0 or more, or None, got {seed!r}.")
        if threshold is not None and not (isinstance(threshold, Real) and math.isfinite(threshold)):
            raise MonaiInvError(f"`threshold` must be one finite number, or None, got {threshold!r}.")
        self.activation = checked_activation(activation)
        self.threshold = float(threshold) if threshold is not None else 0.5 if is_sigmoid(self.activation) else None
        names = [statistics] if isinstance(statistics, str) or not isinstance(statistics, Collection) else statistics
        self.statistics = {choose("statistics", name, {name: name for name in STATISTICS}) for name in names}
        self.swap_channels = checked_pairs(swap_channels)
        self.seed, self.rescale, self.key, self.device, self.progress = seed, rescale, key, device, progress

    def __call__(self, image: Any) -> TTAResult:
        data = dict(image) if isinstance(image, Mapping) else {self.key: image}
        source = self._source(data)
        data = drawing.without_traces(data) | {self.key: drawing.bare(data[self.key])}
        if self.device is not None:
            data = {name: each.to(self.device) if torch.is_tensor(each) else each for name, each in data.items()}
        run = _Run(self, source)
        models = [functools.partial(self._activated, model) for model in self.models]
        with seeded_copies(self.views, self.seed) as transforms:
            if self.num_views is None:
                transforms = [view for view in transforms if applies_to(view, source.grid.ndim)]
                views = drawing.fixed_views(transforms, data, self.key)
            else:
                keyed = drawing.takes_dictionaries(transforms[0])
                views = drawing.random_views(transforms[0], data, self.key, keyed, self.num_views)
            bar_length = (self.num_views or len(transforms)) if self.progress else None
            predict(views, models, _stacked, self.batch_size, run.take, bar_length)
        return run.result()

    def _source(self, data: dict) -> Volume:
        if self.key not in data:
            raise MissingKeyError(f"the data has no key {self.key!r}; it has {list(data)}. Give TTA the image's `key`.")
        image = data[self.key]
        source = Volume(image)
        if is_batch(image) or not 2 <= source.voxels.ndim <= 4:
            raise GeometryError(
                f"TTA takes one image, (channels, *spatial), got shape {tuple(image.shape)}. Split a batch with "
                "decollate_batch, or add a missing channel axis."
            )
        if self.swap_channels and not isinstance(image, MetaTensor):
            raise MonaiInvError(
                f"`swap_channels` finds left and right from the affine, but a {type(image).__name__} has none. "
                "Pass the MetaTensor that the transforms returned."
            )
        return source

    def _activated(self, model: Callable, batch: torch.Tensor) -> Any:
        output = model(batch)
        return output if self.activation is None else self.activation(scores_of(output))


class _Run:
    """The state of one call. The first prediction settles the channels, the device, and whether it is a classifier."""

    tally: Tally

    def __init__(self, options: TTA, source: Volume) -> None:
        self.options, self.source = options, source
        self.shape: tuple[int, ...] = ()
        self.volumes: list[tuple[Route, torch.Tensor]] | None = [] if "vvc" in options.statistics else None

    def take(self, view: drawing.View, scores: torch.Tensor) -> None:
        scores = torch.atleast_1d(scores if scores.dtype in (torch.float16, torch.bfloat16) else scores.float())
        self._begin_or_check((len(scores), *self.source.grid.shape) if scores.ndim > 1 else (len(scores),), scores)
        scores, pairs = scores.to(self.tally.mean.device), self.options.swap_channels
        order = channel_order(len(scores), pairs, Trace.of(view.image) if pairs else None)
        if scores.ndim == 1:
            everywhere = torch.ones_like(self.tally.count, dtype=torch.bool)
            add_values(self.tally, scores[list(order)].float().view(self.tally.mean.shape), everywhere)
            return
        route, volumes = Route(view, view.key, tuple(scores.shape), self.options.rescale), None
        route.require_source(self.source.grid)
        if self.volumes is not None:
            volumes = torch.zeros(len(scores), dtype=torch.int64, device=scores.device)
            self.volumes.append((route, volumes))
        route.add(scores, self.tally, order, volumes)

    def result(self) -> TTAResult:
        if not self.shape:
            raise MonaiInvError(f"none of the `views` fits an image of shape {self.source.shape}. Pass mirror_views().")
        assumed = self.options.threshold is None
        return TTAResult(self.tally, self.source if len(self.shape) > 1 else None, self.volumes, assumed)

    def _begin_or_check(self, shape: tuple[int, ...], scores: torch.Tensor) -> None:
        if not self.shape:
            wanted, threshold = self.options.statistics, self.options.threshold
            threshold = 0.5 if threshold is None and shape[0] == 1 else threshold
            self.tally = empty_tally(shape, scores.device, "std" in wanted, "mutual_information" in wanted, threshold)
            self.shape = shape
        elif shape != self.shape:
            raise GeometryError(
                f"all predictions must be of one kind, but one leads to shape {self.shape} and another to {shape}. "
                "Use models with the same classes."
            )


def _stacked(images: list) -> torch.Tensor:
    voxels = [unwrap(image) for image in images]
    dtype = functools.reduce(torch.promote_types, [each.dtype for each in voxels])
    # glibc often cannot reuse one of torch's aligned blocks for the next, and the heap would grow by a batch per view.
    return torch.stack(voxels, out=allocate((len(voxels), *voxels[0].shape), dtype) if voxels[0].is_cpu else None)


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple, torch.nn.ModuleList))


def _callables(name: str, value: Any, example: str) -> list[Callable]:
    items = list(value) if _is_list(value) else [value]
    if not items or not all(callable(item) and not isinstance(item, type) for item in items):
        raise MonaiInvError(
            f"`{name}` must be a callable object, such as {example}, or a list of them, got {value!r:.80}."
        )
    return items


def _refuse_mixed_up(models: list[Callable], views: list[Callable]) -> None:
    if all(isinstance(model, Transform) for model in models) and isinstance(views[0], torch.nn.Module):
        raise MonaiInvError(
            f"`model` must be the network and `views` the transforms, got a {type(models[0]).__name__} and a "
            f"{type(views[0]).__name__}. The order is TTA(model, views)."
        )
    if views[0] in (mirror_views, rotation_views):
        raise MonaiInvError(f"`views` must be the list, {views[0].__name__}(), but the function was given. Call it.")


def _num_views(views: Any, num_views: int | None) -> int | None:
    """None for a fixed list."""
    if _is_list(views):
        if num_views not in (None, len(views)):
            raise MonaiInvError(
                f"`num_views` is {num_views!r}, but `views` is a list, whose {len(views)} items are each applied once. "
                "Leave out `num_views`, or make the list one random transform with Compose or OneOf."
            )
        return None
    count = positive_integer("num_views", DEFAULT_NUM_VIEWS if num_views is None else num_views)
    if count > 1 and not drawing.may_vary(views):
        raise MonaiInvError(
            f"`views` must be random to give {count} different views, got a {type(views).__name__} with no random "
            "step. Add one, or pass a list of fixed views."
        )
    return count
