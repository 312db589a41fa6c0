"""Many cases: names, reruns, failures, workers, kills and ranks."""

import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from monai_inv.cli.finding import find_scans
from monai_inv.io.paths import files_of
from tests.commands import PIPELINE, blocks, configure, fail, load, run, save, succeed, visible_files

APPLY = "apply pipeline.json scans --out pre"
NAMES = ["a/ct", "b/ct", "mr"]
OUTPUTS = [name + suffix for name in NAMES for suffix in (".nii.gz", ".trace.json")]


@pytest.fixture(autouse=True)
def cohort(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    configure()
    for seed, name in enumerate(NAMES):
        save(f"scans/{name}.nii.gz", seed=seed)


def test_a_folder_keeps_its_layout_there_and_back():
    for litter in ("scans/._mr.nii.gz", "scans/mr.json"):
        Path(litter).write_text("not a scan")
    os.symlink("..", "scans/a/up")
    succeed("apply pipeline.json scans scans/mr.nii.gz --out scans/pre")
    assert visible_files("scans/pre") == OUTPUTS
    assert "0 done, 3 up to date" in succeed("apply pipeline.json scans --out scans/pre")
    succeed("invert scans/pre --traces scans/pre --out back")
    assert visible_files("back") == OUTPUTS[::2]


def test_scans_of_several_files():
    Path("other/series").mkdir(parents=True)
    for name in ("series/1.dcm", "series/2.DCM", "head.mhd", "head.raw", "head2.raw"):
        Path("other", name).touch()
    found = {name: [file.name for file in files_of(path)] for name, path in find_scans([Path("other")], None).items()}
    assert found == {"head": ["head.mhd", "head.raw"], "series": ["1.dcm", "2.DCM"]}


def test_clashing_names_are_refused_or_kept_apart():
    both = "apply pipeline.json scans/a/ct.nii.gz scans/b/ct.nii.gz --out pre"
    assert f"--root {Path('scans').absolute()}" in fail(both)
    assert "not inside" in fail(f"{both} --root scans/a")
    succeed(f"{both} --root scans")
    assert visible_files("pre") == OUTPUTS[:4]
    save("scans/MR.nii")
    assert "would both be named" in fail(APPLY)


def test_a_later_run_does_not_replace_the_result_for_another_input():
    succeed("apply pipeline.json scans/a --out pre")
    first = load("pre/ct.nii.gz")
    assert "the result for another input" in fail("apply pipeline.json scans/b --out pre")
    np.testing.assert_array_equal(load("pre/ct.nii.gz"), first)
    succeed("apply pipeline.json scans/b --out pre --overwrite")
    assert not np.array_equal(load("pre/ct.nii.gz"), first)


def test_inputs_and_edited_results_are_safe():
    assert "is an input" in fail("apply pipeline.json scans --out scans --overwrite")
    succeed(APPLY)
    edit = save("pre/mr.nii.gz", blocks())
    assert "has been changed since it was written" in fail(APPLY)
    np.testing.assert_array_equal(load("pre/mr.nii.gz"), edit)


def test_a_rerun_redoes_exactly_what_changed():
    assert "3 done, 0 up to date" in succeed(APPLY)
    assert "0 done, 3 up to date" in succeed(f"{APPLY} --workers 2")
    shutil.move("scans", "moved")
    assert "0 done, 3 up to date" in succeed("apply pipeline.json moved --out pre")
    shutil.move("moved", "scans")
    os.remove("pre/mr.trace.json")
    assert "1 done, 2 up to date" in succeed(APPLY)
    assert "3 done" in succeed(f"{APPLY} --seed 1")
    configure([*PIPELINE[:2], {"_target_": "BorderPad", "spatial_border": 1}])
    assert "3 done" in succeed(f"{APPLY} --seed 1")
    assert "3 done" in succeed(f"{APPLY} --seed 1 --overwrite")


def test_a_rerun_sees_a_change_that_keeps_size_and_time():
    save("plain.nii")
    succeed("apply pipeline.json plain.nii --out pre")
    before = os.stat("plain.nii")
    save("plain.nii", seed=1)
    os.utime("plain.nii", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "1 done" in succeed("apply pipeline.json plain.nii --out pre")


def test_a_rerun_sees_what_an_expression_gives(monkeypatch):
    scaling = {"_target_": "Lambda", "func": "$lambda x, factor=float(os.environ['FACTOR']): x * factor"}
    configure({"imports": ["$import os"], "preprocessing": [scaling]})
    for factor, done in (("2", 3), ("2", 0), ("3", 3)):
        monkeypatch.setenv("FACTOR", factor)
        assert f"{done} done" in succeed(APPLY)


def test_a_rerun_of_invert_sees_a_new_trace():
    invert = "invert scans --traces pre --out back --ignore-affine"
    for axis, done in ((0, 3), (0, 0), (1, 3)):
        configure([{"_target_": "Flip", "spatial_axis": axis}])
        succeed(APPLY)
        assert f"{done} done" in succeed(invert)
        np.testing.assert_array_equal(load("back/mr.nii.gz"), np.flip(load("scans/mr.nii.gz"), axis))


def test_labels_are_matched_by_name_and_never_left_stale():
    configure([{"_target_": "Flipd", "keys": ["image", "label"]}])
    for name in NAMES[:2]:
        save(f"scans/masks/{name}.nii", blocks())
    assert "--label holds no file named 'mr'" in fail(f"{APPLY} --label scans/masks")
    np.testing.assert_array_equal(load("pre/labels/b/ct.nii.gz"), np.flip(blocks()))
    shutil.rmtree("scans/masks")
    succeed(APPLY)
    assert visible_files("pre") == OUTPUTS


def test_failed_cases_are_listed_last_and_tried_again():
    whole = Path("scans/a/ct.nii.gz").read_bytes()
    Path("scans/a/ct.nii.gz").write_bytes(whole[:-100])
    code, out, err = run(APPLY)
    assert (code, out) == (1, "pre: 2 done, 0 up to date, 1 failed\n")
    assert err.startswith("failed: scans/a/ct.nii.gz: ") and "truncated" in err
    assert visible_files("pre") == OUTPUTS[2:]
    Path("scans/a/ct.nii.gz").write_bytes(whole)
    assert "1 done, 2 up to date" in succeed(APPLY)


def test_random_draws_depend_on_the_name_and_seed_but_not_on_workers():
    configure([{"_target_": "RandSpatialCrop", "roi_size": [3, 3, 3]}])
    for out, options in (("one", ""), ("three", "--workers 3"), ("reseeded", "--seed 1")):
        succeed(f"apply pipeline.json scans --out {out} {options}")

    def corners(out):
        return [Path(out, f"{name}.nii.gz").read_bytes() for name in NAMES]

    assert corners("one") == corners("three") != corners("reseeded")


def run_until_killed(syncs):
    fsync, remaining = os.fsync, iter(range(syncs))
    os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if next(remaining, None) is None else fsync(file)
    run(APPLY)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("syncs", [3, 4, 5], ids=["in the image", "in the trace", "in the receipt"])
def test_a_kill_leaves_no_partial_result_and_a_rerun_finishes(syncs):
    succeed("apply pipeline.json scans --out whole")
    process = multiprocessing.get_context("fork").Process(target=run_until_killed, args=(syncs,))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert visible_files("pre") == OUTPUTS[:2]
    assert "2 done, 1 up to date" in succeed(APPLY)
    assert sorted(os.listdir("pre/.monai-inv")) == sorted(os.listdir("whole/.monai-inv"))
    assert all(Path("pre", name).read_bytes() == Path("whole", name).read_bytes() for name in OUTPUTS)


def test_two_ranks_share_the_cases_and_a_failure_stops_neither():
    # Rank 0 gets the broken case, and is done long before the other.
    Path("scans/a/ct.nii.gz").write_bytes(b"broken")
    os.remove("scans/mr.nii.gz")
    slow = "$lambda x: time.sleep(1) or x * 0 + int(os.environ.get('RANK', -1))"
    configure({"imports": ["$import os", "$import time"], "preprocessing": [{"_target_": "Lambda", "func": slow}]})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    search_path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    finished = subprocess.run(
        [sys.executable, *f"{torchrun} -m monai_inv {APPLY}".split()],
        env={**os.environ, "PYTHONPATH": search_path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (finished.returncode, finished.stdout) == (1, "pre: 1 done, 0 up to date, 1 failed\n"), finished.stderr
    assert finished.stderr.count("failed: scans/a/ct.nii.gz") == 1
    assert (load("pre/b/ct.nii.gz") == 1).all()
    assert "1 up to date" in run(APPLY).out  # another process gives the pipeline the same fingerprint
