"""A fault in the disk cache of kernels costs a recompilation, never a result."""

import errno
from pathlib import Path

import numba
import numpy as np
import pytest

from monai_inv.resample.cpu.jit import kernel


def double_first(array):
    return 2 * array[0]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def run_and_count_hits():
    """With a new dispatcher, as a new process has."""
    dispatcher = kernel(double_first)
    assert [dispatcher(np.array([3], dtype)) for dtype in (np.float32, np.int32)] == [6, 6]
    return sum(dispatcher.stats.cache_hits.values())


def test_each_signature_is_one_file_that_later_dispatchers_load(cache_directory):
    assert [run_and_count_hits(), run_and_count_hits()] == [0, 2]
    assert len([path for path in cache_directory.rglob("*") if path.is_file()]) == 2


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda own, other: b"",
        lambda own, other: own[: len(own) // 2],
        lambda own, other: own[:-900] + bytes([own[-900] ^ 1]) + own[-899:],
        lambda own, other: other,
    ],
    ids=["empty", "truncated", "bit flip", "other signature"],
)
def test_a_corrupt_entry_is_compiled_again_and_replaced(corrupt, cache_directory):
    run_and_count_hits()
    first, second = cache_directory.rglob("*.nbc")
    first.write_bytes(corrupt(first.read_bytes(), second.read_bytes()))
    assert [run_and_count_hits(), run_and_count_hits()] == [1, 2]


def test_a_full_disk_leaves_no_file(cache_directory, monkeypatch):
    def fail_write(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail_write)
    assert run_and_count_hits() == 0
    assert not [path for path in cache_directory.rglob("*") if path.is_file()]
