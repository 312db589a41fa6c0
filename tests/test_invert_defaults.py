"""The mode and the fill that an inverse chooses from the data."""

import monai.transforms as mt
import pytest
import torch

import monai_inv as mi
from tests.images import DEVICES, noise, ramp

IMAGE = mi.Spacing(1.7)(ramp())
CROP = mi.Compose([mi.CenterSpatialCropd("image", 8)])
ITEM = CROP({"image": ramp()})
IS_UNSEEN = ~mi.coverage(ITEM["image"]).as_tensor()[0]


def create_scores(channel_count=1):
    return noise(IMAGE.shape[1:], channels=channel_count).as_tensor()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("join", [torch.stack, list])
@pytest.mark.parametrize(("value", "mode"), [(0.5, "linear"), (1.0, "nearest")])
def test_all_items_of_a_call_get_one_mode(value, mode, join, device):
    first = create_scores().round().to(device)
    second = first.clone()
    second[0, -1, -1, -1] = value
    results = mi.invert(join([first, second]), like=[IMAGE, IMAGE])
    assert torch.equal(results[0], mi.invert(first, like=IMAGE, mode=mode))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "low", "mode"),
    [
        (torch.bfloat16, 300, "linear"),
        (torch.float16, 1100, "linear"),
        (torch.bfloat16, 0, "nearest"),
        (torch.float32, 1100, "nearest"),
    ],
)
def test_a_float_too_large_for_a_fraction_is_no_evidence_of_labels(dtype, low, mode, device):
    data = (create_scores() * 200 + low).round().to(device, dtype)
    assert torch.equal(mi.invert(data, like=IMAGE), mi.invert(data, like=IMAGE, mode=mode))


@pytest.mark.parametrize("mode", ["bilinear", "cubic"])
def test_float_labels_keep_their_classes_along_their_own_trace(mode):
    spacing = mi.Spacing(1.7, mode=mode)
    labels = (spacing(noise()) * 3).floor().clamp(0, 2) * 4
    for result in (mi.invert(labels), spacing.inverse(labels)):
        assert result.unique().tolist() == [0, 4, 8]


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_an_ignore_index_is_not_the_fill(dtype):
    labels = torch.ones(1, 8, 8, 8, dtype=dtype)
    labels[0, 0, 0, 0] = -1
    for result in (
        mi.invert(labels, ITEM["image"]),
        mi.Invertd("pred", CROP, "image")(ITEM | {"pred": labels})["pred"],
    ):
        assert result[0][IS_UNSEEN].unique().tolist() == [0]


@pytest.mark.parametrize("low", [-30.5, -0.2, 0.1, 4.5])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    "steps",
    [
        [mt.Activationsd("pred", sigmoid=True), mt.AsDiscreted("pred", threshold=0.5)],
        [mi.EnsureTyped("pred"), mt.Activationsd("pred", sigmoid=True), mt.AsDiscreted("pred", threshold=0.1)],
        [
            mt.Activationsd("pred", softmax=True),
            mt.AsDiscreted("pred", threshold=0.5),
            mt.Lambdad("pred", lambda x: x[1:]),
        ],
        [mt.AsDiscreted("pred", threshold=0)],
        [mt.AsDiscreted("pred", argmax=True)],
    ],
    ids=["sigmoid", "low threshold", "softmax", "threshold", "argmax"],
)
def test_unseen_voxels_are_background_once_discretized(steps, dtype, low):
    scores = (noise((8, 8, 8)).as_tensor() * 0.8 + low).to(dtype)
    result = mi.Compose([mi.Invertd("pred", CROP, "image"), *steps])(ITEM | {"pred": scores})["pred"]
    assert not result[:, IS_UNSEEN].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_outside_our_compose_logits_get_a_negative_fill_and_probabilities_zero(dtype):
    def get_fill(value, **options):
        scores = torch.full((1, 8, 8, 8), value, dtype=dtype)
        return mi.Invertd("pred", CROP, "image", **options)(ITEM | {"pred": scores})["pred"][0][IS_UNSEEN].unique()

    assert 0.48 < get_fill(4.5).sigmoid() < 0.5
    assert get_fill(0.75) == 0 and get_fill(-2.5) == -2.5
    assert get_fill(4.0, nearest_interp=False) == 0 and get_fill(-3.0, nearest_interp=False) == -3


def test_replay_asks_what_integer_valued_floats_are():
    like = mi.Compose([mi.Spacing(1.7), mi.SpatialPad(30, value=-1000)])(ramp())
    labels = (ramp()[:1] > 5) * 4.0
    with pytest.raises(mi.MonaiInvError, match=r"label map or an image.*'nearest'.*'recorded'"):
        mi.replay(labels, like)
    assert mi.replay(labels, like, mode="nearest").unique().tolist() == [0, 4]
    assert torch.equal(mi.replay(ramp(), like, mode="recorded"), like)
    assert mi.replay(labels, mi.Flip(0)(ramp())).unique().tolist() == [0, 4]


def test_replay_pads_labels_with_zero_even_in_the_images_dtype():
    like = mi.SpatialPad(30, value=-1000)(ramp().short())
    assert mi.replay(ramp().short(), like).min() == mi.replay(ramp().short(), like, mode="linear").min() == 0
    assert mi.replay(ramp().short(), like, mode="recorded").min() == -1000
