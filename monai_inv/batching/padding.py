"""Collation of items with unequal spatial shapes."""

import copy
from collections.abc import Sequence
from typing import Any

import monai.transforms
import torch
from monai.data import MetaTensor

from monai_inv.batching.collate import collate_items, differ_only_in_space, refuse_unequal
from monai_inv.convert import map_items
from monai_inv.errors import MonaiInvError
from monai_inv.tensors import unwrap
from monai_inv.trace.trace import entries_of
from monai_inv.transforms import SpatialPad


class CollatePad(SpatialPad):
    """A name of its own in the trace tells this padding from that of the pipeline."""


class PadListDataCollate(monai.transforms.PadListDataCollate):
    """A collate function that first pads images to the largest shape in the batch, and records that in their traces.

    `method`, `mode` and `kwargs` are those of `SpatialPad`. The items themselves are not changed.
    """

    def __init__(self, method: str = "symmetric", mode: str = "constant", **kwargs: Any) -> None:
        if isinstance(method, list):
            raise MonaiInvError("`collate_fn` must be an instance, PadListDataCollate(), but the class was given.")
        super().__init__(method, mode, **kwargs)
        CollatePad(2, method, mode, **kwargs)(torch.zeros(1, 2, 2))  # refuses bad arguments before any uneven batch

    def __call__(self, batch: Any) -> Any:
        return pad_list_data_collate(batch, self.method, self.mode, **self.kwargs)

    @staticmethod
    def inverse(data: Any) -> Any:
        """Remove this padding alone from one decollated item. `invert`, `Invertd` and our `Compose` do not need it."""
        if not isinstance(data, MetaTensor):
            return map_items(PadListDataCollate.inverse, data)
        entries = entries_of(data)
        if not entries or entries[-1].text("class") != CollatePad.__name__:
            return data
        return CollatePad(1).with_options(origin=entries[-1].text("origin")).inverse(data)


def pad_list_data_collate(batch: Sequence, method: str = "symmetric", mode: str = "constant", **kwargs: Any) -> Any:
    """`PadListDataCollate` as a function."""

    def pad(images: Sequence[torch.Tensor]) -> list:
        if not differ_only_in_space(images):
            refuse_unequal(images)
        largest = [max(sizes) for sizes in zip(*(unwrap(image).shape[1:] for image in images))]
        return list(map(CollatePad(largest, method, mode, **kwargs), images))

    collated = collate_items(batch, pad)
    for key, images in collated.items() if isinstance(collated, dict) else ():
        meta = collated.get(f"{key}_meta_dict")
        if isinstance(images, MetaTensor) and "original_affine" in images.meta and isinstance(meta, dict):
            meta["affine"] = copy.deepcopy(images.meta["affine"])  # which the padding has moved
    return collated
