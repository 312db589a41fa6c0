"""Workers that inherit neither the parent's imports nor its memory."""

import subprocess
import sys

import monai
import pytest
import torch

import monai_inv as mi

# With `python -c`, as in a notebook, a worker has no main module to import.
WITHOUT_MAIN_MODULE = """
import multiprocessing, torch, monai_inv as mi
with multiprocessing.Pool(1) as pool:  # starts a fork server that lacks the package
    image = mi.EnsureType()(torch.ones(1, 8, 4, 4))
    items = [mi.SpatialCrop(roi_start=(start, 0, 0), roi_end=(start + 4, 4, 4))(image) for start in (0, 4)]
    loader = torch.utils.data.DataLoader(items, batch_size=2, num_workers=1, multiprocessing_context="forkserver")
    print(mi.invert(next(iter(loader))[1])[0, :, 0, 0].int().tolist(), pool.apply(abs, (-1,)))
"""


def test_torch_loader_keeps_each_trace_in_a_worker_that_has_no_reason_to_import_the_package():
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_MAIN_MODULE], text=True)
    assert output.strip() == "[0, 0, 0, 0, 1, 1, 1, 1] 1"


def get_importing_process_id(_):
    from monai_inv.resample.cpu.threads import _IMPORTING_PROCESS

    return _IMPORTING_PROCESS


def test_all_workers_of_all_epochs_share_one_import():
    dataset = mi.Dataset(range(2), get_importing_process_id)
    loader = mi.DataLoader(dataset, 2, multiprocessing_context="forkserver")
    assert len({int(process_id) for _ in range(2) for process_id in loader}) == 1


@pytest.mark.parametrize("length", [4, 256], ids=["copied", "shared"])
def test_a_cache_of_more_tensors_than_a_fork_server_accepts_file_descriptors(length):
    items = [torch.full((1, length, length), float(index)) for index in range(300)]
    dataset = mi.CacheDataset(items, mi.EnsureType(), progress=False)
    loader = mi.DataLoader(dataset, 1, batch_size=100, multiprocessing_context="forkserver")
    for _ in range(2):
        assert [value for batch in loader for value in batch[:, 0, -1, -1].tolist()] == list(range(300))


class CountingDataset(torch.utils.data.Dataset):
    def __init__(self):
        self.call_count = torch.zeros(1).share_memory_()

    def __len__(self):
        return 3

    def __getitem__(self, index):
        self.call_count += 1
        return index


def test_a_tensor_that_the_user_shares_stays_shared():
    dataset = CountingDataset()
    list(mi.DataLoader(dataset, 1, multiprocessing_context="forkserver"))
    assert dataset.call_count == 3


def test_a_running_smart_cache_serves_its_replacements():
    dataset = monai.data.SmartCacheDataset(list(range(8)), None, 0.5, cache_num=4, shuffle=False, progress=False)
    loader = mi.DataLoader(dataset, 1, batch_size=4, multiprocessing_context="forkserver")
    dataset.start()
    epochs = []
    for _ in range(2):
        epochs += [batch.tolist() for batch in loader]
        dataset.update_cache()
    dataset.shutdown()
    assert epochs == [[0, 1, 2, 3], [2, 3, 4, 5]]
