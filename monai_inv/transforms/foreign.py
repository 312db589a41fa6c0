"""Telling transforms apart: ours, MONAI's, those that move voxels unrecorded, and those with their own inverse."""

import inspect
from collections.abc import Iterator
from typing import Any

import monai.transforms
from monai.data.utils import no_collation
from monai.transforms import InvertibleTransform, TraceableTransform, Transform

from monai_inv.trace.operations import Foreign

_REPLACEMENTS = {
    **{name: name for name in ("Rand2DElastic", "Rand3DElastic", "GridDistortion", "RandGridDistortion", "SqueezeDim")},
    "RandSmoothDeform": "Rand3DElastic",
    **dict.fromkeys(("GridPatch", "RandGridPatch", "GridSplit"), "RandSpatialCropSamples"),
}
_UNTRACEABLE = {
    getattr(monai.transforms, name + form): ours + form for name, ours in _REPLACEMENTS.items() for form in ("", "d")
} | {monai.transforms.Transpose: "Transpose"}
_UNTRACEABLE_CLASSES = tuple(_UNTRACEABLE)
_CHOOSERS = (monai.transforms.OneOf, monai.transforms.SomeOf, monai.transforms.RandomOrder)


def is_ours(transform: Any) -> bool:
    return hasattr(transform, "origin") and hasattr(transform, "needs_affine")


def runs_in_order(transform: Any) -> bool:
    """Whether it is a `Compose`, ours or MONAI's, that makes no random choice among its transforms."""
    return isinstance(transform, monai.transforms.Compose) and not isinstance(transform, _CHOOSERS)


def leaves(transform: Any) -> Iterator[Any]:
    if isinstance(transform, monai.transforms.Compose):
        for child in transform.transforms:
            yield from leaves(child)
    else:
        yield transform


def writers_in(holder: Any, depth: int = 4) -> Iterator[Any]:
    """The transforms that can write an entry: `holder`, and those in its attributes or, for a function, its names."""
    if isinstance(holder, TraceableTransform):
        yield holder
    if depth and not is_ours(holder):
        for part in _parts(holder):
            if isinstance(part, (Transform, list, tuple)):
                yield from writers_in(part, depth - 1)


def _parts(holder: Any) -> Any:
    if not inspect.isfunction(holder):
        return holder if isinstance(holder, (list, tuple)) else getattr(holder, "__dict__", {}).values()
    try:
        named = inspect.getclosurevars(holder)
    except ValueError:  # it names a variable that has no value yet
        return ()
    return [value for value in (*named.nonlocals.values(), *named.globals.values()) if isinstance(value, Transform)]


def untraceable(transform: Any) -> Foreign | None:
    """The entry for one of MONAI's transforms that moves voxels and writes none."""
    if not isinstance(transform, _UNTRACEABLE_CLASSES):
        return None
    ours = next(name for theirs, name in _UNTRACEABLE.items() if isinstance(transform, theirs))
    return Foreign(type(transform).__name__, "", (1,), f"Use monai_inv.{ours}, which can be undone.")


def is_monais(function: Any) -> bool:
    return getattr(function, "__module__", "").startswith("monai.transforms.")


def is_opaque(transform: Any) -> bool:
    """Whether it runs a user's code, which may apply any transforms."""
    if isinstance(transform, (monai.transforms.Lambda, monai.transforms.Lambdad)):
        return True
    return not getattr(type(transform).__call__, "__module__", "").startswith(("monai.", "monai_inv."))


def runs_user_code(transform: Any) -> bool:
    """Whether it, or anything in it, is opaque."""
    is_container = isinstance(transform, monai.transforms.Compose)
    return is_opaque(transform) or (is_container and any(map(runs_user_code, transform.transforms)))


def has_own_inverse(transform: Any) -> bool:
    """Whether a user wrote how to undo it."""
    if is_ours(transform):
        return not transform.inverse.__module__.startswith("monai_inv.")
    if isinstance(transform, (monai.transforms.Lambda, monai.transforms.Lambdad)):
        functions = transform.inv_func if isinstance(transform.inv_func, tuple) else [transform.inv_func]
        return any(function is not no_collation for function in functions)
    if not isinstance(transform, InvertibleTransform):
        return False
    return not is_monais(transform.inverse) and not transform.inverse.__module__.startswith("monai_inv.")


def name_of(transform: Any) -> str:
    return getattr(transform, "__name__", type(transform).__name__)
