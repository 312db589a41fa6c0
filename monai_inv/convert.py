"""`convert_data_type`: one conversion between numbers, sequences, arrays and tensors."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.utils import get_equivalent_dtype

from monai_inv.errors import MonaiInvError

_SEQUENCES = (list, tuple, range)
ARRAYS = (np.ndarray, torch.Tensor)
_equivalent = functools.lru_cache(maxsize=64, typed=True)(get_equivalent_dtype)  # which makes an array to find out


class UnstackableError(MonaiInvError):
    """A sequence is ragged, or holds something that is not a number."""


def convert_data_type(
    data: Any,
    output_type: type | None = None,
    device: str | torch.device | None = None,
    dtype: Any = None,
    wrap_sequence: bool = False,
    safe: bool = False,
) -> tuple[Any, type, torch.device | None]:
    """Convert `data` to an array, a tensor or a MetaTensor, sharing its memory where nothing has to change.

    Args:
        data: a number, array or tensor, or lists, tuples and dictionaries of them.
        output_type: `np.ndarray`, `torch.Tensor` or `MetaTensor`. By default the type of `data`, or of what it holds.
        device: where a tensor goes. By default it stays.
        dtype: a NumPy or torch dtype. By default it is kept.
        wrap_sequence: stack a sequence of N values of shape S into one of shape `(N, *S)`; ragged or non-numeric
            values are an error. Otherwise containers keep their form. Strings and None pass through, except inside
            a sequence that is stacked.
        safe: clip values to the range of `dtype` instead of letting them wrap round.

    Returns:
        The converted data, the type that `data` had, and its device if it was a tensor.
    """
    original_type = _array_type(data) or type(data)
    original_device = data.device if isinstance(data, torch.Tensor) else None
    target = output_type or next(filter(None, map(_array_type, leaves_of(data))), np.ndarray)
    if not (isinstance(target, type) and issubclass(target, ARRAYS)):
        raise MonaiInvError(f"`output_type` must be np.ndarray, torch.Tensor or MetaTensor, got {output_type!r}.")
    if isinstance(device, (torch.dtype, np.dtype, type)):
        raise MonaiInvError(f"`device` must be a device such as 'cpu', got the dtype {device}. Pass it as `dtype`.")
    to_array = issubclass(target, np.ndarray)
    if dtype is not None:
        dtype = _checked_dtype(dtype, to_array)

    def convert(value: Any) -> Any:
        if wrap_sequence and (isinstance(value, _SEQUENCES) or _is_non_numeric_array(value)):
            value = _stack(value, python_floats_as_float32=dtype is None and not to_array)
        elif not is_numeric(value):
            return map_items(convert, value)
        if safe and dtype is not None:
            value = _clip(value, dtype)
        if to_array:
            return _to_array(value, dtype)
        return _to_tensor(value, dtype, device, with_meta=issubclass(target, MetaTensor) and get_track_meta())

    return convert(data), original_type, original_device


def is_numeric(value: Any) -> bool:
    """Whether `value` is one number, one tensor or one array of numbers."""
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biufc"
    return isinstance(value, (torch.Tensor, int, float, complex))


def leaves_of(value: Any) -> Iterator[Any]:
    """Everything that is not a list, tuple or dictionary, at any depth of `value`."""
    if isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves_of(item)
    else:
        yield value


def map_items(function: Callable[[Any], Any], container: Any) -> Any:
    """A list, tuple or dictionary like `container`, with `function` applied to each value. Anything else as it is."""
    if isinstance(container, Mapping):
        return {key: function(item) for key, item in container.items()}
    if isinstance(container, (list, tuple)):
        return sequence_like(container, [function(item) for item in container])
    return container


def sequence_like(template: list | tuple, items: list) -> list | tuple:
    """`items` in the same kind of list, tuple or named tuple as `template`."""
    if isinstance(template, tuple):
        return type(template)(*items) if hasattr(template, "_fields") else tuple(items)
    clone = copy.copy(template)
    clone[:] = items
    return clone


def _array_type(value: Any) -> type | None:
    return next((kind for kind in (MetaTensor, torch.Tensor, np.ndarray) if isinstance(value, kind)), None)


def _is_non_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not is_numeric(value)


def _checked_dtype(dtype: Any, for_array: bool) -> torch.dtype:
    try:
        in_torch = _equivalent(dtype, torch.Tensor)
        if for_array:
            _equivalent(in_torch, np.ndarray)
    except (TypeError, ValueError) as error:
        holder = "a NumPy array" if for_array else "a tensor"
        raise MonaiInvError(
            f"`dtype` must be a numeric dtype that {holder} can have, such as float32; got {dtype!r}."
        ) from error
    return in_torch


def _stack(sequence: Any, python_floats_as_float32: bool) -> np.ndarray | torch.Tensor:
    leaves: list[Any] = []

    def shape_of(value: Any) -> tuple[int, ...]:
        if _is_non_numeric_array(value):
            return shape_of(value.tolist())
        if isinstance(value, _SEQUENCES):
            shapes = list(dict.fromkeys(shape_of(item) for item in value))
            if len(shapes) > 1:
                raise UnstackableError(
                    f"cannot stack a ragged sequence: its items have shapes {shapes[0]} and {shapes[1]}. "
                    "Make them equal, or pass wrap_sequence=False."
                )
            return (len(value), *(shapes[0] if shapes else ()))
        if not is_numeric(value):
            raise UnstackableError(
                f"cannot stack a sequence that holds the non-numeric {type(value).__name__} {value!r:.60}. "
                "Remove it, or pass wrap_sequence=False."
            )
        leaves.append(value)
        return tuple(getattr(value, "shape", ()))

    shape = shape_of(sequence)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if tensors:
        # A Python float among integer tensors keeps its precision.
        pieces = [_to_tensor(leaf if isinstance(leaf, ARRAYS) else np.asarray(leaf)) for leaf in leaves]
        common = common_dtype({piece.dtype for piece in pieces})
        return torch.cat([piece.to(tensors[0].device, common).reshape(-1) for piece in pieces]).reshape(shape)
    only_python = not any(isinstance(leaf, (np.ndarray, np.generic)) for leaf in leaves)
    stacked = np.array(leaves) if only_python else np.concatenate([np.ravel(leaf) for leaf in leaves])
    if stacked.dtype == object:
        raise UnstackableError(f"cannot stack {sequence!r:.60}: no numeric dtype holds these values.")
    if only_python and python_floats_as_float32 and stacked.dtype == np.float64:
        return torch.tensor(stacked.reshape(shape), dtype=torch.get_default_dtype())
    return stacked.reshape(shape)


def common_dtype(dtypes: set[torch.dtype]) -> torch.dtype:
    """By NumPy's rule: torch's would round int64 to float32, and refuses the wide unsigned types."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    in_numpy = (np.float32 if dtype == torch.bfloat16 else _equivalent(dtype, np.ndarray) for dtype in dtypes)
    return _equivalent(np.result_type(*in_numpy), torch.Tensor)


def _clip(value: Any, dtype: torch.dtype) -> Any:
    if dtype == torch.bool or dtype.is_complex:
        return value
    limits: Any = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    tensor = _to_tensor(value if isinstance(value, ARRAYS) else np.asarray(value))
    if tensor.is_floating_point():
        # float64 rounds the largest int64 up, to a value that would wrap round.
        top = np.nextafter(float(limits.max), 0) if float(limits.max) > limits.max else float(limits.max)
        tensor = tensor.double().clamp(float(limits.min), top)
    elif tensor.dtype != torch.bool:
        own = torch.iinfo(tensor.dtype)
        low, high = int(max(limits.min, own.min)), int(min(limits.max, own.max))
        # torch has no clamp for the wide unsigned types.
        tensor = torch.as_tensor(np.asarray(_to_array(tensor, None).clip(low, high)), device=tensor.device)
    return _with_meta_of(value, tensor) if isinstance(value, MetaTensor) else tensor


def _with_meta_of(source: MetaTensor, tensor: torch.Tensor) -> MetaTensor:
    return tensor.as_subclass(MetaTensor).copy_meta_from(source)


def _to_array(value: Any, dtype: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.as_subclass(torch.Tensor)
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value, dtype=None if dtype is None else _equivalent(dtype, np.ndarray))


def _to_tensor(value: Any, dtype: Any = None, device: Any = None, with_meta: bool = False) -> torch.Tensor:
    if isinstance(value, np.generic):
        value = np.asarray(value)
    if isinstance(value, np.ndarray):
        value = _share_with_torch(value)
    tensor = torch.as_tensor(value.as_tensor() if isinstance(value, MetaTensor) else value, dtype=dtype, device=device)
    if not with_meta:
        return tensor
    return _with_meta_of(value, tensor) if isinstance(value, MetaTensor) else MetaTensor(tensor)


def _share_with_torch(array: np.ndarray) -> torch.Tensor:
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.dtype.isnative and array.flags.writeable):
        array = array.astype(array.dtype.newbyteorder("="), order="K")
    return torch.from_numpy(array)
