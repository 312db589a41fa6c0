"""`monai-inv invert`: predictions as other tools save them."""

import os
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from monai_inv.io.header import GEOMETRY_FIELDS
from tests.commands import PIPELINE, SHAPE, blocks, configure, fail, load, save, succeed
from tests.images import AFFINES

INVERT = "invert pred --traces pre --out back"
NEAREST = [{**step, "mode": "nearest"} if step["_target_"] == "Spacing" else step for step in PIPELINE]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def preprocessed(config=NEAREST, labels=None, affine=AFFINES["oblique"]):
    """The voxels and affine that a model would be given, for a scan that is its own label map."""
    save("ct.nii.gz", blocks() if labels is None else labels, affine)
    configure(config)
    succeed("apply pipeline.json ct.nii.gz --out pre")
    return load("pre/ct.nii.gz"), nib.load("pre/ct.nii.gz").affine


def one_hot(labels):
    return (labels[..., None] == [0, 7, 14, 21]).astype(np.float32) * 0.9 + 0.01


def assert_restored():
    np.testing.assert_array_equal(load("back/ct.nii.gz"), blocks(), strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_labels_come_back_with_the_header_of_a_source_that_is_gone(dtype):
    source = nib.Nifti1Image(blocks(), None)
    source.set_sform(AFFINES["oblique"], "mni")
    source.set_qform(AFFINES["LAS"], "scanner")
    nib.save(source, "Zoë 1.2.NII.GZ")
    configure(NEAREST)
    succeed("apply pipeline.json 'Zoë 1.2.NII.GZ' --out pre")
    os.remove("Zoë 1.2.NII.GZ")
    image = nib.load("pre/Zoë 1.2.nii.gz")
    save("pred/Zoë 1.2.nii", np.asarray(image.dataobj, dtype), image.affine)
    succeed(INVERT)
    result = nib.load("back/Zoë 1.2.nii.gz")
    np.testing.assert_array_equal(np.asarray(result.dataobj), blocks(), strict=True)
    for field in GEOMETRY_FIELDS:
        np.testing.assert_array_equal(result.header[field], source.header[field], err_msg=field)


@pytest.mark.parametrize("axes", [4, 5], ids=["fourth axis", "ITK's vectors"])
def test_scores_become_scores_labels_or_masks(axes):
    voxels, affine = preprocessed()
    save("pred/ct.nii.gz", one_hot(voxels) if axes == 4 else one_hot(voxels)[..., None, :], affine)
    succeed(INVERT)
    scores = load("back/ct.nii.gz")
    assert scores.shape == (*SHAPE, 4) and len(np.unique(scores)) > 2
    succeed(f"{INVERT} --argmax")
    np.testing.assert_array_equal(load("back/ct.nii.gz"), scores.argmax(-1))
    succeed(f"{INVERT} --threshold 0.3")
    np.testing.assert_array_equal(load("back/ct.nii.gz"), scores >= 0.3)
    succeed(f"{INVERT} --argmax --mode nearest")
    np.testing.assert_array_equal(load("back/ct.nii.gz") * 7, blocks())


@pytest.mark.parametrize("layout", [np.s_[:, :, None, :], np.s_[:]], ids=["fourth axis", "third axis"])
def test_scores_of_a_slice(layout):
    voxels, affine = preprocessed([{"_target_": "Rotate90"}], blocks((12, 14)), AFFINES["sagittal"])
    save("pred/ct.nii.gz", one_hot(voxels)[layout], affine)
    succeed(f"{INVERT} --argmax")
    np.testing.assert_array_equal(load("back/ct.nii.gz") * 7, blocks((12, 14)))


def test_a_slice_that_the_pipeline_cut_goes_back_into_its_volume():
    crop = {"_target_": "SpatialCrop", "roi_start": [0, 5, 0], "roi_end": [12, 6, 9]}
    save("pred/ct.nii.gz", *preprocessed([crop, {"_target_": "SqueezeDim", "dim": 2}]))
    succeed(f"{INVERT} --fill 99")
    np.testing.assert_array_equal(load("back/ct.nii.gz"), np.where(np.arange(14)[:, None] == 5, blocks(), 99))


def test_intensities_are_undone_on_request():
    scaling = {"_target_": "ScaleIntensityRange", "a_min": 0, "a_max": 32, "b_min": 0, "b_max": 1}
    save("pred/ct.nii.gz", *preprocessed([scaling, {"_target_": "Flip"}]))
    succeed(f"{INVERT} --intensity")
    assert_restored()


@pytest.mark.parametrize("orientation", ["LPS", "SAL"])
def test_a_prediction_that_itk_saved_in_another_axis_order(orientation):
    preprocessed()
    Path("pred").mkdir()
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage("pre/ct.nii.gz"), orientation), "pred/ct.nii.gz")
    succeed(INVERT)
    assert_restored()


@pytest.mark.parametrize("blank", [np.eye(4), np.diag([-1, -1, 1, 1]), None], ids=["identity", "ITK", "none"])
def test_a_prediction_without_a_position_is_taken_as_it_is(blank):
    save("pred/ct.nii.gz", preprocessed()[0], blank)
    succeed(INVERT)
    assert_restored()


def test_a_blank_affine_that_could_mean_two_things():
    save("pred/ct.nii.gz", preprocessed([{"_target_": "Flip"}], affine=np.eye(4))[0], np.eye(4))
    assert "--ignore-affine" in fail(INVERT)
    succeed(f"{INVERT} --ignore-affine")
    assert_restored()


def test_a_prediction_that_lies_elsewhere_is_refused():
    voxels, affine = preprocessed()
    save("pred/ct.nii.gz", voxels, affine + np.eye(4, k=3) * 0.3)
    assert "pred/ct.nii.gz: expected the preprocessed scan's affine" in fail(INVERT)
    assert not Path("back/ct.nii.gz").exists()
    succeed(f"{INVERT} --ignore-affine")
    assert_restored()
    assert "the source's grid" in fail("invert ct.nii.gz --traces pre --out other")


def test_another_resolution_needs_rescale_and_the_same_field_of_view():
    voxels, affine = preprocessed([{"_target_": "Flip"}])
    finer = voxels.repeat(3, axis=0)
    save("pred/ct.nii.gz", finer, affine @ nib.affines.from_matvec(np.diag([1 / 3, 1, 1]), [-1 / 3, 0, 0]))
    assert "--rescale" in fail(INVERT)
    succeed(f"{INVERT} --rescale")
    assert_restored()
    save("pred/ct.nii.gz", finer, affine)
    assert "expected the preprocessed scan's grid" in fail(f"{INVERT} --rescale")


def test_finding_the_trace():
    save("pred/ct_seg.nii.gz", *preprocessed())
    assert "there is no trace pre/ct_seg.trace.json" in fail(INVERT)
    succeed(f"{INVERT} --suffix _seg")
    succeed("invert pred --traces pre/ct.trace.json --out single")
    for folder in ("back", "single"):
        np.testing.assert_array_equal(load(f"{folder}/ct_seg.nii.gz"), blocks())


def test_bad_input():
    save("pred/ct.nii.gz", *preprocessed())
    assert "needs 2 or more channels" in fail(f"{INVERT} --argmax")
    assert "Choose one" in fail(f"{INVERT} --argmax --threshold 0", code=2)
    trace = Path("pre/ct.trace.json")
    trace.write_text(trace.read_text().replace('"version": 1', '"version": 2'))
    assert "cannot read pre/ct.trace.json: the trace has format version 2" in fail(INVERT)


@pytest.mark.parametrize("out", [".", "pre", "pred"])
def test_results_never_replace_scans_or_predictions(out):
    save("pred/ct.nii.gz", *preprocessed())
    before = Path(out, "ct.nii.gz").read_bytes()
    assert "another --out" in fail(f"invert pred --traces pre --out {out}")
    assert Path(out, "ct.nii.gz").read_bytes() == before
