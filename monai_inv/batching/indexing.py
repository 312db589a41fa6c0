"""Selecting and reordering the items of a batch, such that each keeps its own trace and metadata."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_inv.batching.collate import collate_traces
from monai_inv.batching.decollate import decollate_batch
from monai_inv.inversion.alignment import BORROWED_AFFINE_KEY
from monai_inv.tensors import affine_of, unwrap

_FLIPS = (torch.flip, torch.Tensor.flip, torch.flipud, torch.Tensor.flipud)
_REPEATS = (torch.repeat_interleave, torch.Tensor.repeat_interleave)
JOINING_FUNCTIONS = frozenset((torch.stack, torch.cat, torch.concat, torch.concatenate, torch.vstack))
_ROLLS = (torch.roll, torch.Tensor.roll)
_SELECTIONS = (torch.index_select, torch.Tensor.index_select)
REORDERING_FUNCTIONS = frozenset((torch.Tensor.__getitem__, *_FLIPS, *_ROLLS, *_REPEATS, *_SELECTIONS))


def reorder_traces(result: MetaTensor, function: Any, args: Sequence, kwargs: Mapping) -> bool:
    """Give `result`, which `function` made of the batch `args[0]`, its items' traces. False if none changed places."""
    if not args and "input" in kwargs:
        args, kwargs = [kwargs["input"]], {name: value for name, value in kwargs.items() if name != "input"}
    batch = args[0] if args else None
    if not (isinstance(batch, MetaTensor) and batch.is_batch and np.ndim(batch.meta.get("affine", 0)) == 3):
        return False
    size, *rest = unwrap(batch).shape or (0,)
    if len(batch.meta["affine"]) != size or len(batch.applied_operations) not in (0, size):
        return False
    positions = torch.arange(size).view(size, *[1] * len(rest))
    arguments = [
        unwrap(each).cpu() if isinstance(each, torch.Tensor) else each for each in (*args[1:], *kwargs.values())
    ]
    if function is torch.Tensor.__getitem__:
        index = arguments[0][0] if isinstance(arguments[0], tuple) and arguments[0] else arguments[0]
        index = unwrap(index).cpu() if isinstance(index, torch.Tensor) else index
        if not _selects_items(index):
            return False
        order = positions.flatten()[index]
    else:
        order = _apply_to_positions(
            function, positions, arguments[: len(args) - 1], dict(zip(kwargs, arguments[len(args) - 1 :]))
        )
    if order.ndim == 0:
        vars(result).update(vars(decollate_batch(batch, detach=False)[int(order)]))
        return True
    if not len(order) or len(order) != len(unwrap(result)):
        return False
    items = decollate_batch(batch, detach=False)
    vars(result).update(vars(collate_traces(unwrap(result), [items[index] for index in order.tolist()])))
    return True


def _selects_items(index: Any) -> bool:
    """Whether it is an index of the batch axis that MONAI ignores, misreads, or collates again in its own way."""
    if isinstance(index, slice):
        return index != slice(None)
    if isinstance(index, list):
        return all(isinstance(each, (int, np.integer, np.bool_)) for each in index)
    if not isinstance(index, (torch.Tensor, np.ndarray)):
        return False
    return index.ndim == 1 or (index.ndim == 0 and not isinstance(index.item(), bool))


def _apply_to_positions(function: Any, positions: torch.Tensor, args: list, kwargs: dict) -> torch.Tensor:
    """The order that `function` leaves the batch axis in. Empty if it does not act on whole items."""
    if function in _SELECTIONS:
        named = dict(zip(("dim", "index"), args)) | kwargs
        return named["index"].reshape(-1) if named["dim"] % positions.ndim == 0 else positions.new_empty(0)
    if function in _REPEATS:
        named = dict(zip(("repeats", "dim"), args)) | kwargs
        is_batch_axis = named.get("dim") is not None and named["dim"] % positions.ndim == 0
        return positions.flatten().repeat_interleave(named["repeats"]) if is_batch_axis else positions.new_empty(0)
    if function in _ROLLS and len(args) + len(kwargs) < 2:  # rolls the flattened tensor
        return positions.new_empty(0)
    order = function(positions, *args, **kwargs).flatten()
    return order[:0] if torch.equal(order, positions.flatten()) else order


def mark_borrowed_affine(result: Any, args: Sequence, kwargs: Mapping) -> None:
    """Record that `result` joins images of several affines along its first axis: MONAI gives it the first one's."""
    parts = args[0] if args else kwargs.get("tensors", ())
    axis = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
    if not isinstance(result, MetaTensor) or axis not in (0, -unwrap(result).ndim):
        return
    affine = affine_of(result.meta)
    affines = [affine_of(part.meta) if isinstance(part, MetaTensor) else None for part in parts]
    if affine is not None and not all(np.array_equal(affine, each) for each in affines):  # type: ignore[arg-type]
        result.meta = copy.copy(result.meta)  # a batch shares it with its input
        result.meta[BORROWED_AFFINE_KEY] = torch.from_numpy(affine.copy())
