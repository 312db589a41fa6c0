"""What a transform that is not ours takes from an image without a word: its affine, or its trace."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_inv.errors import GeometryError, MonaiInvError
from monai_inv.geometry import matrices
from monai_inv.tensors import affine_of, with_entries
from monai_inv.trace.operations import Foreign
from monai_inv.trace.trace import is_spatial
from monai_inv.transforms.callers import continues, is_item
from monai_inv.transforms.foreign import name_of
from monai_inv.transforms.keyed import Keyed
from monai_inv.transforms.volume import Volume

_ADVICE = (
    "It erased the trace, and with it the earlier steps. Move it further down the pipeline, or keep the MetaTensor."
)


class Losses:
    """For one call of a pipeline, by key (None for a bare image): the name of the transform that lost something."""

    def __init__(self) -> None:
        self.affines: dict[Hashable, tuple[str, MetaTensor]] = {}
        self.traces: dict[Hashable, tuple[str, list]] = {}
        self.deferred_entries: dict[Hashable, list[dict]] = {}

    def defer_entry(self, key: Hashable, entry: dict) -> None:
        """Keep an entry for a plain array until it has a trace."""
        self.deferred_entries.setdefault(key, []).append(entry)

    def observe(self, transform: Any, key: Hashable, old: MetaTensor, new: Any) -> None:
        if not isinstance(new, MetaTensor):
            self.affines[key] = (name_of(transform), old)
        elif continues(new.applied_operations, old.applied_operations[:1]) or _has_affine(new):
            return
        if (
            isinstance(new, (torch.Tensor, np.ndarray))
            and is_item(old)
            and any(map(is_spatial, old.applied_operations))
        ):
            self.traces[key] = (name_of(transform), old.applied_operations)

    def require_affines(self, transform: Any, data: Any) -> None:
        keyed = isinstance(transform, Keyed) and isinstance(data, Mapping)
        for key, (culprit, old) in (
            self.affines.items() if (transform.transform if keyed else transform).needs_affine else ()
        ):
            image = data.get(key) if keyed and key in transform.keys else data if key is None else None
            if isinstance(image, (MetaTensor, Volume)):  # wrapped again since, as by padding it
                if _has_affine(old) and not _has_affine(image):
                    raise MonaiInvError(
                        f"{culprit} dropped the affine of {key or 'the image'!r}, which {name_of(transform)} needs. "
                        "Move it further down the pipeline."
                    )
            elif isinstance(image, (torch.Tensor, np.ndarray)):
                raise MonaiInvError(
                    f"{culprit} made a plain {type(image).__name__} of {key or 'the image'!r}, without the affine that "
                    f"{name_of(transform)} needs. Move it further down the pipeline."
                )

    def marked(self, data: Any) -> Any:
        """`data`, in which a trace that has begun again says so: its inverse would otherwise stop halfway."""
        begun: set[Hashable] = set()

        def mark(key: Hashable, value: Any) -> Any:
            if type(value) is list:
                return [mark(key, item) for item in value]
            if key is None and isinstance(value, dict):
                names = self.traces.keys() | self.deferred_entries.keys()
                return value | {name: mark(name, value[name]) for name in names if name is not None and name in value}
            if not (key in self.traces or key in self.deferred_entries) or not (
                type(value) is Volume or is_item(value)
            ):
                return value
            begun.add(key)
            entries = value.entries if type(value) is Volume else value.applied_operations
            earlier = self.deferred_entries.get(key, [])
            if key in self.traces and not continues(entries, self.traces[key][1]):
                earlier = [Foreign(self.traces[key][0], "", tuple(value.shape[1:]) or (1,), _ADVICE).entry(), *earlier]
            if not earlier:
                return value
            entries = [*earlier, *entries]
            if type(value) is not Volume:
                return with_entries(value, entries)
            value.entries = entries
            return value

        data = mark(None, data)
        self.traces = {key: lost for key, lost in self.traces.items() if key not in begun}
        self.deferred_entries = {key: own for key, own in self.deferred_entries.items() if key not in begun}
        return data


def _has_affine(image: MetaTensor | Volume) -> bool:
    try:
        return Volume.of(image).has_affine
    except GeometryError:  # a batch, or data with no spatial axis
        return not matrices.is_identity(affine_of(image.meta))  # type: ignore[arg-type]
