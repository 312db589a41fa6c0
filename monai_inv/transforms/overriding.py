"""Ways of changing a transform that work on MONAI's, and that ours must refuse because they would be ignored."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

import monai.transforms
from monai.transforms import Randomizable

from monai_inv.errors import MonaiInvError
from monai_inv.transforms.origins import names_in

_WITHOUT_EFFECT = {"self", "device", "dtype"}


@functools.lru_cache(maxsize=512)
def require_hooks_called(cls: type) -> None:
    """Refuse a subclass that overrides a method which only MONAI's class of that name calls."""
    ours, users = _lineage(cls)
    twin: Any = getattr(monai.transforms, ours.__name__, None)
    is_random = issubclass(ours, Randomizable) and not issubclass(ours, monai.transforms.Compose)
    if is_random and any("randomize" in vars(user) for user in users):
        raise MonaiInvError(
            f"{cls.__name__} overrides `randomize`, but monai_inv's {ours.__name__} makes its own draw in each call. "
            f"Subclass {'monai.transforms.' + ours.__name__ + ' instead, or ' if twin else ''}RandomSpatialTransform "
            "with `draw` and `step`. If the method draws only numbers of your own, rename it."
        )
    for name in {name for user in users for name in vars(user) if callable(getattr(twin, name, None))}:
        if not hasattr(ours, name) and name not in _names_used(_methods(users, but=name)):
            raise MonaiInvError(
                f"{cls.__name__} overrides `{name}`, which monai_inv's {ours.__name__} never calls. Subclass "
                f"monai.transforms.{ours.__name__} instead, or state the geometry in a SpatialTransform."
            )


@functools.lru_cache(maxsize=512)
def fixed_arguments(cls: type) -> frozenset[str]:
    """The constructor's arguments and MONAI's attributes that are not kept: setting one would change nothing."""
    ours, users = _lineage(cls)
    kept = _names_used([*_constructors(ours), *_methods(users)])
    arguments = set(inspect.signature(ours.__init__).parameters)
    arguments |= _names_used(_constructors(getattr(monai.transforms, ours.__name__, object)))
    return frozenset(name for name in arguments - kept - _WITHOUT_EFFECT if not hasattr(cls, name))


def _lineage(cls: type) -> tuple[Any, list[type]]:
    """The nearest class of ours, and the user's classes before it."""
    nearest = next(index for index, base in enumerate(cls.__mro__) if base.__module__.startswith("monai_inv."))
    return cls.__mro__[nearest], [base for base in cls.__mro__[:nearest] if not base.__module__.startswith("monai.")]


def _constructors(cls: type) -> list:
    return [vars(base).get("__init__") for base in cls.__mro__]


def _methods(classes: list[type], but: str = "") -> list:
    return [value for each in classes for name, value in vars(each).items() if name != but]


def _names_used(functions: Iterable) -> set[str]:
    codes = [inspect.unwrap(each).__code__ for each in functions if inspect.isfunction(each)]
    return {name for code in codes for name in names_in(code)}
