"""From a batch back to its items, each with its own trace, affine and metadata."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from itertools import zip_longest
from typing import Any

import monai.transforms
import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import TraceKeys

from monai_inv.batching.columns import PerItem
from monai_inv.convert import sequence_like
from monai_inv.errors import MissingKeyError, MonaiInvError, TraceError
from monai_inv.tensors import attach, unwrap


def decollate_batch(batch: Any, detach: bool = True, pad: bool = True, fill_value: Any = None) -> Any:
    """Split a batch, made by our collate functions, MONAI's or torch's, into a list of items that view its voxels.

    A value with no batch axis, such as a number or a string, is repeated for each item. If nothing in `batch` has a
    batch axis, it comes back whole.

    Args:
        batch: a tensor or array, or dictionaries, lists and tuples of them.
        detach: detach tensors from autograd, and turn 0-d ones into Python numbers.
        pad: where values differ in length, extend the short ones with `fill_value`. Otherwise cut to the shortest.
        fill_value: see `pad`.
    """
    splitter = _Splitter(detach, pad, fill_value)
    items = splitter.split(batch)
    if items is None:
        return splitter.repeat(batch, 1)[0]
    return list(items)


class Decollated(monai.transforms.Decollated):
    """`decollate_batch` as a transform. With `keys`, the items hold only those keys."""

    def __call__(self, data: Any) -> Any:
        if self.keys != (None,):
            if not isinstance(data, Mapping):
                raise MonaiInvError(f"Decollated with `keys` needs a dictionary, got {type(data).__name__}.")
            missing = [key for key in self.keys if key not in data]
            if missing and not self.allow_missing_keys:
                raise MissingKeyError(
                    f"Decollated needs the keys {missing}, but the batch has {list(data)}. "
                    "Correct them, or pass allow_missing_keys=True."
                )
            data = {key: data[key] for key in self.keys if key in data}
        return decollate_batch(data, self.detach, self.pad_batch, self.fill_value)


class _Splitter:
    def __init__(self, detach: bool = True, pad: bool = True, fill_value: Any = None) -> None:
        self.detach, self.pad, self.fill_value = detach, pad, fill_value

    def split(self, value: Any) -> list | None:
        """One value for each item, or None if `value` has no batch axis."""
        if isinstance(value, torch.Tensor):
            return self._split_tensor(value)
        if type(value) is PerItem or (type(value) is list and all(isinstance(part, str) for part in value)):
            return value
        if isinstance(value, Mapping):
            return self._split_mapping(value)
        if isinstance(value, (list, tuple)):
            rows = self._rows(value, [self.split(part) for part in value])
            if rows is None:
                return [self.repeat(part, 1)[0] for part in value]
            return [sequence_like(value, list(row)) for row in rows]
        return list(value) if isinstance(value, np.ndarray) and value.ndim else None

    def repeat(self, value: Any, count: int) -> list:
        if isinstance(value, (torch.Tensor, np.ndarray)):
            return [value.item() if self.detach else value] * count
        if isinstance(value, Mapping):
            return [{key: self.repeat(part, 1)[0] for key, part in value.items()} for _ in range(count)]
        return [value if isinstance(value, (str, int, float)) else copy.copy(value) for _ in range(count)]

    def _rows(self, values: Iterable, columns: list) -> Iterator[tuple] | None:
        """Each item's share of `values`, given the split of each of them."""
        lengths = [len(column) for column in columns if column is not None]
        if not lengths:
            return None
        count = max(lengths) if self.pad else min(lengths)
        columns = [self.repeat(value, count) if column is None else column for value, column in zip(values, columns)]
        return zip_longest(*columns, fillvalue=self.fill_value) if self.pad else zip(*columns)

    def _split_mapping(self, mapping: Mapping) -> list[dict] | None:
        columns = []
        for key, value in mapping.items():
            try:
                columns.append(self.split(value))
            except MonaiInvError as error:
                raise error.within(f"key {key!r}") from None
        rows = self._rows(mapping.values(), columns)
        if rows is None:
            return None
        items = [dict(zip(mapping, row)) for row in rows]
        for key, value in mapping.items():
            if type(value) is PerItem:
                for index in value.absent:
                    if index < len(items) and items[index][key] is None:
                        del items[index][key]
        return items

    def _split_tensor(self, batch: torch.Tensor) -> list | None:
        voxels = unwrap(batch)
        if voxels.ndim == 0:
            return None
        if self.detach and voxels.ndim == 1:
            return voxels.tolist()
        parts = (voxels.detach() if self.detach and voxels.requires_grad else voxels).unbind()
        if not isinstance(batch, MetaTensor):
            return list(parts)
        return [
            attach(part, meta, entries, batch.spatial_ndim, is_batch=False)
            for part, meta, entries in zip(parts, *_metas_and_traces(batch, len(parts)))
        ]


def _metas_and_traces(batch: MetaTensor, count: int) -> tuple[list[dict], list[list]]:
    traces = batch.applied_operations
    if batch.is_batch or np.ndim(batch.meta.get("affine", 0)) == 3:
        metas = _Splitter().split(batch.meta) or [{} for _ in range(count)]
        traces = traces or [[]] * len(metas)
    else:  # as `image[None]` or `torch.stack` leave it
        traces = [traces] if traces else [[]] * count
        metas = [dict(batch.meta) for _ in traces]
    if not len(metas) == len(traces) == count:
        raise TraceError(
            f"a batch of {count} items has the trace and affine of {min(len(metas), len(traces))}, as happens after "
            "torch.stack or torch.cat. Build it with list_data_collate, or drop the traces with .as_tensor(). "
            f"If shape {tuple(batch.shape)} is one item with {count} channels, it needs no decollating."
        )
    # MONAI's collate writes "none" for an empty trace.
    return metas, [[] if entries == TraceKeys.NONE else list(entries) for entries in traces]


class BatchMeta(dict):
    """The metadata of a batch: each key holds the collated values of all items."""

    def split(self) -> list[dict]:
        """The metadata of each item."""
        return _Splitter().split(self) or []

    def copy(self) -> "BatchMeta":
        return BatchMeta(self)

    def __reduce__(self) -> tuple:
        return BatchMeta, (dict(self),)


def reduce_batch_meta(meta: BatchMeta) -> tuple:
    """A worker would send each tensor in its own shared-memory file, and a NIfTI header makes about forty."""
    inline = [
        key
        for key, value in meta.items()
        if type(value) is torch.Tensor and value.is_cpu and value.dtype != torch.bfloat16 and value.numel() < 4096
    ]
    return _receive_inline, ({**meta, **{key: meta[key].numpy(force=True) for key in inline}}, inline)


def _receive_inline(values: dict, inline: list) -> BatchMeta:
    return BatchMeta({**values, **{key: torch.from_numpy(values[key]) for key in inline}})
