"""`monai-inv apply` on one scan: configs, keys, labels, and what it refuses."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import monai.transforms as mt
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from filelock import FileLock

import monai_inv as mi
from tests.commands import PIPELINE, SHAPE, blocks, configure, fail, load, run, save, succeed, visible_files

EXAMPLES = sorted((Path(__file__).parents[1] / "data" / "pipelines").iterdir())
APPLY = "apply pipeline.json ct.nii.gz --out pre"


def keyed(keys, steps=PIPELINE):
    return [{**step, "_target_": step["_target_"] + "d", "keys": keys} for step in steps]


def loader(keys="image", **options):
    return {"_target_": "LoadImaged", "keys": keys, "ensure_channel_first": True, **options}


@pytest.fixture(autouse=True)
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("ct.nii.gz")


def assert_preprocessed(path="pre/ct.nii.gz"):
    steps = [mt.Orientation("RAS"), mt.Spacing((0.7, 0.9, 1.1)), mt.BorderPad([1, 2, 0, 3, 1, 0])]
    expected = mt.Compose([mt.LoadImage(ensure_channel_first=True), *steps])("ct.nii.gz")
    np.testing.assert_allclose(load(path), expected[0], atol=1e-5)
    np.testing.assert_allclose(nib.load(path).affine, expected.affine, atol=1e-5)


FORMS = {
    "arrays": PIPELINE,
    "arrays with a loader": [{"_target_": "LoadImage"}, {"_target_": "EnsureChannelFirst"}, *PIPELINE],
    "arrays that add the channel": [{"_target_": "EnsureChannelFirst"}, *PIPELINE],
    "keys": keyed("image"),
    "another key": [loader("img"), *keyed("img")],
    "an absent label": [loader(["label", "image"]), *keyed(["label", "image"]), *keyed("label")],
    "a Compose": {"_target_": "Compose", "transforms": PIPELINE},
    "a bundle": {"net": {"_target_": "Unknown"}, "steps": [loader(), *keyed("image")], "preprocessing": "@steps"},
    "a disabled step": [*PIPELINE, {"_target_": "Flip", "_disabled_": True}],
    "MONAI's classes": [{**step, "_target_": "monai.transforms." + step["_target_"]} for step in PIPELINE],
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_config_gives_monais_result_and_a_trace(form):
    configure(FORMS[form])
    assert succeed(APPLY) == "pre: 1 done, 0 up to date, 0 failed\n"
    assert visible_files("pre") == ["ct.nii.gz", "ct.trace.json"]
    assert_preprocessed()
    trace = mi.Trace.from_json(Path("pre/ct.trace.json").read_bytes())
    assert (trace.source.shape, trace.grid.shape) == (SHAPE, load("pre/ct.nii.gz").shape)
    assert all(step.origin for step in trace) == (form != "MONAI's classes")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["p.YML", "p.JSON"])
def test_configs_as_editors_save_them(name, encoding):
    text = """# für Zoë
- {_target_: Orientation, axcodes: RAS}
- <<: {_target_: Spacing}
  pixdim: [7e-1, 0.9, 1.1]
- {_target_: BorderPad, spatial_border: [1, 2, 0, 3, 1, 0]}
"""
    text = json.dumps(PIPELINE, indent="\t") if name == "p.JSON" else text
    Path(name).write_text(text, encoding, newline="\r\n")
    succeed(f"apply {name} ct.nii.gz --out pre")
    assert_preprocessed()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_example_pipelines(example):
    succeed(f"apply '{example}' ct.nii.gz --out pre")
    succeed("invert pre --traces pre --out back")
    assert load("back/ct.nii.gz").shape == SHAPE
    assert "Spacing" in succeed("show pre/ct.trace.json")


def test_a_saver_in_the_pipeline_runs_as_written():
    configure([loader(), *keyed("image"), {"_target_": "SaveImaged", "keys": "image", "output_dir": "own"}])
    succeed(APPLY)
    assert_preprocessed()
    assert_preprocessed("own/ct/ct_trans.nii.gz")


@pytest.mark.parametrize("head", [[], [loader(["image", "seg"])]], ids=["no loader", "loader"])
def test_a_label_goes_through_with_its_scan(head):
    steps = keyed(["image", "seg"])
    steps[1]["mode"] = ["bilinear", "nearest"]
    configure(head + steps)
    save("mask.nii.gz", blocks())
    succeed(f"{APPLY} --label mask.nii.gz --label-key seg")
    assert_preprocessed()
    succeed("invert pre/labels --traces pre --out back")
    np.testing.assert_array_equal(load("back/ct.nii.gz"), blocks(), strict=True)


def test_a_label_that_ends_elsewhere_is_an_error():
    configure([*keyed(["image", "label"]), {"_target_": "Flipd", "keys": "image"}])
    save("mask.nii.gz", blocks())
    assert "each spatial transform has both keys" in fail(f"{APPLY} --label mask.nii.gz")
    assert visible_files("pre") == []


def test_classes_are_never_blended_but_a_mask_may_be():
    configure(keyed(["image", "label"]))
    save("mask.nii.gz", blocks())
    assert "mode: [bilinear, nearest]" in fail(f"{APPLY} --label mask.nii.gz")
    assert visible_files("pre") == []
    save("mask.nii.gz", (blocks() > 7).astype(np.uint8))
    succeed(f"{APPLY} --label mask.nii.gz")
    soft = load("pre/labels/ct.nii.gz")
    assert soft.max() == pytest.approx(1) and ((soft > 0.1) & (soft < 0.9)).any()


def test_check_takes_a_folder_of_one_scan():
    configure()
    assert "No faults found" in succeed("check pipeline.json .")
    save("mr.nii.gz")
    assert "takes one scan, but found 2" in fail("check pipeline.json .")


def test_other_formats_come_back_in_place():
    sitk.WriteImage(sitk.ReadImage("ct.nii.gz"), "ct.nrrd")
    configure([{"_target_": "Flip", "spatial_axis": 1}])
    succeed("apply pipeline.json ct.nrrd --out pre")
    sitk.WriteImage(sitk.ReadImage("pre/ct.nii.gz"), "pre/ct.nrrd")
    succeed("invert pre/ct.nrrd --traces pre --out back")
    np.testing.assert_array_equal(load("back/ct.nii.gz"), load("ct.nii.gz"))
    np.testing.assert_allclose(nib.load("back/ct.nii.gz").affine, nib.load("ct.nii.gz").affine, atol=1e-5)


BAD_CONFIGS = {
    "pipeline.json: ModuleNotFoundError: Cannot locate class or function path: 'Spaceing'": [{"_target_": "Spaceing"}],
    "unexpected keyword argument 'pixdims'": [{"_target_": "Spacing", "pixdim": 1, "pixdims": 2}],
    "with `preprocessing`": {"network": {}},
    "lists no transform": [],
    "transform 0 must be a callable": [{"target": "Spacing"}],
    "`@spacing` is not defined": [{"_target_": "Spacing", "pixdim": "@spacing"}],
    "no key 'imgae'": [*keyed("image"), *keyed(["imgae", "label"])],
    "`keys` is empty": keyed(None),
    "--label-key t2": [loader(["image", "t2"])],
    "`label` of transform `ConcatItemsd`": [
        *keyed("image"),
        {"_target_": "ConcatItemsd", "keys": ["image", "label"], "name": "image"},
    ],
    "ensure_channel_first: true": [loader(ensure_channel_first=False), {"_target_": "Flipd", "keys": "image"}],
    "lost its trace": [*PIPELINE, {"_target_": "ToNumpy"}],
    "not to the file's grid": [{"_target_": "LoadImage", "ensure_channel_first": True, "as_closest_canonical": True}],
    "makes 2 samples": [{"_target_": "RandSpatialCropSamples", "roi_size": 4, "num_samples": 2}],
    "cannot undo GridDistortion": [
        {"_target_": "monai.transforms.GridDistortion", "num_cells": 1, "distort_steps": [[1, 1]] * 3}
    ],
    "too large to be meant": [{"_target_": "Spacing", "pixdim": [0.001] * 3}],
    "ZeroDivisionError: division by zero. In transform 0 (Lambda)": [
        {"_target_": "Lambda", "func": "$lambda x: 1 / 0"}
    ],
}


@pytest.mark.parametrize("message", BAD_CONFIGS)
def test_a_bad_config_is_one_line_and_writes_nothing(message):
    configure(BAD_CONFIGS[message])
    assert message in fail(APPLY)
    assert visible_files("pre") == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.yaml", b"- _target_: Flip\n  _target_: Rotate90\n", "'_target_' is given twice"),
        ("p.json", b'[{"_target_": "Flip", "_target_": "Rotate90"}]', "'_target_' is given twice"),
        ("p.yaml", b"- _target_: Flip\n\tspatial_axis: 0\n", "line 2"),
        ("p.json", b'[{"_target_": "Flip"},]', "line 1"),
        ("p.yaml", b"# f\xfcr\n", "UTF-8"),
        ("p.yaml", b"", "expected a list"),
    ],
)
def test_an_unreadable_config_is_named(name, content, message):
    Path(name).write_bytes(content)
    error = fail(f"apply {name} ct.nii.gz --out pre")
    assert f"cannot read {name}" in error and message in error


def test_check_fails_on_a_fault():
    steps = [loader(["image", "label"]), *keyed(["image", "label"])]
    configure(steps)
    save("mask.nii.gz", blocks())
    assert "Spacingd" in succeed("check pipeline.json ct.nii.gz")
    code, report, _ = run("check pipeline.json ct.nii.gz --label mask.nii.gz")
    assert code == 1 and "nearest" in report  # the label is interpolated linearly
    steps[2]["mode"] = ["bilinear", "nearest"]
    configure(steps)
    succeed("check pipeline.json ct.nii.gz --label mask.nii.gz")


def test_wrong_usage():
    configure(keyed("image"))
    assert "Missing option '--out'" in fail("apply pipeline.json ct.nii.gz", code=2)
    assert "'lost.nii' does not exist" in fail("apply pipeline.json lost.nii --out pre", code=2)
    assert "--key must be one of its keys, ['image']" in fail(f"{APPLY} --key img")
    assert "--label needs the key 'label'" in fail(f"{APPLY} --label ct.nii.gz")
    assert "cannot read pipeline.json: this JSON is not a trace" in fail("show pipeline.json")
    assert run("").code == 2 and "invert" in run("").err
    assert mi.__version__ in succeed("--version")
    assert "--traces" in succeed("invert --help")


@pytest.mark.parametrize(
    ("is_mask", "before", "after", "is_refused"),
    [
        (False, [], [{"_target_": "EnsureTyped", "dtype": "$torch.uint8"}], True),
        (
            False,
            [{"_target_": "MapLabelValued", "orig_labels": [7], "target_labels": [1]}],
            [{"_target_": "CastToTyped", "dtype": "$torch.int16"}],
            True,
        ),
        (False, [], [{"_target_": "AsDiscreted", "rounding": "torchrounding"}], True),
        (False, [{"_target_": "AsDiscreted", "to_onehot": 22}], [{"_target_": "AsDiscreted", "argmax": True}], False),
        (False, [], [{"_target_": "AsDiscreted", "to_onehot": 22}], True),
        (True, [], [{"_target_": "EnsureTyped", "dtype": "$torch.uint8"}], True),
        (True, [], [{"_target_": "AsDiscreted", "threshold": 0.5}], False),
    ],
    ids=["cast", "mapped and cast", "rounded", "one-hot", "one-hot too late", "truncated mask", "thresholded mask"],
)
def test_blended_labels_are_seen_behind_a_cast(is_mask, before, after, is_refused):
    steps = [{**step, "keys": "label"} for step in (*before, *after)]
    configure([*steps[: len(before)], *keyed(["image", "label"]), *steps[len(before) :]])
    save("mask.nii.gz", np.minimum(blocks(), 1) if is_mask else blocks())
    finished = run(f"{APPLY} --label mask.nii.gz")
    assert (finished.code, "interpolates its label" in finished.err) == (is_refused, is_refused)


def test_a_second_run_waits_for_the_one_that_holds_the_output_directory():
    configure()
    Path("pre/.monai-inv").mkdir(parents=True)
    with FileLock("pre/.monai-inv/lock") as lock, ThreadPoolExecutor(1) as pool:
        second_run = pool.submit(run, APPLY)
        with pytest.raises(TimeoutError):
            second_run.result(timeout=1)
        files_while_locked = visible_files("pre")
        lock.release()
    assert files_while_locked == [] and "Waiting for another run" in second_run.result().err
    assert_preprocessed()
