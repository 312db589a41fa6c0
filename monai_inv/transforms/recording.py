"""The entries for what a transform that is not ours is seen to do to an image without recording it."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_inv.convert import ARRAYS, is_numeric
from monai_inv.errors import MonaiInvError
from monai_inv.geometry import Grid
from monai_inv.io.metadata import loaded_shape
from monai_inv.resample.runs import apply_steps
from monai_inv.tensors import affine_of, unwrap
from monai_inv.trace import Trace
from monai_inv.trace.fields import Fields
from monai_inv.trace.operations import Foreign, Intensity
from monai_inv.trace.trace import is_spatial
from monai_inv.transforms.callers import is_item
from monai_inv.transforms.foreign import has_own_inverse, is_opaque, leaves, name_of, runs_user_code, untraceable
from monai_inv.transforms.matching import acts_on
from monai_inv.transforms.observation import Snapshot, detects_motion

# Of MONAI's transforms, these change an image's values.
_INTENSITY_MODULES = tuple(
    f"monai.transforms.{name}" for name in ("intensity", "regularization", "signal", "smooth_field")
)
_REARRANGED = "It rearranged the voxels."
_INTENSITY_WRAPPERS = re.compile("TorchVision|TorchIO|CuCIM|ImageFilter|^Activations|^SobelGradients")


def take_snapshots(transform: Any, data: Any) -> dict[Hashable, Snapshot]:
    """Of each image that a user's code or one of MONAI's intensity transforms may change."""
    observers = [leaf for leaf in leaves(transform) if is_opaque(leaf) or _changes_intensity(leaf)]
    snapshots = {}
    for key, image in (data.items() if isinstance(data, Mapping) else [(None, data)]) if observers else ():
        is_plain = isinstance(image, ARRAYS) and not isinstance(image, MetaTensor) and is_numeric(image)
        if (is_plain or is_item(image)) and any(acts_on(leaf, key) for leaf in observers):
            voxels = _get_channel_first(image)
            if 2 <= voxels.ndim <= 4 and voxels.numel() and not (voxels.is_complex() or voxels.is_meta):
                snapshots[key] = Snapshot.take(voxels, affine_of(getattr(image, "meta", {})))
    return snapshots


def _changes_intensity(transform: Any) -> bool:
    kind = type(transform)
    return getattr(kind.__call__, "__module__", "").startswith(_INTENSITY_MODULES) or bool(
        _INTENSITY_WRAPPERS.search(kind.__name__)
    )


def _lacks_channel_axis(image: Any) -> bool:
    is_untransformed = isinstance(image, MetaTensor) and not any(map(is_spatial, image.applied_operations))
    return is_untransformed and unwrap(image).ndim <= 3 and unwrap(image).shape == loaded_shape(image.meta)


def _get_channel_first(image: Any) -> torch.Tensor:
    return unwrap(image)[None] if _lacks_channel_axis(image) else unwrap(image)


def _align_rank(snapshot: Snapshot, image: Any) -> torch.Tensor | None:
    """The voxels of `image` with the axes of `snapshot`, or None if they have another spatial shape."""
    voxels = unwrap(image)
    voxels = voxels[None] if voxels.ndim < snapshot.voxels.ndim else voxels
    is_comparable = voxels.shape[1:] == snapshot.voxels.shape[1:] and voxels.numel() and not voxels.is_complex()
    return voxels if is_comparable else None


def has_new_values(snapshot: Snapshot, image: Any) -> bool:
    voxels = _align_rank(snapshot, image) if is_numeric(image) else None
    return voxels is not None and not snapshot.has_same_values(voxels)


def record_motion(transform: Any, key: Hashable, old: Any, new: MetaTensor, snapshot: Snapshot | None) -> bool:
    """Write a foreign entry into `new` if its voxels moved unrecorded. True if only its values changed, unrecorded."""
    start = len(getattr(old, "applied_operations", ()))
    added = [entry for entry in new.applied_operations[start:] if entry.get("class") not in ("Lambda", "RandLambda")]
    if (foreign := untraceable(transform)) and (key is None or key in getattr(transform, "keys", ())):
        _insert_entry(new, len(new.applied_operations), foreign, old)
        return False
    if not added and (foreign := _find_reshaping(transform, old, new)):
        _insert_entry(new, start, foreign, old)
        return False
    if snapshot is None:
        return False
    if _changes_intensity(transform) and hasattr(transform, "_do_transform"):
        return transform._do_transform  # some write a few voxels in place, through NumPy
    has_user_code, has_recorded_values = runs_user_code(transform), False
    if added:
        intensity_count = sum(_changes_intensity(leaf) and acts_on(leaf, key) for leaf in leaves(transform))
        has_unrecorded_step = intensity_count > sum("div" in entry.get("extra_info", ()) for entry in added)
        if not has_user_code or (replayed := _replay_entries(snapshot, added, new)) is None:
            return has_unrecorded_step  # the voxels cannot be compared, so only the classes tell
        snapshot, has_recorded_values = replayed[0], replayed[1] and not has_unrecorded_step
    voxels = _align_rank(snapshot, new)
    if voxels is None or snapshot.has_same_values(voxels):
        return False
    # A function that updates the affine has recorded its motion there, and an array has no position to contradict.
    keeps_position = isinstance(old, MetaTensor) and (bool(added) or _has_affine(new, affine_of(old.meta)))
    if has_user_code and keeps_position and detects_motion.get() and snapshot.is_rearranged(voxels):
        _insert_entry(new, start, _create_foreign(transform, _REARRANGED), old)
        return False
    return not has_recorded_values


def _has_affine(image: MetaTensor, affine: np.ndarray | None) -> bool:
    return np.array_equal(affine_of(image.meta), affine)  # type: ignore[arg-type]


def _replay_entries(snapshot: Snapshot, entries: list, image: MetaTensor) -> tuple[Snapshot, bool] | None:
    """What the entries that a call wrote make of `snapshot`, and whether they change values. None if they resample."""
    try:
        grid = Grid(unwrap(image).shape[1:], affine_of(image.meta))
        trace = Trace.read(list(map(Fields, entries)), grid, image.meta)
        steps = trace.steps
    except MonaiInvError:
        return None
    if trace.source.shape != snapshot.voxels.shape[1:] or not all(step.index_map for step in steps):
        return None
    replayed = Snapshot.take(apply_steps(snapshot.voxels, steps)) if steps else snapshot
    return replayed, any(isinstance(operation, Intensity) for operation in trace)


def record_motion_of_new_key(transform: Any, image: MetaTensor, snapshots: dict[Hashable, Snapshot]) -> None:
    """A new image may have its affine and trace from any image of its shape."""
    voxels = unwrap(image)
    sources = [each for each in snapshots.values() if each.voxels.shape == voxels.shape and not voxels.is_complex()]
    if not (sources and runs_user_code(transform) and detects_motion.get()):
        return
    if (
        any(_has_affine(image, each.affine) for each in sources)
        and not any(each.has_same_values(voxels) for each in sources)
        and any(each.is_rearranged(voxels) for each in sources)
    ):
        _insert_entry(image, len(image.applied_operations), _create_foreign(transform, _REARRANGED), image)


def _find_reshaping(transform: Any, old: Any, new: MetaTensor) -> Foreign | None:
    before, after = unwrap(old).shape, unwrap(new).shape
    if before[1:] == after[1:]:
        return None
    # Before anything has been resampled, a channel axis may still be added, dropped or moved into place.
    is_channel_change = len(before) != len(after) or (
        sorted(before) == sorted(after) and before[0] != after[0] and not _lacks_channel_axis(old)
    )
    if is_channel_change and not any(map(is_spatial, getattr(old, "applied_operations", []))):
        return None
    return _create_foreign(transform, f"It turned shape {tuple(before[1:])} into {tuple(after[1:])}.")


def _insert_entry(image: MetaTensor, index: int, foreign: Foreign, source: Any) -> None:
    """A `Lambda`'s own entry stays last, where its inverse expects it."""
    entry = foreign._replace(shape=tuple(source.shape[1:]) or (1,)).entry()
    image.applied_operations = [*image.applied_operations[:index], entry, *image.applied_operations[index:]]


def _create_foreign(transform: Any, observation: str) -> Foreign:
    fix = "Use a transform of monai_inv for that."
    if any(map(has_own_inverse, leaves(transform))):
        fix = "Use Invertd or Compose.inverse with the pipeline that holds it, which call its inverse."
    return Foreign(name_of(transform), "", (1,), f"{observation} {fix}")


def create_value_marker(transform: Any, image: Any) -> dict:
    return Intensity(name_of(transform), "", tuple(image.shape[1:]) or (1,), (1.0,), (0.0,), undoable=False).entry()


def mark_value_change(transform: Any, image: MetaTensor) -> None:
    image.applied_operations = [*image.applied_operations, create_value_marker(transform, unwrap(image))]
