"""Random transforms that MONAI's seeding does not reach: those inside functions, `Lambda`s and other objects."""

import copy
import functools
import inspect
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose, RandLambda, RandLambdad, Randomizable, Transform
from monai.utils import MAX_SEED
from torch.utils.data import get_worker_info

from monai_inv.transforms.foreign import is_opaque
from monai_inv.transforms.origins import names_in

_PLAIN_TYPES = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor)
_LIBRARIES = {"monai", "monai_inv", "numpy", "torch", *sys.stdlib_module_names} - {"__main__"}
# A longer container holds a dataset's items, so only its start is searched.
_MAX_SEARCHED_LENGTH = 256


def find_random_transforms(root: Any, follows_code: bool) -> list[Randomizable]:
    """Every random transform that `root` holds, each before those that it holds in turn.

    With `follows_code`, also those that the user's functions and methods name as closure or global variables.
    """
    found, pending, visited = [], [root], {}
    while pending:
        value = pending.pop()
        if isinstance(value, _PLAIN_TYPES) or id(value) in visited:
            continue
        visited[id(value)] = value
        if isinstance(value, Randomizable) and callable(value):
            found.append(value)
        pending += reversed(list(_get_parts(value, follows_code)))
    return found


def _get_parts(value: Any, follows_code: bool) -> Iterable:
    if isinstance(value, (dict, list, tuple)):
        return (list(value.values()) if isinstance(value, dict) else value)[:_MAX_SEARCHED_LENGTH]
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if inspect.isfunction(value):
        return _get_named_values(value) if follows_code and not _is_library(value) else ()
    if inspect.isclass(value):
        return (*vars(value).values(), *value.__bases__) if follows_code and not _is_library(value) else ()
    is_holder = isinstance(value, (Transform, torch.utils.data.Dataset, torch.nn.Module)) or not _is_library(
        type(value)
    )
    return (*getattr(value, "__dict__", {}).values(), type(value)) if is_holder else ()


def _get_named_values(function: Any) -> list:
    names = list(names_in(function.__code__))
    values = [function.__defaults__, function.__kwdefaults__, *_select(function.__globals__, names)]
    values += [
        part
        for each in values
        if inspect.ismodule(each)
        for part in _select(vars(each), names)
        if isinstance(part, Transform)
    ]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # a variable that is not assigned yet
            continue
    return values


def _select(namespace: Mapping, names: list[str]) -> list:
    return [namespace[name] for name in names if name in namespace]


def _is_library(definition: Any) -> bool:
    return (definition.__module__ or "").partition(".")[0] in _LIBRARIES


def reseed_transforms(transforms: Iterable[tuple[Randomizable, Any]], random: np.random.RandomState) -> None:
    """Seed each transform from `random`, unless it no longer has the generator that is paired with it.

    Transforms whose own generators are in one state get one seed: they were made to draw alike, as for an image and
    its label.
    """
    seeds: dict[Any, int] = {}
    transforms = list(transforms)
    user_counts = Counter(id(generator) for _, generator in transforms)
    for transform, generator in transforms:
        if transform.R is generator:
            _, words, position, *_ = generator.get_state()
            is_shared = generator is Randomizable.R or user_counts[id(generator)] > 1
            key = id(transform) if is_shared else (words.tobytes(), position)
            transform.set_random_state(seeds.setdefault(key, int(random.randint(MAX_SEED, dtype="uint32"))))


def _pair_with_generators(transforms: Iterable[Randomizable]) -> list[tuple[Randomizable, Any]]:
    return [(transform, transform.R) for transform in transforms]


def seed_nested_transforms(pipeline: Compose) -> None:
    """Seed, from the generator of `pipeline`, the random transforms that its `Lambda`s and users' transforms hold."""
    # A user's random transform decides itself what its seed reaches.
    holders = [
        step
        for step in filter(is_opaque, filter(callable, pipeline.transforms))
        if isinstance(step, (RandLambda, RandLambdad)) or not isinstance(step, Randomizable)
    ]
    # Only a worker has copies of its own of the global variables that functions name.
    found = find_random_transforms(holders, follows_code=get_worker_info() is not None) if holders else []
    nested = [each for each in found if not any(each is step for step in (pipeline, *pipeline.transforms))]
    reseed_transforms(_pair_with_generators(nested), pipeline.R)


def copy_with_new_seed(transform: Any) -> Any:
    """A deep copy for one thread. Without seeds of its own, every copy would repeat the original's next draw."""
    copied = copy.deepcopy(transform)
    if isinstance(transform, Randomizable):
        reseed_transforms(_pair_with_generators(find_random_transforms(copied, follows_code=False)), transform.R)
    return copied
