"""Batches, loaders, caches and bundles, all of which keep each item's trace."""

from monai.data import CacheDataset, Dataset

from monai_inv.batching.batch_inverse import BatchInverseTransform
from monai_inv.batching.bundles import use_in_bundles
from monai_inv.batching.collate import list_data_collate
from monai_inv.batching.decollate import Decollated, decollate_batch
from monai_inv.batching.loader import DataLoader
from monai_inv.batching.padding import PadListDataCollate, pad_list_data_collate
from monai_inv.batching.persistent import PersistentDataset

__all__ = [
    "BatchInverseTransform",
    "CacheDataset",
    "DataLoader",
    "Dataset",
    "Decollated",
    "PadListDataCollate",
    "PersistentDataset",
    "decollate_batch",
    "list_data_collate",
    "pad_list_data_collate",
    "use_in_bundles",
]
