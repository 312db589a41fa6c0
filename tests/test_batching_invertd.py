"""`Invertd` and `BatchInverseTransform` after a loader, and the mistakes that are made with them."""

import pytest
import torch

import monai_inv as mi
from tests.batches import assert_restored, pipeline, scan

MIRROR = mi.Compose([mi.Flipd("image", 0)])
INVERTD = mi.Invertd("pred", MIRROR, orig_keys="image")


def predicted(pre=MIRROR):
    item = pre({"image": scan()})
    return item | {"pred": item["image"] * 1}


@pytest.mark.parametrize("transform", [lambda item: MIRROR(item), torch.nn.Identity(), mi.Compose, "image", None])
@pytest.mark.parametrize(
    "make", [lambda transform: mi.Invertd("pred", transform, "image"), mi.Invert, mi.BatchInverseTransform]
)
def test_what_is_no_pipeline_is_refused_rather_than_undoing_nothing(make, transform):
    with pytest.raises(mi.MonaiInvError, match=r"`transform` must be the pipeline to undo.*got .*arguments swapped"):
        make(transform)


def test_a_second_inverse_does_not_mirror_the_data_again():
    once = INVERTD(predicted())
    assert_restored(once["pred"], scan())
    for data in (once, predicted() | {"pred": scan()}):
        with pytest.raises(mi.GeometryError, match=r"key 'pred'.*already on the grid.*only once"):
            INVERTD(data)


def test_a_prediction_with_no_affine_follows_the_trace_and_one_with_another_images_is_refused():
    item = predicted()
    assert_restored(INVERTD(item | {"pred": mi.EnsureType()(item["image"].as_tensor())})["pred"], scan())
    item["pred"] = scan(1, scan().shape[1:]).copy_(item["image"])
    with pytest.raises(mi.GeometryError, match=r"key 'pred'.*expected the preprocessed.*ignore_affine=True"):
        INVERTD(item)
    assert_restored(mi.Invertd("pred", INVERTD.transform, "image", ignore_affine=True)(item)["pred"], scan())


@pytest.mark.parametrize(
    ("image", "pred", "device", "expected"),
    [("meta", "cpu", None, "cpu"), ("cpu", "meta", None, "meta"), ("cpu", "cpu", "meta", "meta")],
)
def test_the_result_is_on_the_predictions_device_unless_one_is_named(image, pred, device, expected):
    item = predicted(pipeline())
    data = {"image": item["image"].to(image), "pred": item["pred"].to(pred)}
    result = mi.Invertd("pred", pipeline(), "image", device=device)(data)["pred"]
    assert result.device.type == expected and result.shape == scan().shape


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keys": "out"}, r"no key 'out'; it has \['image', 'pred'\]. Set `keys`"),
        ({"orig_keys": "ct"}, r"no key 'ct'; it has \['image', 'pred'\]. Set `orig_keys`"),
        ({"keys": MIRROR, "transform": "pred"}, "got 'pred'. Are the arguments swapped"),
        ({"nearest_interp": "bilinear"}, "`nearest_interp` must be True or False, got 'bilinear'. Pass it as `mode`"),
        ({"post_func": "argmax"}, "`post_func` must be a function or None, got 'argmax'"),
        ({"argmax": [True, False]}, r"`argmax` must be one value, or one for each of the keys.*\[True, False\]"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(mi.MonaiInvError, match=message):
        mi.Invertd(**{"keys": "pred", "transform": MIRROR, "orig_keys": "image", **arguments})(predicted())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda item: item | {"pred": (item["pred"],) * 2}, "key 'pred'.*got tuple.*pick the element"),
        (lambda item: item | {"pred": item["pred"][0]}, "key 'pred'.*Add the channel axis"),
        (lambda item: mi.list_data_collate([item] * 3), "key 'pred'.*got a batch.*decollate_batch"),
        (lambda item: [item], "got list. Call it on each item"),
    ],
)
def test_bad_data(mistake, message):
    with pytest.raises(mi.MonaiInvError, match=message):
        INVERTD(mistake(predicted()))
