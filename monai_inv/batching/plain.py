"""An item as data that `torch.load(weights_only=True)` accepts, and back.

Anything but a list, a tensor or a literal becomes a tuple whose first element says what it was.
"""

import datetime
import sys
from collections.abc import Mapping
from enum import Enum
from functools import reduce
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_inv.errors import MonaiInvError
from monai_inv.tensors import unwrap

_LITERALS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def to_plain(value: Any, allow_objects: bool) -> Any:
    """With `allow_objects`, what has no plain form is left for pickle. Otherwise it is an error."""

    def encode_all(values: Any) -> list:
        return [to_plain(part, allow_objects) for part in values]

    kind = type(value)
    if kind in _LITERALS:
        return value
    if kind is list:
        return encode_all(value)
    if kind in _COLLECTIONS.values():
        return kind.__name__, encode_all(value)
    if isinstance(value, MetaTensor):
        return "MetaTensor", *encode_all([unwrap(value), vars(value)])
    if isinstance(value, torch.Tensor):
        # torch would save all of the volume that a crop views.
        return value.detach().clone() if value.untyped_storage().nbytes() > value.nbytes else value.detach()
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind not in "OV":
        raw = np.frombuffer(bytearray(np.asarray(value).tobytes()), np.uint8)
        # Each tensor is a separate record in the file, which is slow for the many small fields of a header.
        content = torch.from_numpy(raw) if raw.size > 1024 else raw.tobytes().hex()
        return "array", content, np.asarray(value).dtype.str, list(value.shape), isinstance(value, np.generic)
    if isinstance(value, Enum) and "<" not in kind.__qualname__:
        return "enum", kind.__module__, kind.__qualname__, to_plain(value.value, allow_objects)
    if isinstance(value, Mapping) and (kind is dict or not allow_objects):
        return "dict", encode_all(value), [_encode_key(key, part, allow_objects) for key, part in value.items()]
    if allow_objects:
        return "object", value
    if kind is bytes:
        return "bytes", value.hex()
    if isinstance(value, PurePath):
        return "path", str(value)
    if isinstance(value, np.dtype) and np.dtype(value.str) == value:  # which a structured one is not
        return "dtype", value.str
    if kind in (slice, range):
        return kind.__name__, *encode_all([value.start, value.stop, value.step])
    if kind in (datetime.date, datetime.time, datetime.datetime):
        return "time", kind.__name__, value.isoformat()
    raise MonaiInvError(
        f"a {kind.__qualname__} cannot be cached as plain data. Remove or convert it before the first random "
        "transform, or pass weights_only=False if you trust everyone who can write to the cache."
    )


def _encode_key(key: Any, value: Any, allow_objects: bool) -> Any:
    try:
        return to_plain(value, allow_objects)
    except MonaiInvError as error:
        raise error.within(f"key {key!r}") from None


def from_plain(value: Any) -> Any:
    if type(value) is list:
        return [from_plain(part) for part in value]
    if type(value) is not tuple:
        return value
    if value[0] == "object":
        return value[1]
    match [from_plain(part) for part in value]:
        case ["dict", keys, values]:
            return dict(zip(keys, values))
        case [name, parts] if name in _COLLECTIONS:
            return _COLLECTIONS[name](parts)
        case ["MetaTensor", voxels, state]:
            image = voxels.as_subclass(MetaTensor)
            vars(image).update(state)
            return image
        case ["array", content, dtype, shape, is_scalar]:
            raw = bytearray.fromhex(content) if isinstance(content, str) else content.numpy()
            array = np.frombuffer(raw, dtype).reshape(shape)
            return array[()] if is_scalar else array
        case ["enum", module, name, member]:
            # A file must not be able to import a module, or to call anything but an enum.
            kind: Any = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
            return kind(member) if isinstance(kind, type) and issubclass(kind, Enum) else member
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["path", text]:
            return Path(text)
        case ["dtype", text]:
            return np.dtype(text)
        case ["slice", *bounds]:
            return slice(*bounds)
        case ["range", *bounds]:
            return range(*bounds)
        case ["time", "date" | "time" | "datetime" as name, text]:
            return getattr(datetime, name).fromisoformat(text)
    raise MonaiInvError(f"{value[0]!r} is no kind of cached value.")
