"""In our `Compose`, a step that changes an image without an entry gets one, so that an inverse is right or loud."""

import monai.transforms as mt
import pytest
import torch

import monai_inv as mi
from tests.images import assert_restored, image, noise, ramp

SHAPE = (12, 12, 9)


def flip_in_place(data):
    return data.copy_(data.flip(2))


def create_lesion():
    mask = torch.zeros(1, 40, 40, 40)
    mask[0, 3, 4, 5] = 1
    return image(mask)


MOTIONS = {
    "flip": lambda data: data.flip(1),
    "transpose": lambda data: data.transpose(1, 2),
    "transpose to another shape": lambda data: data.transpose(1, 3),
    "roll": lambda data: data.roll(1, 3),
    "flip and scale": lambda data: data.flip(3) * 2 + 1,
    "in place": flip_in_place,
    "roll and cast": lambda data: data.roll(5, 1).double(),
    "before a recorded step": lambda data: mi.NormalizeIntensity()(mi.BorderPad(1)(data.flip(1))),
}
VALUE_CHANGES = {
    "negate": lambda data: -data,
    "threshold": lambda data: (data > data.mean()).float(),
    "noise": lambda data: data + torch.randn(data.shape, generator=torch.Generator().manual_seed(0)),
    "in place": lambda data: data.mul_(2),
    "reverse channels": lambda data: data.flip(0),
}


@pytest.mark.parametrize("source", [ramp(SHAPE), noise(SHAPE)], ids=["ramp", "noise"])
@pytest.mark.parametrize("function", MOTIONS.values(), ids=MOTIONS)
@pytest.mark.parametrize("wrap", [lambda function: function, mt.Lambda], ids=["function", "Lambda"])
def test_a_function_that_rearranges_voxels_is_refused(wrap, function, source):
    pipeline = mi.Compose([wrap(function), mi.BorderPad(1)])
    result = pipeline(source.clone())
    for invert in (mi.invert, pipeline.inverse):
        with pytest.raises(mi.TraceError, match=r"It rearranged the voxels|It turned shape"):
            invert(result)


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.long, lambda data: data / 255])
def test_a_flip_of_one_voxel_is_seen(convert):
    with pytest.raises(mi.TraceError, match="rearranged"):
        mi.invert(mi.Compose([lambda data: convert(data.flip(1))])(create_lesion()))


@pytest.mark.parametrize(
    "steps",
    [[lambda data: data.flip(0)[None]], [lambda data: data.permute(2, 1, 0), mi.EnsureChannelFirst()]],
    ids=["flip", "permute"],
)
def test_motion_before_the_channel_axis_exists(steps, tmp_path):
    mi.write_nifti(tmp_path / "scan.nii", noise(channels=1), ramp().affine)
    with pytest.raises(mi.TraceError, match="cannot undo <lambda>"):
        mi.invert(mi.Compose([mi.LoadImage(), *steps, mi.Flip(1)])(tmp_path / "scan.nii"))


def test_motion_into_a_new_key_is_refused_and_a_recorded_one_is_not():
    def add_views(item):
        return item | {"flipped": item["image"].flip(1), "recorded": mi.Flip(0)(item["image"])}

    item = mi.Compose([mi.BorderPadd("image", 1), add_views])({"image": noise()})
    assert torch.equal(mi.invert(item["recorded"]), noise())
    with pytest.raises(mi.TraceError, match="rearranged"):
        mi.invert(item["flipped"])


def test_selecting_one_of_two_mirrored_channels_is_no_motion():
    left = (ramp()[:1] < 6).float()
    result = mi.Compose([lambda data: data[1:], mi.Flip(1)])(torch.cat([left, left.flip(1)]))
    assert torch.equal(mi.invert(result), left.flip(1))


@pytest.mark.parametrize("source", [ramp(), ramp().numpy()], ids=["MetaTensor", "array"])
@pytest.mark.parametrize(
    "step",
    [
        mt.ScaleIntensity(),
        mt.Activations(sigmoid=True),
        lambda data: data / 100,
        lambda data: mi.BorderPad(1)(data / 100),
    ],
    ids=["MONAI", "activation", "function", "beside a recorded step"],
)
def test_the_first_step_is_recorded_too(step, source):
    pipeline = mi.Compose([step, mi.Flip(0)])
    assert pipeline.inverse(pipeline(source)).applied_operations == []
    with pytest.raises(mi.TraceError, match="Leave out intensity=True"):
        mi.invert(pipeline(source), intensity=True)


@pytest.mark.parametrize(
    "function", [MOTIONS["flip"], MOTIONS["transpose to another shape"]], ids=["flip", "transpose"]
)
def test_a_lambda_with_an_inverse_is_undone_by_its_pipeline_only(function):
    pipeline = mi.Compose([mt.Lambdad("image", function, inv_func=function), mi.Flipd("image", 1)])
    item = pipeline({"image": ramp()})
    assert torch.equal(pipeline.inverse(item)["image"], ramp())
    with pytest.raises(mi.TraceError, match=r"Use Invertd or Compose\.inverse"):
        mi.invert(item["image"])


@pytest.mark.parametrize("source", [ramp(SHAPE), noise(SHAPE)], ids=["ramp", "noise"])
@pytest.mark.parametrize("function", VALUE_CHANGES.values(), ids=VALUE_CHANGES)
def test_a_function_that_changes_values_is_refused_only_with_intensity(function, source):
    pipeline = mi.Compose([function, mi.Flip(0)])
    result = pipeline(source.clone())
    assert torch.equal(mi.invert(result), function(source.clone()))
    assert pipeline.inverse(result).applied_operations == []
    with pytest.raises(mi.TraceError, match="Leave out intensity=True"):
        mi.invert(result, intensity=True)


@pytest.mark.parametrize(
    "step",
    [
        mt.ShiftIntensityd("image", 1.0),
        mt.RandCoarseDropoutd("image", 1, 1, fill_value=-5, prob=1),
        mt.Compose([mt.Flipd("image", 1), mt.GaussianSmoothd("image", 1)]),
    ],
    ids=lambda step: type(step).__name__,
)
def test_monais_intensity_steps_are_refused_with_intensity(step):
    pipeline = mi.Compose([step, mi.NormalizeIntensityd("image"), mi.Flipd("image", 0)])
    item = pipeline({"image": ramp()})
    assert pipeline.inverse(item)["image"].applied_operations == []
    with pytest.raises(mi.TraceError, match=f"cannot undo {type(step).__name__}"):
        pipeline.inverse(item, intensity=True)


@pytest.mark.parametrize(
    "step",
    [
        mt.RandShiftIntensityd("image", 1.0, prob=0),
        mt.ShiftIntensityd("other", 1.0),
        mt.Lambdad("image", lambda data: data.double()),
        mt.Lambdad("image", lambda data: data + 3, inv_func=lambda data: data - 3),
    ],
    ids=["not drawn", "other key", "cast", "with inverse"],
)
def test_steps_that_leave_nothing_to_undo_are_not_refused(step):
    pipeline = mi.Compose([mi.NormalizeIntensityd("image"), step, mi.Flipd("image", 0)])
    item = pipeline({"image": ramp(), "other": ramp()})
    assert_restored(mi.Invertd("image", pipeline, intensity=True)(item)["image"], ramp())


def test_a_joined_image_has_the_unrecorded_steps_of_each_part():
    steps = [mi.Flipd(["a", "b"], 0), mt.ShiftIntensityd("b", 1.0), mt.ConcatItemsd(["a", "b"], "joined")]
    with pytest.raises(mi.TraceError, match="cannot undo ConcatItemsd"):
        mi.invert(mi.Compose(steps)({"a": ramp(), "b": ramp()})["joined"], intensity=True)
