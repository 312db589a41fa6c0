"""How our `Compose` calls a transform that is not ours."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from monai.data import MetaTensor, get_track_meta
from monai.transforms import ConcatItemsd, LazyTrait

from monai_inv.convert import ARRAYS
from monai_inv.tensors import affine_of, with_entries
from monai_inv.transforms.callers import is_item, with_call_noted
from monai_inv.transforms.foreign import runs_user_code
from monai_inv.transforms.losses import Losses
from monai_inv.transforms.meta_dicts import update_meta_dicts
from monai_inv.transforms.recording import (
    create_value_marker,
    has_new_values,
    mark_value_change,
    record_motion,
    record_motion_of_new_key,
    take_snapshots,
)


def call_foreign(transform: Any, data: Any, unpack: bool, losses: Losses) -> Any:
    """Run it on real voxels, and leave an entry wherever it is seen to have changed them without one."""
    given = _with_own_traces(data)
    snapshots = take_snapshots(transform, data)
    arguments = given if unpack and isinstance(given, tuple) else (given,)
    result = transform(*arguments, lazy=False) if isinstance(transform, LazyTrait) else transform(*arguments)
    if not get_track_meta():
        return result
    changed_keys = set()
    for sample in result if isinstance(result, list) else [result]:
        is_keyed = isinstance(sample, Mapping) and isinstance(data, Mapping)
        for key, new in list(sample.items()) if is_keyed else [(None, sample)]:
            old = data if key is None else data.get(key)
            if isinstance(old, MetaTensor):
                losses.observe(transform, key, old, new)
            if old is None and is_item(new):
                record_motion_of_new_key(transform, new, snapshots)
            if not isinstance(old, ARRAYS) or not isinstance(new, ARRAYS) or getattr(new, "is_batch", False):
                continue
            if not isinstance(new, MetaTensor):
                if key in snapshots and not isinstance(old, MetaTensor) and has_new_values(snapshots[key], new):
                    losses.defer_entry(key, create_value_marker(transform, new))
                continue
            if record_motion(transform, key, old, new, snapshots.get(key)):
                changed_keys.add(key)
            if is_keyed and f"{key}_meta_dict" in sample and isinstance(old, MetaTensor) and type(sample) is dict:
                _follow_affine(sample, key, old, new)
    if isinstance(transform, ConcatItemsd) and transform.dim == 0 and is_item(joined := result.get(transform.name)):
        _join_intensity_entries(transform, joined, [data[key] for key in transform.keys if key in data])
    result = with_call_noted(transform, data, result) if runs_user_code(transform) else result
    for sample in (result if isinstance(result, list) else [result]) if changed_keys else ():
        for key in changed_keys:
            if is_item(image := sample.get(key) if isinstance(sample, Mapping) else sample):
                mark_value_change(transform, image)
    return result


def _follow_affine(item: dict, key: Hashable, old: MetaTensor, new: MetaTensor) -> None:
    affine = affine_of(new.meta)
    is_stale = np.array_equal(affine_of(item[f"{key}_meta_dict"] or {}), affine_of(old.meta))  # type: ignore[arg-type]
    if affine is not None and is_stale and len(new.applied_operations) > len(old.applied_operations):
        update_meta_dicts(item, key, old.meta, affine)


def _join_intensity_entries(transform: Any, joined: MetaTensor, parts: list) -> None:
    joined.applied_operations = [_for_all_parts(entry, i, parts) for i, entry in enumerate(joined.applied_operations)]
    counts = [
        sum(entry.get("kind") == "intensity" for entry in image.applied_operations) if is_item(image) else 0
        for image in (joined, *parts)
    ]
    if max(counts) > counts[0]:  # another part has a step that the joined trace lacks
        mark_value_change(transform, joined)


def _for_all_parts(entry: dict, index: int, parts: list) -> dict:
    """An image that was joined from `parts` has the first one's trace, but each has its own intensity numbers."""
    if entry.get("kind") != "intensity":
        return entry
    own: list[list] = [part.applied_operations[index : index + 1] if is_item(part) else [] for part in parts]
    if not all(each and each[0].get("origin") == entry["origin"] for each in own):
        return entry | {"undoable": False}
    numbers = {
        name: tuple(x for part, (each,) in zip(parts, own) for x in np.resize(each[name], len(part)).tolist())
        for name in ("scale", "offset")
    }
    return entry | numbers | {"undoable": all(each["undoable"] for (each,) in own)}


def _with_own_traces(data: Any) -> Any:
    """Many of MONAI's transforms write into the trace of their input, which may be the caller's or a cache's."""
    if isinstance(data, dict):
        twin = copy.copy(data)
        twin.update({key: _with_own_traces(value) for key, value in data.items() if type(value) is MetaTensor})
        return twin
    if type(data) is not MetaTensor or data.pending_operations:
        return data
    return with_entries(data, list(data.applied_operations))
