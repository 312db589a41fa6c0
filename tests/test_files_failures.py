"""A full disk, Ctrl-C or a kill during a save leaves no partial result, and the earlier result as it was."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from isal import igzip_threaded
from monai.data import MetaTensor

import monai_inv as mi
from tests.commands import configure, fail, load, run, save, succeed, visible_files
from tests.test_files_formats import needs_itk

resource = pytest.importorskip("resource")
EXTENSIONS = [
    *(".nii", ".nii.gz", ".mgz", ".png", ".tif", ".bmp", ".jpg"),
    *(pytest.param(extension, marks=needs_itk) for extension in (".nrrd", ".mha", ".mhd", ".dcm")),
]
APPLY = "apply pipeline.json scans --out pre"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def room_for(size):
    """The system refuses to grow any file past `size` bytes, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def press_ctrl_c(*_):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def snapshot(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def save_noise(extension, seed):
    noise = np.random.default_rng(seed).integers(0, 256, (1, 90, 100), np.uint8)
    mi.SaveImage(output_ext=extension, print_log=False)(MetaTensor(torch.from_numpy(noise)), filename="a")


@pytest.mark.parametrize("size", [0, 4096, -1])
@pytest.mark.parametrize("extension", EXTENSIONS)
def test_a_full_disk_keeps_the_old_file(extension, size):
    save_noise(extension, seed=1)
    size %= max(map(len, snapshot().values()))  # -1 is one byte too few
    save_noise(extension, seed=0)
    before = snapshot()
    with pytest.raises(mi.MonaiInvError, match=rf"cannot write a{extension}: .*disk"), room_for(size):
        save_noise(extension, seed=1)
    assert snapshot() == before


def test_atomic_write_names_the_path_on_a_full_disk():
    with pytest.raises(OSError, match=r"too large: 'a\.json'"), room_for(3), mi.atomic_write("a.json") as file:
        file.write(b"[1, 2]")
    assert not snapshot()


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_ctrl_c_keeps_the_old_file(extension, monkeypatch):
    save_noise(extension, seed=0)
    before = snapshot()
    monkeypatch.setattr(os, "fsync", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        save_noise(extension, seed=1)
    assert snapshot() == before


def test_ctrl_c_stops_the_threads_that_compress(monkeypatch):
    threads = set(threading.enumerate())
    monkeypatch.setattr(igzip_threaded._ThreadedGzipWriter, "write", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        mi.write_nifti("a.nii.gz", np.ones((1, 128, 128, 128), np.uint8), np.eye(4))
    assert not snapshot() and set(threading.enumerate()) <= threads


def test_a_killed_write_leaves_nothing_under_the_name():
    script = (
        "import os, runpy, sys\n"
        "with runpy.run_path(sys.argv[1])['atomic_write']('a.nii') as file:\n"
        "    file.write(b'half'); file.flush(); os._exit(9)"
    )
    module = Path(mi.__file__).parent / "io" / "atomic.py"  # run alone, to spare the import of torch
    assert subprocess.run([sys.executable, "-c", script, module]).returncode == 9
    assert [path.suffix for path in snapshot()] == [".partial"]


@pytest.mark.parametrize(("size", "unwritten"), [(20, "pre/ct.nii.gz"), (600, "pre/ct.trace.json")])
def test_apply_on_a_full_disk_keeps_the_old_results(size, unwritten):
    save("scans/ct.nii.gz", np.zeros((2, 3, 4), np.uint8))
    configure([{"_target_": "Flip"}])
    succeed(APPLY)
    before = snapshot("pre")
    with room_for(size):
        error = fail(f"{APPLY} --overwrite")
    assert f"cannot write {unwritten}: File too large" in error and snapshot("pre") == before


def test_invert_on_a_full_disk_keeps_the_old_result():
    save("scans/ct.nii.gz")
    configure([{"_target_": "Flip"}])
    succeed(APPLY)
    succeed("invert pre --traces pre --out back")
    before = snapshot("back")
    with room_for(1000):
        error = fail("invert pre --traces pre --out back --overwrite")
    assert "cannot write back/ct.nii.gz: File too large" in error and snapshot("back") == before


def test_ctrl_c_finishes_the_running_case_and_starts_no_other(monkeypatch):
    scans = {name: save(f"scans/{name}.nii.gz", seed=seed) for seed, name in enumerate("abc")}
    configure([{"_target_": "Flip"}])
    cancelled, fsync, join = threading.Event(), os.fsync, threading.Thread.join

    def interrupt_once(file):
        if not cancelled.is_set():
            press_ctrl_c()
            assert cancelled.wait(60)
        fsync(file)

    def note_and_join(*args):
        if threading.current_thread() is threading.main_thread():  # it waits for the worker once it has cancelled
            cancelled.set()
        join(*args)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", interrupt_once)
        patch.setattr(threading.Thread, "join", note_and_join)
        code, _, error = run(APPLY)
    assert code == 130 and "interrupted" in error
    assert (
        visible_files("pre") == ["a.nii.gz", "a.trace.json"] and len(set(os.listdir("pre/.monai-inv")) - {"lock"}) == 1
    )
    np.testing.assert_array_equal(load("pre/a.nii.gz"), np.flip(scans["a"]))
    assert "2 done, 1 up to date" in succeed(APPLY)
