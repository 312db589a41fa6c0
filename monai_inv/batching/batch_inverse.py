"""The inverse of a pipeline on a whole batch."""

from collections.abc import Callable
from typing import Any

from monai.data.utils import no_collation
from monai.transforms import Transform

from monai_inv.batching.collate import list_data_collate
from monai_inv.batching.decollate import decollate_batch
from monai_inv.batching.padding import PadListDataCollate
from monai_inv.errors import MonaiInvError
from monai_inv.transforms import Compose
from monai_inv.transforms.inverting import require_pipeline


class BatchInverseTransform(Transform):
    """Decollate a batch and undo `transform` on each item, together with any padding from the collate function.

    Args:
        transform: the pipeline that made the items.
        loader: not needed, since the traces say how the batch was made.
        collate_fn: joins the inverted items; None means `list_data_collate`. By default they stay in a list.
        num_workers: not needed, since resampling already uses all of torch's threads.
        detach: as in `decollate_batch`.
        pad_batch: `pad` of `decollate_batch`.
        fill_value: as in `decollate_batch`.
    """

    def __init__(
        self,
        transform: Callable,
        loader: Any = None,
        collate_fn: Callable | None = no_collation,
        num_workers: int | None = 0,
        detach: bool = True,
        pad_batch: bool = True,
        fill_value: Any = None,
    ) -> None:
        if not isinstance(transform, (list, tuple)):
            require_pipeline(transform)
        self.transform = transform if isinstance(transform, Compose) else Compose(transform)
        self.collate_fn = collate_fn or list_data_collate
        self.detach = detach
        self.pad_batch = pad_batch
        self.fill_value = fill_value

    def __call__(self, data: Any) -> Any:
        items = decollate_batch(data, self.detach, self.pad_batch, self.fill_value)
        if not isinstance(items, list):
            raise MonaiInvError(f"expected a collated batch, got a {type(data).__name__} with no batch axis.")
        # Padding remains only on the keys that the pipeline did not touch.
        return self.collate_fn([PadListDataCollate.inverse(self.transform.inverse(item)) for item in items])
