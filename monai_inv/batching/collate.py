"""From items to a batch that keeps each one's trace, affine and metadata."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import collate_tensor_fn

from monai_inv.batching.columns import PerItem
from monai_inv.batching.decollate import BatchMeta
from monai_inv.convert import ARRAYS, common_dtype, is_numeric, leaves_of, sequence_like
from monai_inv.errors import MonaiInvError
from monai_inv.resample.cpu.elements import allocate
from monai_inv.tensors import attach, unwrap

# Given arrays of unequal shapes, returns them with one shape, or None to keep them in a list.
Equalize = Callable[[Sequence[Any]], Sequence[Any] | None]

_HUGE_PAGE_BYTES = 4 << 20  # from this size on, NumPy asks for huge pages


def list_data_collate(batch: Sequence) -> Any:
    """Collate items into a batch. An item that is a list, such as the patches of one scan, counts as several.

    Tensors, arrays and numbers are stacked. Strings, None, tuples, lists of text and keys that only some items have
    become a list with one value per item. `decollate_batch` gives the items back.
    """
    return collate_items(batch, refuse_unequal)


def refuse_unequal(arrays: Sequence[Any]) -> None:
    shapes = list(dict.fromkeys(tuple(array.shape) for array in arrays))
    fix = "Pad them with collate_fn=pad_list_data_collate, or resize them in the pipeline."
    if not differ_only_in_space(arrays):
        fix = (
            "Only spatial axes can be padded: if these are images, add their channel axis with EnsureChannelFirst. "
            "Otherwise collate_fn=monai.data.utils.no_collation keeps the items in a list."
        )
    raise MonaiInvError(f"cannot stack items of shapes {shapes[0]} and {shapes[1]}. {fix}")


def _keep_unequal(arrays: Sequence[Any]) -> None:
    """Metadata is never padded, and never a reason to refuse a batch."""


def differ_only_in_space(arrays: Sequence[Any]) -> bool:
    return len({(tensor.ndim, *tensor.shape[:1]) for tensor in map(unwrap, arrays)}) == 1


def collate_items(batch: Sequence, equalize: Equalize) -> Any:
    if isinstance(batch, (Mapping, str)):
        raise MonaiInvError(f"`batch` must be a list of items, got one {type(batch).__name__}. Wrap it in a list.")
    items = [item for entry in batch for item in (entry if isinstance(entry, list) else [entry])]
    if not items:
        raise MonaiInvError("cannot collate an empty batch. Check that the dataset and its transforms return items.")
    if all(isinstance(item, tuple) and len(item) == len(items[0]) for item in items):
        fields = _collate_positions(items, equalize)
        return fields if hasattr(fields, "_fields") else list(fields)
    return _collate(items, equalize)


def _collate(values: Sequence[Any], equalize: Equalize) -> Any:
    return _collator_for(frozenset(map(type, values)))(values, equalize)


@cache
def _collator_for(kinds: frozenset[type]) -> Callable[[Sequence[Any], Equalize], Any]:
    collators: dict[tuple, Callable] = {
        (str, bytes, type(None)): lambda values, _: list(values),
        (torch.Tensor,): _collate_tensors,
        ARRAYS: _collate_arrays,
        (int, float, np.number, np.bool_): _collate_numbers,
        (Mapping,): _collate_mappings,
        (list, tuple): _collate_sequences,
    }
    fitting = (collator for bases, collator in collators.items() if all(issubclass(kind, bases) for kind in kinds))
    return next(fitting, lambda values, _: PerItem(values))


def _collate_numbers(values: Sequence[Any], equalize: Equalize) -> torch.Tensor | list:
    numbers = np.array(values)
    # Among floats, or signed beside unsigned, an integer such as an ID may have been rounded.
    if numbers.dtype.kind in "fc":
        stored = zip(values, numbers.tolist())
        if any(isinstance(value, (int, np.integer)) and int(value) != number for value, number in stored):
            return list(values)
    return torch.from_numpy(numbers) if is_numeric(numbers) else list(values)


def _collate_sequences(sequences: Sequence[Any], equalize: Equalize) -> list | tuple:
    if len(set(map(len, sequences))) == 1 and all(map(_stacks_by_position, sequences)):
        return _collate_positions(sequences, equalize)
    return PerItem(sequences)


def _stacks_by_position(sequence: list | tuple) -> bool:
    """Sequences that hold arrays, and lists of numbers, become a list of batches, as in torch."""
    leaves = list(leaves_of(sequence))
    if any(isinstance(leaf, ARRAYS) for leaf in leaves):
        return True
    return isinstance(sequence, list) and bool(leaves) and all(map(is_numeric, leaves))


def _collate_positions(sequences: Sequence[Any], equalize: Equalize) -> list | tuple:
    columns = [_collate_at("position", index, values, equalize) for index, values in enumerate(zip(*sequences))]
    return sequence_like(sequences[0], columns)


def _collate_mappings(mappings: Sequence[Mapping], equalize: Equalize) -> dict:
    columns: dict[Any, list] = {}
    for mapping in mappings:
        for key, value in mapping.items():
            columns.setdefault(key, []).append(value)
    batch = {}
    for key, values in columns.items():
        name = key if isinstance(key, str) else ""
        if len(values) < len(mappings):
            absent = [index for index, mapping in enumerate(mappings) if key not in mapping]
            batch[key] = PerItem((mapping.get(key) for mapping in mappings), absent)
        elif name.endswith("_transforms") and isinstance(values[0], list):  # a trace kept beside its image
            batch[key] = PerItem(values)
        else:
            batch[key] = _collate_at("key", key, values, _keep_unequal if name.endswith("_meta_dict") else equalize)
    return batch


def _collate_at(kind: str, place: Any, values: Sequence[Any], equalize: Equalize) -> Any:
    try:
        return _collate(values, equalize)
    except MonaiInvError as error:
        raise error.within(f"{kind} {place!r}") from None


def _collate_arrays(arrays: Sequence[Any], equalize: Equalize) -> Any:
    """NumPy arrays, perhaps among tensors."""
    if _are_header_fields(arrays):
        return torch.from_numpy(np.array(arrays))
    if not all(map(is_numeric, arrays)):
        return PerItem(arrays)
    tensors = [array if isinstance(array, torch.Tensor) else unwrap(array) for array in arrays]
    batch = _collate_tensors(tensors, equalize)
    return PerItem(arrays) if type(batch) is PerItem else batch


def _are_header_fields(arrays: Sequence[Any]) -> bool:
    """A scan brings dozens of small arrays, which cost more than its voxels unless NumPy stacks them in one call."""
    first = arrays[0]
    if type(first) is not np.ndarray or first.size >= 256 or not (first.dtype.isnative and is_numeric(first)):
        return False
    return len({(array.shape, array.dtype) for array in arrays}) == 1


def _collate_tensors(tensors: Sequence[torch.Tensor], equalize: Equalize) -> Any:
    with torch._C.DisableTorchFunctionSubclass():  # MetaTensors act as plain tensors, without being unwrapped
        if len(devices := {tensor.device for tensor in tensors}) > 1:
            raise MonaiInvError(
                f"cannot stack items that are on the devices {sorted(map(str, devices))}. Move them to one, with "
                "ToDevice."
            )
        is_even = len({tensor.shape for tensor in tensors}) == 1
        voxels = _stack(alike) if is_even and (alike := _in_one_dtype(tensors)) else None
    if not is_even and (equal := equalize(tensors)):
        return _collate_tensors(equal, refuse_unequal)
    if voxels is None:
        return PerItem(tensors)
    has_meta = any(issubclass(kind, MetaTensor) for kind in set(map(type, tensors)))
    return collate_traces(voxels, tensors) if has_meta else voxels


def _in_one_dtype(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """None if that would round a 64-bit integer."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1:
        return list(tensors)
    dtype = common_dtype(dtypes)
    promoted = [tensor.to(dtype) for tensor in tensors]
    wide = [(old, new) for old, new in zip(tensors, promoted) if old.dtype in (torch.int64, torch.uint64)]
    return promoted if all(old.is_meta or torch.equal(new.real.to(old.dtype), old) for old, new in wide) else None


def _stack(tensors: list[torch.Tensor]) -> torch.Tensor:
    first = tensors[0]
    size = first.numel() * first.itemsize * len(tensors)
    if size < _HUGE_PAGE_BYTES or not first.is_cpu or any(tensor.requires_grad for tensor in tensors):
        return torch.stack(tensors)
    if get_worker_info() is not None:
        return collate_tensor_fn(tensors)  # straight into shared memory
    return torch.stack(tensors, out=allocate((len(tensors), *first.shape), first.dtype))


def collate_traces(voxels: torch.Tensor, items: Sequence[torch.Tensor]) -> MetaTensor:
    """The stacked `voxels` of `items` as a batch, with their traces and metadata."""
    metas, traces, spatial_ndims = [], [], []
    for item in items:
        image = item if isinstance(item, MetaTensor) else MetaTensor(item)
        if image.pending_operations:
            raise MonaiInvError("an item has lazy operations pending. Run its transforms in a Compose to apply them.")
        metas.append(image.meta)
        traces.append(list(image.applied_operations))
        spatial_ndims.append(image.spatial_ndim)
    return attach(voxels, BatchMeta(_collate_mappings(metas, _keep_unequal)), traces, min(spatial_ndims), is_batch=True)


def collate_meta_tensors(batch: Sequence, *, collate_fn_map: Any = None) -> Any:
    """The entry for `MetaTensor` in torch's `default_collate_fn_map`."""
    return _collate(batch, refuse_unequal)
