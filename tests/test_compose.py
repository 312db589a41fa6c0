"""Pipelines: what is fused, what each key gets, containers, and how far an inverse goes."""

import collections
import copy

import monai
import monai.transforms as mt
import numpy as np
import pytest
import torch

import monai_inv as mi
from monai_inv.resample import runs
from tests.images import affine, assert_on_grid, assert_restored, image, noise, ramp, values


@pytest.fixture
def passes(monkeypatch):
    """The output shape of each pass over the voxels."""
    shapes, execute = [], runs.execute
    monkeypatch.setattr(runs, "execute", lambda plan, *rest: shapes.append(plan.shape) or execute(plan, *rest))
    return shapes


def augmentation(**options):
    steps = [mi.RandFlip(1, 0), mi.RandRotate(0.3, 0.3, 0.3, 1), mi.RandZoom(1, 0.9, 1.2), mi.RandSpatialCrop(10)]
    return mi.Compose(steps, **options).set_random_state(0)


def test_by_default_a_patch_has_the_stepwise_values_and_costs_the_patch(passes):
    source = noise((60, 64, 56))
    fused = augmentation()(source)
    assert len(passes) == 2 and max(passes[0]) < 22 and passes[1] == (10, 10, 10)
    for transform in augmentation().transforms:
        source = transform(source)
    torch.testing.assert_close(fused, source)


def test_lazy_merges_the_interpolations(passes):
    source = ramp((60, 64, 56))
    patch = augmentation(lazy=True)(source)
    assert passes == [(10, 10, 10)]
    assert_on_grid(patch, augmentation()(source))
    np.testing.assert_allclose(values(patch)[:, 5, 5, 5], mi.invert_points([5, 5, 5], patch), atol=1e-4)
    assert torch.equal(augmentation()(source, lazy=True), patch)
    assert torch.equal(mi.replay(source, patch, mode="recorded"), patch)


def test_with_lazy_none_each_transform_decides(passes):
    mi.Compose([mi.Rotate((0.1, 0, 0)), mi.Zoom(1.1, lazy=True), mi.Rotate((0, 0.1, 0))], lazy=None)(ramp())
    assert len(passes) == 2


def test_lazy_keeps_each_steps_rules():
    labels = image(np.random.default_rng(0).choice([3, 9], (1, 12, 12, 12)).astype(np.float32))
    steps = [
        mi.CenterSpatialCrop(8),
        mi.Spacing(0.7, mode="nearest"),
        mi.BorderPad(3, value=-7),
        mi.Rotate((0.2, 0, 0), mode="nearest", padding_mode="zeros"),
    ]
    lazy, eager = (mi.Compose(steps, lazy=flag)(labels) for flag in (True, False))
    assert lazy.unique().tolist() == [-7, 0, 3, 9]
    assert torch.equal(lazy, eager)
    back = [
        mi.CenterSpatialCrop(8),
        mi.Zoom(1.01, "bilinear"),
        mi.SpatialPad(12),
        mi.Affine(translate_params=0.01, padding_mode="border"),
    ]
    assert mi.Compose(back, lazy=True)(labels)[0, 0].max() == 0


def test_overrides_replace_the_mode_of_a_lazy_run():
    labels = (ramp()[:1] % 2) * 9
    steps = [mi.Spacingd(["image", "label"], 0.7), mi.Zoomd(["image", "label"], 1.2), mi.SpatialPadd("label", 9)]
    result = mi.Compose(steps, lazy=True, overrides={"label": {"mode": "nearest"}})({"image": labels, "label": labels})
    assert result["label"].unique().tolist() == [0, 9]
    assert len(result["image"].unique()) > 2


def test_other_transforms_see_real_voxels_and_spare_the_input():
    seen, source = [], ramp()
    spy = mt.Lambdad("image", lambda x: seen.append(x.shape[1:]) or x)
    mi.Compose([spy, mi.Resized("image", 9), spy, mi.Flipd("image")], lazy=True)({"image": source})
    assert seen == [(20, 23, 17), (9, 9, 9)]
    assert source.applied_operations == []


def test_a_subclass_keeps_its_own_call():
    class Doubling(mi.Flip):
        def __call__(self, img, lazy=None):
            return super().__call__(img) * 2

    assert mi.Compose([mi.Flip(0), Doubling(0)])(ramp()).max() == 44


def test_a_new_transform_is_a_constructor_and_a_step():
    class Shift(mi.RandomSpatialTransform):
        def draw(self, grid):
            return self.R.randint(1, 4, grid.ndim).tolist()

        def step(self, grid, draw):
            return mi.Step.window(grid.shape, draw, grid.shape)

    pipeline = mi.Compose([mi.RandomDictTransform(["a", "b"], Shift(prob=1)), mi.Flipd("a", 0)])
    item = pipeline({"a": ramp(), "b": ramp()})
    assert torch.equal(item["a"].flip(1), item["b"]) and item["b"][0, 0, 0, 0] >= 1
    assert_restored(pipeline.inverse(item)["a"], ramp())


def test_an_error_keeps_its_type_and_says_where():
    with pytest.raises(ZeroDivisionError) as caught:
        mi.Compose([mi.Flip(0), mt.Lambda(lambda x: 1 / 0)])(ramp())
    assert "transform 1 (Lambda)" in caught.value.__notes__[0]


def test_an_affine_lost_on_the_way_is_an_error_and_one_never_had_a_warning():
    with pytest.raises(mi.MonaiInvError, match=r"EnsureTyped.*affine"):
        mi.Compose([mi.EnsureTyped("image", data_type="numpy"), mi.Spacingd("image", 1)])({"image": ramp()})
    with pytest.warns(UserWarning, match="1 mm"):
        assert mi.Spacing(2)(np.zeros((1, 9, 9))).shape == (1, 5, 5)


@pytest.mark.parametrize("library", [mi, mt])
def test_intensity_before_the_channel_axis_exists(library, tmp_path):
    mi.write_nifti(tmp_path / "scan.nii", values(ramp()[:1]), affine())
    steps = [library.LoadImage(), mi.ScaleIntensity(), mt.EnsureChannelFirst()]
    assert mi.invert(mi.Compose(steps)(tmp_path / "scan.nii"), intensity=True).max() == 19
    result = mi.Compose([*steps, library.Spacing(1.5)])(tmp_path / "scan.nii")
    assert result.shape == (1, 14, 19, 22)
    assert_restored(mi.invert(result, intensity=True), ramp()[:1])


def test_intensity_on_a_batch_is_noted_for_each_item():
    batch = mi.ScaleIntensityRange(0, 50)(mi.list_data_collate([mi.Flip(axis)(ramp()) for axis in (0, 1)]))
    for back in mi.invert(batch, intensity=True):
        assert_restored(back, ramp())


def test_without_tracking_results_are_plain_tensors():
    monai.data.set_track_meta(False)
    try:
        assert type(mi.Compose([mi.Flip(0), mi.Zoom(1.1)])(torch.zeros(1, 9, 9))) is torch.Tensor
    finally:
        monai.data.set_track_meta(True)


class TestKeys:
    def test_all_get_one_draw_in_their_own_modes(self):
        transform = mi.RandAffined(["image", "label"], prob=1, rotate_range=0.5, mode=("bilinear", "nearest"))
        item = transform({"image": ramp(), "label": ramp().as_tensor().long()})
        assert (item["image"] - item["label"]).abs().max() <= 0.5001
        assert item["label"].dtype == torch.int64

    COARSE = ramp((10, 12, 8), affine((-2, 2, 2), origin=(9.5, -19.5, 5.5)))
    FINE = ramp((20, 24, 16), affine((-1, 1, 1)))

    @pytest.mark.parametrize("transform", [mi.RandFlipd(["a", "b"], 1), mi.RandRotated(["a", "b"], 0.5, prob=1)])
    def test_two_resolutions_turn_alike(self, transform):
        item = transform({"a": self.FINE, "b": self.COARSE})
        assert mi.Trace.of(item["a"]).grid.distance_to(mi.Trace.of(item["b"]).grid) < 1e-9

    @pytest.mark.parametrize(
        ("transform", "other"),
        [
            (mi.RandAffined(["a", "b"], prob=1, translate_range=[(0.5, 0.6)]), COARSE),
            (mi.RandSpatialCropd(["a", "b"], 6), COARSE),
            (mi.Rand3DElasticd(["a", "b"], (3, 4), (9, 10), prob=1), COARSE),
            (mi.CropForegroundd("b", "a"), COARSE),
            (mi.RandFlipd(["a", "b"], 1), ramp((20, 24, 16), affine((1, 1, 1)))),
        ],
    )
    def test_a_draw_that_would_move_them_apart_is_an_error(self, transform, other):
        with pytest.raises(mi.GeometryError, match=r"key 'b'.*ResampleToMatchd"):
            transform({"a": self.FINE, "b": other})

    def test_spacing_keeps_nearly_equal_grids_in_one_shape(self):
        item = {key: ramp((4, 4, 4), affine((size, 1, 1))) for key, size in (("a", 0.9999), ("b", 1.0001))}
        shapes = [
            len({x.shape for x in mi.Spacingd(["a", "b"], 2, ensure_same_shape=flag)(item).values()})
            for flag in (True, False)
        ]
        assert shapes == [1, 2]

    def test_a_crop_reads_its_box_from_the_item(self):
        item = mi.CropForegroundd("label", "label", select_fn=lambda x: x[:1] > 9)({"image": ramp(), "label": ramp()})
        item = mi.SpatialCropd("image", roi_start="foreground_start_coord", roi_end="foreground_end_coord")(item)
        assert item["image"].shape[1] == 10 and torch.equal(item["image"], item["label"])


CONTAINERS = {
    "OneOf": lambda steps: mi.OneOf(steps, weights=(1, 2, 1)),
    "SomeOf": lambda steps: mi.SomeOf(steps, num_transforms=(0, 3), replace=True),
    "RandomOrder": mi.RandomOrder,
    "nested": lambda steps: mi.Compose([mi.OneOf([mi.Compose(steps[:2]), mi.RandomOrder(steps[1:])]), steps[0]]),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_undo_what_they_chose_and_no_more(name):
    flip = mi.Flipd("image", 0)
    container = CONTAINERS[name]([flip, mi.Rotate90d("image"), mt.ShiftIntensityd("image", 0.0)]).set_random_state(0)
    start, traces = flip({"image": ramp()}), set()
    for _ in range(12):
        item = container(start)
        traces.add(tuple(entry["class"] for entry in item["image"].applied_operations))
        back = copy.deepcopy(container).inverse(item)["image"]
        assert torch.equal(back, start["image"]) and back.applied_operations == start["image"].applied_operations
        assert torch.equal(mi.invert(item["image"]), ramp())
    assert len(traces) > 1


class TestHowFarTheInverseGoes:
    @pytest.mark.parametrize("library", [mi, mt])
    def test_back_to_where_the_pipeline_began_with_later_entries(self, library):
        middle = library.Compose([library.Spacingd("image", 1.5), library.Flipd("image", 1)])
        start = library.Rotate90d("image")({"image": ramp()})
        item = mt.Lambdad("image", torch.clone)(library.SpatialPadd("image", 30)(middle(start)))
        back = mi.Invertd("image", middle, nearest_interp=False)(item)["image"]
        assert_restored(back, start["image"])
        assert len(back.applied_operations) == 1

    def test_only_the_last_of_two_runs(self):
        pipeline = mi.Compose([mi.Rotate90(), mi.BorderPad(1)])
        once = pipeline(ramp())
        assert torch.equal(pipeline.inverse(pipeline(once)), once)

    def test_other_arguments_are_another_pipeline(self):
        with pytest.raises(mi.TraceError, match=r"no run.*monai_inv\.invert"):
            mi.Spacing(1.4).inverse(mi.Spacing(1.5)(ramp()))
        assert mi.Spacing([1.5, 1, 2], lazy=True).origin == mi.Spacing(pixdim=np.array([1.5, 1.0, 2.0])).origin

    def test_a_rebuilt_monai_pipeline_that_fits_twice_is_ambiguous(self):
        first, second = mt.Spacingd("image", 1.5), mt.Spacingd("image", 2)
        item = second(first({"image": ramp()}))
        assert_on_grid(mi.Invertd("image", first)(item)["image"], ramp())
        with pytest.raises(mi.TraceError, match="several runs"):
            mi.Invertd("image", copy.deepcopy(first))(item)

    @pytest.mark.parametrize("library", [mi, mt])
    def test_a_key_made_from_others_goes_all_the_way(self, library):
        def pipeline():
            joined = mt.ConcatItemsd(["a", "b"], "image")
            return library.Compose([library.Spacingd(["a", "b"], 1.5), joined, library.Flipd("image", 0)])

        item = pipeline()({"a": ramp()[:1], "b": ramp()[1:]})
        assert_restored(mi.Invertd("image", pipeline(), nearest_interp=False)(item)["image"], ramp())

    def test_an_image_and_a_prediction_at_once(self):
        pipeline = mi.Spacingd("image", 1.5)
        item = pipeline({"image": ramp()})
        item["pred"] = item["image"].as_tensor().round()
        undone = mi.Invertd(
            ["image", "pred"], pipeline, "image", nearest_interp=(False, True), post_func=(None, values)
        )(item)
        assert_restored(undone["image"], ramp())
        assert type(undone["pred"]) is np.ndarray and (undone["pred"] % 1 == 0).all()

    def test_a_key_that_the_pipeline_never_had_is_loud(self):
        item = {"label": mi.Flip(0)(ramp()), **mi.Flipd("image", 0)({"image": ramp()})}
        with pytest.raises(mi.MonaiInvError, match="'label'"):
            mi.Invertd("label", mi.Flipd("image", 0))(item)

    def test_a_batch_is_refused(self):
        pipeline = mi.Flipd("image", 0)
        with pytest.raises(mi.TraceError, match="batch"):
            pipeline.inverse(mi.list_data_collate([pipeline({"image": ramp()})]))


def test_inverting_draws_no_random_numbers():
    def corners(undo):
        pipeline = mi.Compose([mi.RandSpatialCrop(6)]).set_random_state(0)
        return [
            (patch := pipeline(ramp()), undo and pipeline.inverse(patch), len(pipeline)) and patch[:, 0, 0, 0].tolist()
            for _ in range(4)
        ]

    assert corners(True) == corners(False)


def test_a_call_can_reuse_the_latest_draw():
    transform = mi.RandRotate(1.0, prob=1)
    turned = transform(ramp(), padding_mode="zeros")
    assert torch.equal(transform(ramp(), padding_mode="zeros", randomize=False), turned)
    transform.randomize()
    assert not torch.equal(transform(ramp(), padding_mode="zeros", randomize=False), turned)


def test_every_name_of_monai_is_here():
    for name in dir(mt):
        assert name.startswith("_") or getattr(mi, name) is not None
    assert mi.RandGaussianNoised is mt.RandGaussianNoised


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_monais_transforms_do_not_write_into_the_callers_trace(kind):
    data = kind(image=ramp())
    result = mi.Compose([mt.RandFlipd("image", prob=0)])(data)
    assert len(result["image"].applied_operations) == 1 and data["image"].applied_operations == []
