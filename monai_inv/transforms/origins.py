"""The digest by which a rebuilt, copied or unpickled transform knows its own entries."""

import functools
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from enum import Enum
from numbers import Real
from types import CodeType
from typing import Any

import numpy as np
import torch

from monai_inv.convert import convert_data_type

# These say when the voxels are computed and what is logged, not what the transform is.
_INCIDENTAL = ("self", "lazy", "log_stats", "allow_missing_keys")
_signature = functools.lru_cache(maxsize=512)(inspect.signature)


def origin_of(cls: type, args: tuple, kwargs: Mapping[str, Any]) -> str:
    """A digest of a class and the arguments of its constructor, however these were spelled."""
    try:
        bound = _signature(cls.__init__).bind(None, *args, **kwargs)  # type: ignore[misc]
    except TypeError:
        return ""  # being unpickled, or about to be refused by the constructor
    bound.apply_defaults()
    arguments = {name: value for name, value in bound.arguments.items() if name not in _INCIDENTAL}
    return _digest((cls.__qualname__, _described(arguments)))


def caller_of(transform: Any) -> str:
    """A digest of a user's function, or of the holder of some. The names that a lambda uses tell it from others."""
    functions = getattr(transform, "func", transform)
    functions = functions if isinstance(functions, tuple) else (functions,)
    codes = [each.__code__ for each in functions if inspect.isfunction(each)]
    return _digest((_described((transform, *functions)), [(code.co_names, code.co_freevars) for code in codes]))


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that `code` names, in its inner functions and comprehensions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _digest(value: Any) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def _described(value: Any) -> Any:
    if isinstance(value, Enum):
        return _described(value.value)
    if value is None or isinstance(value, (str, slice, torch.dtype, torch.device, np.dtype)):
        return str(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, (np.ndarray, torch.Tensor)):
        array = convert_data_type(value, np.ndarray)[0]
        return _described(array.tolist()) if array.size <= 64 else hashlib.blake2b(array.tobytes()).hexdigest()
    if isinstance(value, Mapping):
        return sorted((str(key), _described(item)) for key, item in value.items())
    if isinstance(value, (list, tuple, range)):
        items = [_described(item) for item in value]
        return items[0] if len(items) == 1 else items
    if isinstance(value, functools.partial):
        return _described((value.func, value.args, value.keywords))
    return getattr(value, "origin", None) or getattr(value, "__qualname__", type(value).__qualname__)
