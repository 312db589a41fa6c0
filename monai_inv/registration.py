"""Every change that importing the package makes to torch and MONAI."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import monai.data.utils
import torch
from monai.bundle import ComponentLocator
from monai.data import MetaTensor
from torch.utils.data._utils import collate, worker

from monai_inv.batching.bundles import locate_component
from monai_inv.batching.collate import collate_meta_tensors
from monai_inv.batching.columns import PerItem
from monai_inv.batching.decollate import BatchMeta, reduce_batch_meta
from monai_inv.batching.indexing import JOINING_FUNCTIONS, REORDERING_FUNCTIONS, mark_borrowed_affine, reorder_traces
from monai_inv.batching.workers import WorkerEntryPoint

_inspect_container = monai.data.utils._non_zipping_check
_handle_batched = MetaTensor._handle_batched
_update_meta = MetaTensor.update_meta


def _inspect_batch_container(batch: Any, *args: Any, **kwargs: Any) -> tuple:
    """MONAI's `decollate_batch` transposes nested lists, unless the batch size that this returns is 0."""
    if type(batch) is PerItem:
        return 0, [], list(batch)
    if type(batch) is BatchMeta:
        return 0, [], batch.split()
    return _inspect_container(batch, *args, **kwargs)


def _update_batch_result(cls: type, result: MetaTensor, index: int, metas: Any, function: Any, *call: Any) -> Any:
    """MONAI's `_handle_batched` leaves the traces in their order when a tensor selects or reorders the items."""
    if function in REORDERING_FUNCTIONS and index == 0 and reorder_traces(result, function, *call):
        return result
    return _handle_batched(result, index, metas, function, *call)


def _update_results(results: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """MONAI's `update_meta` gives all of a stack the first image's affine, which must not count as each item's own."""
    results = _update_meta(results, function, args, kwargs)
    if function in JOINING_FUNCTIONS:
        mark_borrowed_affine(results[0], args, kwargs)
    return results


MetaTensor._handle_batched = classmethod(_update_batch_result)
MetaTensor.update_meta = staticmethod(_update_results)

# MONAI's `decollate_batch` runs in its engines, and behind every `batch[i]`.
monai.data.utils._non_zipping_check = _inspect_batch_container

# MONAI searches every loaded module whose name starts with "monai", and would warn about each class that we replace.
ComponentLocator.get_component_module_name = locate_component

# Without these two, torch's own DataLoader gives every item the trace and affine of the first.
collate.default_collate_fn_map.setdefault(MetaTensor, collate_meta_tensors)
worker._worker_loop = WorkerEntryPoint(worker._worker_loop)

ForkingPickler.register(BatchMeta, reduce_batch_meta)
torch.serialization.add_safe_globals([BatchMeta, PerItem])
