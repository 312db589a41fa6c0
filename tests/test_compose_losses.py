"""Steps that erase a trace, or that hand an image the trace of another."""

import monai.transforms as mt
import pytest
import torch

import monai_inv as mi
from tests.images import assert_restored, noise, ramp

ERASERS = {
    "ToNumpyd": mt.ToNumpyd("image"),
    "Lambdad": mt.Lambdad("image", lambda image: image.numpy()),
    "<lambda>": lambda item: item | {"image": item["image"].numpy()},
}


@pytest.mark.parametrize("eraser", ERASERS)
@pytest.mark.parametrize(
    "later", [mi.Flipd("image", 1), mt.Flipd("image", 1), mi.RandSpatialCropSamplesd("image", 9, 2)]
)
def test_an_erased_trace_is_not_half_undone(eraser, later):
    pipeline = mi.Compose([mi.Flipd("image", 0), ERASERS[eraser], later])
    result = pipeline({"image": ramp()})
    item = result[-1] if isinstance(result, list) else result
    for undo in (lambda: mi.invert(item["image"]), lambda: pipeline.inverse(item)):
        with pytest.raises(mi.TraceError, match=f"cannot undo {eraser}.*erased the trace"):
            undo()
    assert mi.Compose([later]).inverse(item)["image"].shape == ramp().shape


def test_a_plain_array_before_anything_moved_loses_no_step():
    image = mi.Compose([mt.ToNumpy(), mi.Flip(0)])(ramp())
    assert torch.equal(mi.invert(image), ramp())


@pytest.mark.parametrize("back", [[], [mt.ToMetaTensord("image"), mi.Flipd("image", 1)]])
def test_a_trace_that_is_kept_beside_the_image_is_whole(back):
    pipeline = mi.Compose([mi.Flipd("image", 0), mt.FromMetaTensord("image"), *back])
    assert_restored(pipeline.inverse(pipeline({"image": ramp()}))["image"], ramp())


def test_an_unrecorded_reshaping_is_named():
    steps = [mt.AsChannelLastd("image"), mt.EnsureChannelFirstd("image", channel_dim=-1)]
    pipeline = mi.Compose([mi.Flipd("image", 0), *steps, mi.Flipd("image", 1)])
    with pytest.raises(mi.TraceError, match="cannot undo AsChannelLastd"):
        pipeline.inverse(pipeline({"image": ramp()}))


def test_a_masked_image_keeps_its_own_trace():
    def masked(item):
        return item | {"image": item["label"] * item["image"]}

    keys = ("image", "label")
    pipeline = mi.Compose([mi.Flipd(keys, 0), mi.ScaleIntensityd("image"), masked, mi.BorderPadd(keys, 1)])
    restored = pipeline.inverse(pipeline({"image": ramp(), "label": ramp()[:1] * 0 + 1}), intensity=True)
    assert_restored(restored["image"], ramp())


def test_joined_images_keep_their_own_intensities():
    parts, join = {"a": noise(channels=1), "b": 100 * noise(seed=1)}, mt.ConcatItemsd(("a", "b"), "image")
    image = mi.Compose([mi.NormalizeIntensityd(("a", "b")), join, mi.Flipd("image")])(parts)["image"]
    assert_restored(mi.invert(image, intensity=True), torch.cat(list(parts.values())))
    image = mi.Compose([mi.NormalizeIntensityd("a"), join])(parts)["image"]
    with pytest.raises(mi.TraceError, match="joined"):
        mi.invert(image, intensity=True)
