"""Borrowing a pipeline: every random step fires, draws can be repeated, nothing is saved, and all is put back."""

import contextlib
import functools
import inspect
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import monai.transforms
import numpy as np
import torch
from monai.data import get_track_meta, set_track_meta

WRITERS = (
    *(monai.transforms.SaveImage, monai.transforms.SaveImaged),
    *(monai.transforms.WriteFileMapping, monai.transforms.WriteFileMappingd),
    *(monai.transforms.SaveClassificationd, monai.transforms.DataStats),
)
_LIBRARIES = ("monai", "monai_inv", "torch", "numpy", "scipy")
_LONGEST_CONTAINER = 1000  # anything longer is data, not a list of transforms


class _Generator(NamedTuple):
    state: Callable[[], Any]
    restore: Callable[[Any], Any]
    seed: Callable[[int], Any]


class Randomness:
    """Every random generator that a pipeline can reach."""

    def __init__(self, parts: list) -> None:
        shared = [random, np.random, torch.default_generator, monai.transforms.Randomizable.R]
        if torch.cuda.is_initialized():
            shared += torch.cuda.default_generators
        self._generators = [generator for generator in map(_as_generator, shared + parts) if generator]

    def seed(self, seed: int) -> None:
        for generator in self._generators:
            generator.seed(seed)

    def states(self) -> list:
        return [generator.state() for generator in self._generators]

    def restore(self, states: list) -> None:
        for generator, state in zip(self._generators, states):
            generator.restore(state)

    def was_used(self, seed: int) -> bool:
        """Whether anything was drawn since it was given `seed`."""

        def fingerprint() -> bytes:
            return pickle.dumps([state.tolist() if torch.is_tensor(state) else state for state in self.states()])

        now = fingerprint()
        self.seed(seed)
        return now != fingerprint()


@contextlib.contextmanager
def borrowed(pipeline: Any) -> Iterator[Randomness]:
    # A copy would not do: it shares whatever a function refers to, and not every transform can be copied.
    parts = _reachable(pipeline)
    randomness = Randomness(parts)
    with contextlib.ExitStack() as on_exit:
        on_exit.callback(randomness.restore, randomness.states())
        on_exit.callback(set_track_meta, get_track_meta())
        on_exit.enter_context(warnings.catch_warnings(action="ignore"))  # they would be about the test patterns
        set_track_meta(True)
        for part in filter(_has_state, parts):
            on_exit.callback(_put_back, part, type(part), dict(vars(part)))
            if isinstance(vars(part).get("prob"), float) and part.prob > 0:
                vars(part)["prob"] = 1.0
            if isinstance(part, WRITERS):
                part.__class__ = type(type(part).__name__, (type(part),), {"__call__": _pass_through})
        yield randomness


def is_from_library(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _LIBRARIES


def _pass_through(self: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    return data


def _put_back(part: Any, kind: type, attributes: dict) -> None:
    if type(part) is not kind:
        part.__class__ = kind
    vars(part).clear()
    vars(part).update(attributes)


def _has_state(part: Any) -> bool:
    is_code = inspect.isroutine(part) or inspect.isclass(part) or inspect.ismodule(part)
    return callable(part) and hasattr(part, "__dict__") and not is_code


def _reachable(pipeline: Any) -> list:
    found: dict[int, Any] = {}
    waiting = [pipeline]
    while waiting:
        part = waiting.pop()
        if id(part) not in found:
            found[id(part)] = part
            waiting += _held_by(part)
    return list(found.values())


def _held_by(part: Any) -> list:
    if isinstance(part, (list, tuple, dict)):
        return [] if len(part) > _LONGEST_CONTAINER else list(part.values() if isinstance(part, dict) else part)
    if isinstance(part, functools.partial):
        return [part.func, part.args, part.keywords]
    if inspect.ismethod(part):
        return [part.__func__, part.__self__, getattr(part.__self__, "__dict__", None)]
    if inspect.isfunction(part) and not is_from_library(part):
        with contextlib.suppress(ValueError):  # a variable that is not bound yet
            variables = inspect.getclosurevars(part)
            return [variables.nonlocals, variables.globals, part.__defaults__, part.__kwdefaults__]
    return [*vars(part).values(), type(part).__call__] if _has_state(part) else []


def _as_generator(part: Any) -> _Generator | None:
    if part is np.random or isinstance(part, np.random.RandomState):
        return _Generator(part.get_state, part.set_state, part.seed)
    if part is random or type(part) is random.Random:
        return _Generator(part.getstate, part.setstate, part.seed)
    if isinstance(part, torch.Generator):
        return _Generator(part.get_state, part.set_state, part.manual_seed)
    if isinstance(part, np.random.Generator):
        bits = part.bit_generator
        restore = functools.partial(setattr, bits, "state")
        return _Generator(lambda: bits.state, restore, lambda seed: restore(type(bits)(seed).state))
    return None
