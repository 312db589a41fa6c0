import copy
import random

import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

import monai_inv as mi
from tests.images import AFFINES, image, values

pytestmark = pytest.mark.filterwarnings("ignore:.*labels.*:FutureWarning")
KEYS, MODES = ["image", "label"], ["bilinear", "nearest"]
GENERATOR = np.random.default_rng(5)


def head(shape=(24, 27, 17), matrix=AFFINES["LAS"]):
    """Nested balls on an empty background. Their symmetry hides any flip from a look at the voxels."""
    radius = np.sqrt(sum(axis**2 for axis in np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij")))
    label = ((radius < 0.7) * 1 + (radius < 0.4) * 4).astype(np.float32)
    scan = np.where(radius < 0.8, 300 - 200 * radius + 20 * np.cos(20 * radius), 0).astype(np.float32)
    return {"image": image(scan[None], matrix), "label": image(label[None], matrix)}


@pytest.fixture
def files(tmp_path):
    for key, scan in head().items():
        nibabel.save(nibabel.Nifti1Image(values(scan)[0], AFFINES["LAS"]), tmp_path / f"{key}.nii")
    return {key: str(tmp_path / f"{key}.nii") for key in KEYS}


def on_image(function):
    return mt.Lambdad("image", function)


def assert_ok(report):
    assert report.ok is True, str(report)


def assert_fault(step, words, sample=None):
    pipeline = mi.Compose([mi.Orientationd(KEYS, "RAS"), step, mi.BorderPadd(KEYS, 1)])
    report = mi.check(pipeline, sample or head())
    assert report.ok is False
    assert all(fault.startswith("step 1") for fault in report.faults), str(report)
    assert words in " ".join(report.faults), str(report)
    return next(finding for finding in report.findings if finding.faults)


@pytest.mark.parametrize("library", [mi, mt])
def test_a_training_pipeline_passes(library, files):
    t = library
    steps = [
        t.LoadImaged(KEYS),
        t.EnsureChannelFirstd(KEYS),
        t.Orientationd(KEYS, "RAS"),
        t.ScaleIntensityRanged("image", 0, 250, 0, 1, clip=True),
        t.Spacingd(KEYS, (1.3, 1.1, 1.5), mode=MODES),
        t.CropForegroundd(KEYS, "image", margin=1),
        t.RandGaussianNoised("image"),
        t.RandAffined(KEYS, prob=0.2, rotate_range=0.3, scale_range=0.1, mode=MODES),
        t.OneOf([t.RandFlipd(KEYS), t.Compose([t.RandRotate90d(KEYS), t.RandCoarseShuffled("image", 3, 4)])]),
        t.SpatialPadd(KEYS, 20, mode="reflect"),
        t.RandCropByPosNegLabeld(KEYS, "label", 12, num_samples=2),
        t.NormalizeIntensityd("image"),
        t.SomeOf([t.RandZoomd(KEYS, mode=["area", "nearest-exact"]), t.RandSimulateLowResolutiond("image")]),
        t.EnsureTyped(KEYS),
    ]
    report = mi.check(t.Compose(steps), files)
    assert_ok(report)
    moving = [finding for finding in report.findings if finding.moves]
    assert [finding.step.split()[0] for finding in moving[::2]] == [
        "2",
        "4",
        "5",
        "7",
        "8.0",
        "8.1.0",
        "9",
        "10",
        "12.0",
    ]
    assert all(finding.inverts and finding.affine_agrees for finding in moving), str(report)
    assert sum(f.lost for f in moving if f.key == "label" and "8.1" not in f.step) == pytest.approx(
        1 - report.in_view["label"]
    )


@pytest.mark.parametrize(
    "step",
    [
        mi.Rand3DElasticd(KEYS, (3, 4), (20, 30), mode=MODES),
        mi.RandGridDistortiond(KEYS, mode=MODES),
        mi.Resized(KEYS, (7, 40, 9), mode=["trilinear", "label"], anti_aliasing=[True, False]),
        mi.Compose([mi.SpatialCropd(KEYS, (12, 13, 8), (20, 20, 1)), mi.SqueezeDimd(KEYS, -1), mi.Flipd(KEYS, 0)]),
        mi.Transposed(KEYS, (1, 2, 3, 0)),
        mt.Resized(KEYS, (7, 40, 9), mode=["area", "nearest-exact"]),
        mt.Rotated(KEYS, (0.3, 0.2, 0.1), keep_size=False, mode=MODES, padding_mode="zeros"),
        mt.Compose([mt.Spacingd(KEYS, 1.7)], lazy=True, overrides={"label": {"mode": "nearest"}}),
        mt.Resized("image", (23, 26, 18)),
        mi.BorderPadd(KEYS, 2, value=255),
        lambda item: mt.Flipd(KEYS, 1)(mt.CenterSpatialCropd(KEYS, 14)(item)),
        lambda item: {**item, "image": item["image"] * (item["label"] > 0)},
        mi.Compose([mi.CopyItemsd("image", names="twin"), mi.ConcatItemsd(["image", "twin"], "image")]),
        on_image(lambda x: x.clamp(120, 250) ** 2),
        on_image(lambda x: (x > 200).float()),
        on_image(lambda x: (x - x.mean()) / x.std() + torch.randn(x.shape)),
        on_image(lambda x: 1 - x),
        on_image(torch.sin),
        mt.Lambdad(KEYS, lambda x: torch.max_pool3d(x, 3, 1, 1)),
        on_image(mt.GaussianSmooth(2)),
        on_image(mt.GaussianSmooth(0.6)),
        on_image(mt.MedianSmooth(1)),
        on_image(mt.RandBiasField(prob=1.0)),
    ],
)
def test_right_steps_raise_no_alarm(step):
    assert_ok(mi.check(step, head()))


@pytest.mark.parametrize("wrap", [lambda x: x, values, lambda x: torch.from_numpy(values(x))])
def test_bare_images_in_2d(wrap):
    scan = wrap(head((24, 27), AFFINES["sagittal"])["image"])
    assert_ok(mi.check(mt.Compose([mt.RandRotate(0.5), mi.Zoom(1.2), mt.RandShiftIntensity(5)]), scan))
    assert "leaves no trace" in mi.check(lambda x: x[:, 2:], scan).faults[0]


@pytest.mark.parametrize(
    "step",
    [
        on_image(lambda x: x.flip(1)),
        on_image(lambda x: x.roll(1, 3)),
        on_image(lambda x: (x + x.roll(1, 2)) / 2),
        on_image(lambda x: (x.flip(2) - x.mean()) / x.std()),
        on_image(lambda x: x.flip(2).clamp(100, 250).sqrt()),
        mt.RandLambdad("image", lambda x: x.flip(1), prob=0.001),
        on_image(lambda x: x.flip(1) if random.random() < 0.15 else x),
        on_image(lambda x: x.flip(1) if GENERATOR.random() < 0.15 else x),
        mt.OneOf([mt.Flipd("image"), on_image(lambda x: x.flip(1))], weights=[1, 1e-6]),
    ],
)
def test_a_move_without_a_trace_is_a_fault(step):
    assert assert_fault(step, "leaves no trace").inverts is False


@pytest.mark.parametrize("library", [mi, mt])
def test_monais_elastic_transform_is_a_fault_that_names_ours(library):
    report = mi.check(library.Compose([mt.Rand3DElasticd("image", (3, 4), (20, 30), prob=0.01)]), head())
    assert "monai_inv.Rand3DElasticd" in report.faults[0]


def test_a_crop_without_a_trace_is_a_fault():
    finding = assert_fault(on_image(lambda x: x[:, 1:]), "trace")
    assert (finding.inverts, finding.affine_agrees) == (False, False)


def test_a_function_may_add_the_channel_axis(files):
    pipeline = mi.Compose([mi.LoadImaged(KEYS), mt.Lambdad(KEYS, lambda x: x[None]), mi.Flipd(KEYS, 0)])
    report = mi.check(pipeline, files)
    assert_ok(report)
    assert [finding.shape for finding in report.findings] == [(24, 27, 17)] * 6
    assert mi.invert(pipeline(files)["image"]).shape == (1, 24, 27, 17)


def test_the_error_is_given_in_voxels_and_mm():
    finding = assert_fault(on_image(lambda x: torch.nn.functional.pad(x, (2, -2))), "leaves no trace")
    assert (finding.error_voxels, finding.error_mm) == pytest.approx((2, 4), abs=1e-4)


class Halved(mt.InvertibleTransform, mt.MapTransform):
    """Averages pairs of voxels along the first axis, and says that the first pair is centred on `centre`."""

    def __init__(self, centre, shift_back=0):
        mt.MapTransform.__init__(self, "image")
        self.matrix, self.shift_back = torch.eye(4, dtype=torch.float64), shift_back
        self.matrix[0, 0], self.matrix[0, 3] = 2, centre

    def __call__(self, item):
        result = (item["image"][:, ::2] + item["image"][:, 1::2]) / 2
        result.affine = item["image"].affine @ self.matrix
        self.push_transform(result, orig_size=item["image"].shape[1:])
        return {**item, "image": result}

    def inverse(self, item):
        self.pop_transform(item["image"])
        result = item["image"].repeat_interleave(2, 1).roll(self.shift_back, 2)
        result.affine = item["image"].affine @ self.matrix.inverse()
        return {**item, "image": result}


def test_a_users_invertible_transform_is_held_to_its_affine_and_its_inverse():
    report = mi.check(mi.Compose([mi.Flipd("image", 1), Halved(0.5)]), head())
    assert_ok(report)
    assert report.findings[2].error_voxels == pytest.approx(0.5, abs=1e-4)
    assert report.in_view["image"] == 1
    finding = assert_fault(Halved(3), "affine is wrong: the voxels are 2.5 voxels (2.5 mm)")
    assert (finding.inverts, finding.affine_agrees) == (True, False)
    assert_fault(Halved(0), "affine is wrong: the voxels are 0.5 voxels")
    finding = assert_fault(Halved(0.5, shift_back=2), "its inverse leaves the voxels")
    assert (finding.inverts, finding.affine_agrees) == (False, True)


def with_stale_affine(transform):
    def apply(scan):
        result = transform(scan)
        result.affine = scan.affine
        return result

    return on_image(apply)


@pytest.mark.parametrize(
    "step",
    [with_stale_affine(mt.Flip(0)), with_stale_affine(mt.CropForeground()), mt.Transposed("image", (0, 2, 1, 3))],
)
def test_a_wrong_affine_is_a_fault(step):
    assert assert_fault(step, "its affine is wrong").affine_agrees is False


@pytest.mark.parametrize("step", [mt.ToTensord("image"), mt.ToNumpyd("image")])
def test_erasing_the_trace_is_a_fault(step):
    assert_fault(step, "drops the affine or the trace")


@pytest.mark.parametrize(
    "step",
    [
        mi.Spacingd(KEYS, 1.5),
        mt.RandAffined(KEYS, prob=0.01, rotate_range=0.3),
        lambda item: {**item, "label": mt.Spacing(1.5)(item["label"]).to(torch.uint8)},
    ],
)
def test_interpolated_labels_are_a_fault(step):
    assert assert_fault(step, "interpolates labels").key == "label"


def test_labels_are_told_by_name_and_values_or_by_the_argument():
    label, spacing = head()["label"], mi.Spacing(1.5)
    assert_ok(mi.check(spacing, label))
    assert not mi.check(spacing, label, labels=True)
    assert not mi.check(spacing, label.to(torch.uint8))
    assert not mi.check(mi.Spacingd("organs", 1.5), {"organs": label}, labels="organs")
    assert_ok(mi.check(mi.Spacingd("label", 1.5), {"label": label}, labels=()))
    rounded = mi.Compose([mi.Spacingd("mask", 1.5), mi.AsDiscreted("mask", threshold=0.5)])
    assert_ok(mi.check(rounded, {"mask": label.clamp(0, 1)}))
    assert not mi.check(rounded, {"mask": label})


@pytest.mark.parametrize("between", [mi.Identityd("label"), mi.MapLabelValued("label", [1, 5], [2, 1])])
def test_dice_and_the_share_lost_are_those_of_the_real_round_trip(between):
    sample = head()
    spacing, crop = mi.Spacingd(KEYS, 2.5, mode=MODES), mi.SpatialCropd(KEYS, roi_slices=[slice(3, None)])
    report = mi.check(mi.Compose([spacing, between, crop]), sample)
    result = crop(spacing(sample))["label"]
    truth, back = values(sample["label"]), values(mi.invert(result))
    dice = {c: 2 * ((truth == c) & (back == c)).sum() / ((truth == c).sum() + (back == c).sum()) for c in (1, 5)}
    assert report.dice == {"label": pytest.approx(dice)}
    assert report.findings[-1].lost == pytest.approx(1 - values(mi.coverage(result)).mean())
    assert f"1: {dice[1]:.3f}, 5: {dice[5]:.3f}" in str(report)


def test_monais_biased_nearest_gets_a_note():
    report = mi.check(mt.Resized("label", (8, 9, 6), mode="nearest"), head())
    assert_ok(report)
    assert "nearest-exact" in report.findings[1].notes[0]


def test_a_missing_channel_axis_is_a_fault(files):
    assert "ensure_channel_first" in mi.check(mi.Compose([mi.LoadImaged(KEYS), mi.Flipd(KEYS, 0)]), files).faults[0]


@pytest.mark.parametrize("library", [mi, mt])
def test_nothing_is_disturbed_or_written(library, files, tmp_path):
    def build():
        hidden = library.Compose([library.RandFlipd(KEYS, 0.5), library.SaveImaged("label", output_dir=tmp_path / "a")])
        steps = [library.RandRotated("image", 0.4, prob=0.5), lambda item: hidden(item)]
        hidden.set_random_state(1)
        saver = library.SaveImaged("image", output_dir=tmp_path / "b", print_log=False)
        return library.Compose([*steps, on_image(lambda x: x.add_(torch.rand(1))), saver]).set_random_state(0)

    def global_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    def results(pipeline):
        return [values(pipeline(copy.deepcopy(sample))["image"]) for _ in range(3)]

    sample, audited, untouched = head((9, 8, 7)), build(), build()
    states, torch_state = global_states(), torch.get_rng_state()
    assert_ok(mi.check(audited, sample))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["image.nii", "label.nii"]
    assert global_states() == states
    assert torch.equal(sample["image"], head((9, 8, 7))["image"])
    assert sample["image"].applied_operations == []
    found = results(audited)
    torch.set_rng_state(torch_state)
    np.testing.assert_array_equal(found, results(untouched))
    assert list((tmp_path / "b").iterdir())


def test_names_stay_text():
    report = mi.check(mt.Lambdad("<b>\n", lambda x: x.flip(1)), {"<b>\n": MetaTensor(torch.rand(1, 6, 7))})
    assert r"0 Lambdad  <b>\n  6x7" in str(report)
    assert "<b>" not in report._repr_html_()
    assert "FAULT in step 0 Lambdad, key &#x27;&lt;b&gt;" in report._repr_html_()


@pytest.mark.parametrize(
    ("pipeline", "sample", "labels", "message"),
    [
        ([mi.Flip(0)], head()["image"], None, "`pipeline` must be a transform.*Compose"),
        (mi.Compose(), {"image": "scan.nii"}, None, "`sample` gave no image"),
        (mt.Compose([mt.Flipd("ct")]), head(), None, "step 0 Flipd fails on `sample`, with KeyError.*ct"),
        (mi.Flipd("image"), head(), "seg", "`labels` must name images.*'seg'"),
    ],
)
def test_bad_input_is_named(pipeline, sample, labels, message):
    with pytest.raises(mi.MonaiInvError, match=message):
        mi.check(pipeline, sample, labels=labels)
