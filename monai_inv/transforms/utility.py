"""Changes of type, dtype and device. They keep the affine and the trace, and add no entry to it."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor, get_track_meta
from monai.transforms import MapTransform, Transform
from monai.utils import TransformBackends

from monai_inv.convert import ARRAYS, UnstackableError, convert_data_type, is_numeric, leaves_of, map_items
from monai_inv.errors import MissingKeyError, MonaiInvError
from monai_inv.transforms.arguments import one_for_each_key

__all__ = ["EnsureType", "EnsureTyped", "ToDevice", "ToDeviced", "ToTensor", "ToTensord"]

# torch can hold these unsigned types, but has hardly any operations on them.
_WIDER = {"uint16": torch.int32, "uint32": torch.int64}


class EnsureType(Transform):
    """Convert to a tensor or a NumPy array, sharing memory with the input where nothing has to change.

    Strings and None pass through. So does a sequence that cannot be stacked, or whose images would lose their traces:
    only the arrays and tensors in it are converted.

    Args:
        data_type: "tensor" or "numpy". An array has no affine and no trace.
        dtype: by default it is kept, except that uint16 and uint32 arrays become int32 and int64 tensors.
        device: where a tensor goes. By default it stays.
        wrap_sequence: stack a sequence of N values of shape S into one of shape `(N, *S)`.
        track_meta: False gives a plain tensor, which has no affine and no trace. By default MONAI's global setting.
    """

    backend = (TransformBackends.TORCH, TransformBackends.NUMPY)

    def __init__(
        self,
        data_type: str = "tensor",
        dtype: Any = None,
        device: torch.device | str | None = None,
        wrap_sequence: bool = True,
        track_meta: bool | None = None,
    ) -> None:
        self.data_type = str(data_type).lower()
        if self.data_type not in ("tensor", "numpy"):
            raise MonaiInvError(
                f"`data_type` must be 'tensor' or 'numpy', got {data_type!r}. A dtype goes in `dtype`, and several "
                "keys go in one list."
            )
        self.dtype = dtype
        self.device = device
        self.wrap_sequence = wrap_sequence
        self.track_meta = get_track_meta() if track_meta is None else bool(track_meta)

    def __call__(self, data: Any, dtype: Any = None) -> Any:
        dtype = self.dtype if dtype is None else dtype
        if isinstance(data, Mapping):
            return map_items(lambda value: self(value, dtype), data)
        if not isinstance(data, (list, tuple)):
            return self._convert(data, dtype)
        if not all(map(is_numeric, leaves_of(data))):
            return self._convert_arrays(data, dtype)
        if not self.wrap_sequence:
            return map_items(lambda value: self(value, dtype), data)
        if not any(isinstance(leaf, MetaTensor) and leaf.ndim > 1 for leaf in leaves_of(data)):
            with suppress(UnstackableError):
                return self._convert(data, dtype, stack=True)
        return self._convert_arrays(data, dtype)

    def _convert_arrays(self, data: Any, dtype: Any) -> Any:
        if isinstance(data, ARRAYS):
            return self._convert(data, dtype)
        return map_items(lambda value: self._convert_arrays(value, dtype), data)

    def _convert(self, data: Any, dtype: Any, stack: bool = False) -> Any:
        if self.data_type == "numpy":
            return convert_data_type(data, np.ndarray, None, dtype, stack)[0]
        if dtype is None and isinstance(data, np.ndarray):
            dtype = _WIDER.get(data.dtype.name)
        return convert_data_type(data, MetaTensor if self.track_meta else torch.Tensor, self.device, dtype, stack)[0]


class ToTensor(EnsureType):
    """`EnsureType("tensor")`. Unlike MONAI's, it does not erase the trace."""

    def __init__(
        self,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        wrap_sequence: bool = True,
        track_meta: bool | None = None,
    ) -> None:
        super().__init__("tensor", dtype, device, wrap_sequence, track_meta)


class ToDevice(Transform):
    """Move tensors, at any depth of lists, tuples and dictionaries, to `device`. `kwargs` go to `Tensor.to`."""

    backend = (TransformBackends.TORCH,)

    def __init__(self, device: torch.device | str, **kwargs: Any) -> None:
        self.device = device
        self.kwargs = kwargs

    def __call__(self, img: Any) -> Any:
        if isinstance(img, np.ndarray) and is_numeric(img):
            raise MonaiInvError("a NumPy array cannot move to a device. Use EnsureType(device=...), which converts it.")
        return self._move(img)

    def _move(self, data: Any) -> Any:
        return data.to(self.device, **self.kwargs) if isinstance(data, torch.Tensor) else map_items(self._move, data)


class _ConvertKeys(MapTransform):
    """Applies one converter to each key."""

    def __init__(self, keys: KeysCollection, converter: Transform, allow_missing_keys: bool) -> None:
        super().__init__(keys, allow_missing_keys)
        self.converter = converter

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        name = type(self).__name__
        if not isinstance(data, Mapping):
            raise MonaiInvError(f"{name} needs a dictionary, got {type(data).__name__}. Use {name[:-1]} instead.")
        result = dict(data)
        for key in self.keys:
            if key in data:
                try:
                    result[key] = self._convert(key, data[key])
                except MonaiInvError as error:
                    raise error.within(f"key {key!r}") from error.__cause__
            elif not self.allow_missing_keys:
                raise MissingKeyError(
                    f"{name} needs the key {key!r}, but the data has {list(data)}. "
                    "Correct the key, or pass allow_missing_keys=True."
                )
        return result

    def _convert(self, key: Hashable, value: Any) -> Any:
        return self.converter(value)


class EnsureTyped(_ConvertKeys):
    """`EnsureType` on each key. `dtype` may be one per key."""

    backend = EnsureType.backend

    def __init__(
        self,
        keys: KeysCollection,
        data_type: str = "tensor",
        dtype: Any = None,
        device: torch.device | str | None = None,
        wrap_sequence: bool = True,
        track_meta: bool | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, EnsureType(data_type, None, device, wrap_sequence, track_meta), allow_missing_keys)
        self.dtype = tuple(one_for_each_key("dtype", dtype, self.keys))

    def _convert(self, key: Hashable, value: Any) -> Any:
        return self.converter(value, self.dtype[self.keys.index(key)])


class ToTensord(_ConvertKeys):
    """`ToTensor` on each key."""

    backend = ToTensor.backend

    def __init__(
        self,
        keys: KeysCollection,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        wrap_sequence: bool = True,
        track_meta: bool | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, ToTensor(dtype, device, wrap_sequence, track_meta), allow_missing_keys)


class ToDeviced(_ConvertKeys):
    """`ToDevice` on each key."""

    backend = ToDevice.backend

    def __init__(
        self, keys: KeysCollection, device: torch.device | str, allow_missing_keys: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(keys, ToDevice(device, **kwargs), allow_missing_keys)
