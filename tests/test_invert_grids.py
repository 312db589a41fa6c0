"""Data that has an affine of its own, and what it means to have one."""

import numpy as np
import pytest
import torch
from monai.data import MetaTensor

import monai_inv as mi
from tests.images import assert_restored, image, ramp

PRE = mi.Compose([mi.Orientationd("image", "RAS"), mi.Spacingd("image", 1.5)])
ITEM = PRE({"image": ramp()})
INVERSES = {
    "invert": lambda data, **options: mi.invert(data, like=ITEM["image"], **options),
    "batch": lambda data, **options: mi.invert(mi.list_data_collate([data]), like=[ITEM["image"]], **options)[0],
    "Invertd": lambda data, **options: mi.Invertd("pred", PRE, "image", nearest_interp=False, **options)(
        ITEM | {"pred": data}
    )["pred"],
}
each_inverse = pytest.mark.parametrize("invert", INVERSES.values(), ids=INVERSES)


@pytest.fixture
def save_and_load(tmp_path):
    def run(data, name="scan.nii", **options):
        mi.write_nifti(tmp_path / name, data, data.affine)
        return mi.LoadImage(**{"ensure_channel_first": True, **options})(tmp_path / name)

    return run


@each_inverse
@pytest.mark.parametrize("axcodes", ["RAS", "LPS", "SAL"])
def test_another_axis_order_is_reordered(invert, axcodes, save_and_load):
    reoriented = mi.Orientation(axcodes)(ITEM["image"])
    for prediction in (reoriented, save_and_load(reoriented)):
        assert_restored(invert(prediction), ramp())


@each_inverse
def test_any_other_grid_is_refused_unless_its_affine_is_ignored(invert):
    shifted = image(ITEM["image"].as_tensor(), ITEM["image"].affine.numpy() + np.eye(4, k=3) * 3)
    with pytest.raises(mi.GeometryError, match=r"expected the preprocessed scan's affine.*ignore_affine=True"):
        invert(shifted)
    assert_restored(invert(shifted, ignore_affine=True), ramp())


@each_inverse
def test_inherited_or_missing_metadata_is_accepted(invert):
    voxels = ITEM["image"].as_tensor()
    cropped_array = mi.CenterSpatialCrop(voxels.shape[1:])(np.pad(voxels, [(0, 0), (2, 2), (2, 2), (2, 2)]))
    for prediction in (ITEM["image"] * 1, MetaTensor(voxels), cropped_array):
        assert_restored(invert(prediction), ramp())
    coarse = torch.nn.functional.avg_pool3d(ITEM["image"], 2)
    assert invert(coarse, rescale=True).shape == ramp().shape


def test_a_prediction_that_was_flipped_after_an_image_without_an_affine():
    like = mi.Flip(0)(ramp().as_tensor())
    assert torch.equal(mi.invert(mi.Flip(1)(like * 1), like=like), ramp())


def test_a_second_inverse_does_not_mirror():
    like = mi.Flip(0)(ramp())
    assert torch.equal(mi.invert(mi.invert(like), like=like), ramp())


def test_a_reordered_batch_is_refused():
    batch = mi.list_data_collate([mi.SpatialCrop(roi_start=[n] * 3, roi_end=[n + 4] * 3)(ramp()) for n in (0, 5)])
    with pytest.raises(mi.GeometryError, match="item 0"):
        mi.invert(batch[[1, 0]], like=batch)


def test_replay_reorders_or_refuses():
    assert torch.equal(mi.replay(mi.Orientation("SPR")(ramp()), ITEM["image"], mode="recorded"), ITEM["image"])
    shifted = image(ramp().as_tensor(), ramp().affine.numpy() + np.eye(4, k=3) * 3)
    with pytest.raises(mi.GeometryError, match=r"source grid.*ignore_affine=True"):
        mi.replay(shifted, ITEM["image"], mode="recorded")
    assert torch.equal(mi.replay(shifted, ITEM["image"], mode="recorded", ignore_affine=True), ITEM["image"])


def test_the_identity_affine_of_a_file_is_an_affine(save_and_load):
    scan = save_and_load(ramp(matrix=np.eye(4)))
    with pytest.raises(mi.GeometryError, match="one draw would move them differently"):
        mi.RandSpatialCropd(["image", "mask"], 4)({"image": scan, "mask": ramp()})
    like = mi.Rotate(0.3)(scan)
    for trace in (like, mi.Trace.from_json(mi.Trace.of(like).to_json())):
        with pytest.raises(mi.GeometryError, match="source's grid"):
            mi.invert(scan, like=trace)


def test_a_stored_trace_says_that_an_identity_affine_came_from_a_file():
    scan = MetaTensor(ramp().as_tensor(), meta={"original_affine": np.eye(4)})
    trace = mi.Trace.from_json(mi.Trace.of(mi.Flip(0)(scan)).to_json())
    with pytest.raises(mi.GeometryError, match="source grid"):
        mi.replay(ramp(), trace)


@pytest.mark.parametrize("transform", [mi.BorderPad(1), mi.Zoom(1.3)], ids=["pad", "zoom"])
def test_an_array_does_not_gain_an_affine(transform):
    item = {"image": transform(ramp()), "mask": transform(ramp().numpy())}
    cropped = mi.RandSpatialCropd(["image", "mask"], 4)(item)
    assert torch.equal(cropped["image"], cropped["mask"])
    with pytest.raises(mi.MonaiInvError, match="ToNumpy dropped the affine"):
        mi.Compose([mi.ToNumpy(), transform, mi.Spacing(2)])(ramp())


@pytest.mark.parametrize("transform", [mi.Spacing((1, 1, 1)), mi.Orientation("RAS")], ids=["Spacing", "Orientation"])
def test_three_values_need_a_channel_axis_on_a_loaded_volume(transform, save_and_load):
    with pytest.raises(mi.GeometryError, match=r"has 3 values.*ensure_channel_first=True"):
        transform(save_and_load(ramp()[:1], ensure_channel_first=False))
    assert (
        transform(
            mi.SqueezeDim(3)(mi.SpatialCrop(roi_start=(0, 0, 2), roi_end=(9, 9, 3))(save_and_load(ramp()[:1])))
        ).ndim
        == 3
    )


@pytest.mark.parametrize("meta_key", ["image_meta_dict", "header"])
@pytest.mark.parametrize(
    "step",
    [mi.Spacingd("image", 2), mi.RandSpatialCropSamplesd("image", 4, 1), mi.Flipd("image", 1)],
    ids=lambda step: type(step).__name__,
)
def test_the_meta_dict_follows_its_image(step, meta_key, tmp_path):
    mi.write_nifti(tmp_path / "scan.nii", ramp(), ramp().affine)
    loaded = mi.LoadImaged("image", meta_keys=meta_key, image_only=False)({"image": tmp_path / "scan.nii"})
    loaded["image"] = mi.EnsureChannelFirst()(loaded["image"])
    loaded[meta_key] = loaded["image"].meta
    item = step(loaded)
    item = item[0] if isinstance(item, list) else item
    assert torch.equal(item[meta_key]["affine"], item["image"].affine)
    np.testing.assert_allclose(loaded[meta_key]["affine"], ramp().affine)
    np.testing.assert_allclose(step.inverse(item)[meta_key]["affine"], ramp().affine)


def test_the_meta_dict_of_a_plain_array_keeps_its_own_space():
    item = {"image": ramp().numpy(), "image_meta_dict": {"affine": ramp().affine}}
    for step in (mi.BorderPadd("image", 2), mi.Flipd("image", 0)):
        item = step(item)
    np.testing.assert_allclose(
        item["image_meta_dict"]["affine"], mi.Flip(0)(mi.BorderPad(2)(ramp())).affine, atol=1e-12
    )


@pytest.mark.parametrize("join", [torch.stack, lambda views: torch.cat([view[None] for view in views])])
def test_the_outputs_for_stacked_views_do_not_own_the_first_views_affine(join):
    views = [mi.Flip(axis)(ramp()) for axis in range(3)]
    outputs = join(views) * 1
    for results in (map(mi.invert, outputs, views), mi.invert(outputs, like=views)):
        assert [torch.equal(result, ramp()) for result in results] == [True] * 3


@pytest.mark.parametrize("join", [lambda item: item[None], lambda item: torch.stack([item, item])])
def test_a_prediction_keeps_its_affine_when_it_gains_a_batch_axis(join):
    predictions = join(mi.Orientation("LPS")(ITEM["image"]))
    assert_restored(mi.invert(predictions, like=[ITEM["image"]] * len(predictions))[-1], ramp())


def test_the_meta_dict_follows_the_padding_of_a_batch(tmp_path):
    load = mi.LoadImaged("image", image_only=False, ensure_channel_first=True)
    for length in (5, 9):
        mi.write_nifti(tmp_path / f"{length}.nii", ramp((length, 6, 7)), ramp().affine)
    batch = mi.pad_list_data_collate([load({"image": tmp_path / f"{length}.nii"}) for length in (5, 9)])
    assert torch.equal(batch["image_meta_dict"]["affine"], batch["image"].affine)
