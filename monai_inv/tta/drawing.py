"""Making views: each transform gets a private copy of the data, and what is not random runs once."""

import copy
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from monai.data import MetaTensor
from monai.transforms import LazyTrait, MapTransform, MultiSampleTrait, RandomizableTrait, Transform

from monai_inv.errors import MissingKeyError, MonaiInvError, TraceError
from monai_inv.tensors import affine_of, wrap
from monai_inv.transforms.foreign import is_opaque, is_ours, leaves, runs_in_order
from monai_inv.transforms.matching import acts_on
from monai_inv.transforms.volume import Volume


class View(NamedTuple):
    """`transform` made `sample` from `data`. Both are dictionaries, even if it took the bare image under `key`."""

    transform: Any
    data: Mapping
    sample: Mapping
    key: Hashable
    keyed: bool

    @property
    def image(self) -> MetaTensor:
        return self.sample[self.key]


def without_traces(data: Mapping) -> dict:
    """`data` with no entries on its images, so that all the entries of a view are its own."""
    return {key: bare(value) if isinstance(value, MetaTensor) else value for key, value in data.items()}


def bare(image: Any) -> MetaTensor:
    volume = Volume(image)
    return wrap(volume.voxels, affine_of(volume.meta), volume.meta)


def may_vary(transform: Any) -> bool:
    return is_random(transform) or any(map(is_opaque, leaves(transform)))


def is_random(transform: Any) -> bool:
    if runs_in_order(transform):
        return any(map(is_random, transform.transforms))
    return isinstance(transform, RandomizableTrait)


def takes_dictionaries(transform: Any) -> bool:
    return any(isinstance(leaf, MapTransform) for leaf in leaves(transform))


def fixed_views(transforms: Sequence, data: Mapping, key: Hashable) -> Iterator[View]:
    """One call of each transform. Each sample of a sampler is a view."""
    for transform in transforms:
        yield from _views(transform, data, key, takes_dictionaries(transform), calls=range(1))


def random_views(transform: Any, data: Mapping, key: Hashable, keyed: bool, count: int) -> Iterator[View]:
    return itertools.islice(_views(transform, data, key, keyed, calls=range(count)), count)


def _views(transform: Any, data: Mapping, key: Hashable, keyed: bool, calls: range) -> Iterator[View]:
    steps = list(leaves(transform))
    if key in data and takes_dictionaries(transform) and not any(acts_on(step, key) for step in steps):
        keys = list(dict.fromkeys(name for step in steps for name in step.keys))
        raise MissingKeyError(
            f"the view transforms the keys {keys}, but the image is under {key!r}. Use the same key for both."
        )
    # Ours never write into their input, or hand it back; others may do both.
    is_safe = bool(steps) and all(is_ours(step) and not is_opaque(step) for step in steps)
    isolated: Callable = (lambda given: given) if is_safe else copy.deepcopy
    once, each_time = _split(transform) if is_random(transform) else (None, transform)
    prepared = data if keyed else data[key]
    if once is not None:
        prepared = once(isolated(prepared))
    for _ in calls:
        made = each_time(isolated(prepared))
        if isinstance(made, list) and not made:
            raise MonaiInvError("the view gave no samples. Ask its sampler for at least one.")
        for sample in _samples(made):
            yield View(transform, data, _with_image(sample, key, keyed), key, keyed)


def _samples(made: Any) -> Iterator[Any]:
    if isinstance(made, list):
        for item in made:
            yield from _samples(item)
    else:
        yield made


def _with_image(sample: Any, key: Hashable, keyed: bool) -> dict:
    if keyed and not (isinstance(sample, Mapping) and key in sample):
        found = list(sample) if isinstance(sample, Mapping) else type(sample).__name__
        raise MissingKeyError(
            f"the view must give a dictionary with the image under {key!r}, got {found}. Name the image's key: "
            "`key` in TTA, or `image_key` in TestTimeAugmentation."
        )
    sample = dict(sample) if keyed else {key: sample}
    if not isinstance(sample[key], MetaTensor):
        raise TraceError(
            f"the view must give a MetaTensor, whose trace says how to undo it, got {type(sample[key]).__name__}. "
            "Keep the type that it was given, leave set_track_meta on, and give Affine image_only=True."
        )
    if sample[key].pending_operations:
        sample[key] = Volume(sample[key]).finish()
    return sample


def _split(transform: Any) -> tuple[Any, Any]:
    """The steps before the first that may be random, or None; and the rest. MONAI's caches draw the same line."""
    if not runs_in_order(transform) or is_opaque(transform):
        return None, transform
    rest = list(transform.transforms)
    once = list(itertools.takewhile(_is_repeatable, rest))
    while once and transform.lazy is not False and isinstance(once[-1], LazyTrait):
        once.pop()  # it may share one interpolation with the random steps
    del rest[: len(once)]
    if rest and transform.lazy is False:
        inner, rest[0] = _split(rest[0])
        once += [] if inner is None else [inner]
    return _holding(transform, once) if once else None, _holding(transform, rest)


def _is_repeatable(transform: Any) -> bool:
    return not is_random(transform) and all(
        isinstance(leaf, Transform) and not isinstance(leaf, MultiSampleTrait) for leaf in leaves(transform)
    )


def _holding(compose: Any, transforms: list) -> Any:
    twin = copy.copy(compose)  # a new Compose would seed the transforms again
    twin.transforms = tuple(transforms)
    return twin
