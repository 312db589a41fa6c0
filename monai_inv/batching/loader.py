"""A DataLoader that keeps traces, and whose random transforms never repeat their draws by accident."""

from collections.abc import Callable
from functools import partial
from typing import Any

import monai.data
import numpy as np
import torch
from monai.data.utils import set_rnd
from monai.transforms import Randomizable
from monai.utils import MAX_SEED
from torch.utils.data import ConcatDataset, Dataset, get_worker_info

from monai_inv.batching.collate import list_data_collate
from monai_inv.batching.workers import create_worker_context
from monai_inv.transforms.random_state import find_random_transforms, reseed_transforms


class DataLoader(monai.data.DataLoader):
    """torch's DataLoader, with `list_data_collate` as its default and with the dataset's random transforms seeded.

    Seeds are drawn from `generator`, or else from torch's global generator: once here with no workers, and otherwise
    whenever a worker starts, before your own `worker_init_fn` runs. `kwargs` are torch's.
    """

    multiprocessing_context: Any

    def __init__(self, dataset: Dataset, num_workers: int = 0, **kwargs: Any) -> None:
        if num_workers == 0:
            _seed_all(dataset, int(torch.randint(1 << 62, (), generator=kwargs.get("generator"))))
        if kwargs.get("collate_fn") is None:
            unbatched = kwargs.get("batch_size", 1) is None and kwargs.get("batch_sampler") is None
            kwargs["collate_fn"] = _collate_if_several if unbatched else list_data_collate
        kwargs["worker_init_fn"] = partial(_start_worker, kwargs.get("worker_init_fn"), monai.data.get_track_meta())
        # MONAI's constructor would rewind the generator, so that every new loader repeats the same draws.
        torch.utils.data.DataLoader.__init__(self, dataset, num_workers=num_workers, **kwargs)
        if num_workers:
            self.multiprocessing_context = create_worker_context(self.multiprocessing_context)


def _collate_if_several(item: Any) -> Any:
    return list_data_collate(item) if isinstance(item, list) else item


def _start_worker(user_init: Callable[[int], None] | None, track_meta: bool, worker_id: int) -> None:
    monai.data.set_track_meta(track_meta)  # a spawned process starts with the default
    worker: Any = get_worker_info()
    Randomizable.R.seed(worker.seed % MAX_SEED)  # shared by the transforms that a function builds in each call
    _seed_all(worker.dataset, worker.seed)
    if user_init is not None:
        user_init(worker_id)


def _seed_all(dataset: Dataset, seed: int) -> None:
    """Seed as MONAI does, and then every random transform that this did not reach."""
    members = dataset.data if isinstance(dataset, monai.data.ZipDataset) else []  # which must draw alike
    groups = [
        [(each, each.R) for each in find_random_transforms(root, follows_code=True)] for root in (*members, dataset)
    ]
    _seed(dataset, seed)
    for group in groups:
        reseed_transforms(group, np.random.RandomState([seed % MAX_SEED, 1]))  # unlike any generator that has `seed`


def _seed(dataset: Dataset, seed: int) -> None:
    set_rnd(dataset, seed)
    _seed_what_monai_misses(dataset, seed)


def _seed_what_monai_misses(dataset: Dataset, seed: int) -> None:
    if isinstance(dataset, ConcatDataset):  # `set_rnd` gives a list's members one seed, which only suits ZipDataset
        for member, own in zip(dataset.datasets, np.random.SeedSequence(seed).generate_state(len(dataset.datasets))):
            _seed(member, int(own))
        return
    attributes = getattr(dataset, "__dict__", {})
    if isinstance(dataset, Randomizable):  # `set_rnd` stops at one that shuffles itself, as SmartCacheDataset does
        set_rnd(list(attributes.values()), seed)
    wrapped = attributes.get("dataset", attributes.get("data"))
    for inner in wrapped if isinstance(wrapped, (list, tuple)) else [wrapped]:
        if isinstance(inner, Dataset):
            _seed_what_monai_misses(inner, seed)
