"""Transforms whose inverse a user wrote."""

import monai.transforms as mt
import numpy as np
import pytest
import torch

import monai_inv as mi
from tests.images import assert_restored, noise, ramp


class Rolld(mt.MapTransform, mt.InvertibleTransform):
    """It keeps its distance in the dictionary, and moves a coordinate too."""

    def __init__(self, keys, axis):
        super().__init__(keys)
        self.axis, self.name = axis, f"distance {axis}"

    def __call__(self, item):
        rolled = {key: item[key].roll(3, self.axis) for key in self.keys}
        return item | rolled | {self.name: 3, "place": item["place"] + 3}

    def inverse(self, item):
        distance = item.pop(self.name)
        rolled = {key: item[key].roll(-distance, self.axis) for key in self.key_iterator(item)}
        return item | rolled | {"place": item["place"] - distance}


class Negated(mt.MapTransform, mt.InvertibleTransform):
    def __call__(self, item):
        return item | {key: -item[key] for key in self.keys}

    def inverse(self, item):
        return self(item)


KEYS = ("image", "label")


def item():
    return {"image": ramp(), "label": noise(), "place": 1, "age": np.array(40.0)}


@pytest.mark.parametrize("container", [mi.Compose, mi.RandomOrder])
@pytest.mark.parametrize("seed", range(4))
def test_each_inverse_gets_the_whole_dictionary_once(container, seed):
    steps = [Rolld(KEYS, 1), mi.Flipd(KEYS, (0, 1)), Rolld("label", 2), Rolld(KEYS, 3)]
    pipeline = mi.Compose([Negated("age"), container(steps), mi.Flipd("image")]).set_random_state(seed)
    transformed = pipeline(item())
    restored = pipeline.inverse(transformed)
    assert restored.keys() == item().keys() and (restored["place"], restored["age"]) == (1, 40)
    assert all(torch.equal(restored[key], item()[key]) for key in KEYS)
    assert transformed["distance 1"] == 3


def test_invertd_and_tta_hand_on_the_values_that_are_no_images():
    pipeline = mi.Compose([Rolld(KEYS, 1), mi.Flipd(KEYS, 0)])
    transformed = pipeline(item())
    restored = mi.Invertd("pred", pipeline, "image")(transformed | {"pred": transformed["image"].as_tensor()})
    assert torch.equal(restored["pred"], ramp()) and restored["place"] == 4
    assert torch.equal(mi.TTA(lambda batch: batch, [pipeline], statistics="mean")(item()).mean, ramp())


def mirrored(image):
    return image.flip(1)


@pytest.mark.parametrize(
    "step",
    [
        mt.RandLambdad("image", mirrored, mirrored, prob=0),
        mt.RandLambdad("image", mirrored, mirrored, prob=1),
        mt.Lambdad("image", mirrored, mirrored, overwrite=False),
        mt.Lambdad("image", mirrored, mirrored, overwrite="other"),
    ],
)
def test_inv_func_is_called_only_where_func_was(step):
    pipeline = mi.Compose([step, mi.Flipd("image", 1)])
    assert torch.equal(pipeline.inverse(pipeline(item()))["image"], ramp())


def test_an_inv_func_of_values_is_an_intensity_step_for_a_prediction():
    steps = [mt.Lambdad("image", torch.log1p, torch.expm1), mt.Lambdad("image", mirrored, mirrored)]
    pipeline = mi.Compose([*steps, mi.Flipd("image", 1)])
    transformed = pipeline(item())
    transformed["pred"] = (transformed["image"] > 2).float().as_tensor()
    labels = (ramp().log1p() > 2).float()
    assert torch.equal(mi.Invertd("pred", pipeline, "image")(transformed)["pred"], labels)
    assert torch.equal(mi.Invertd("pred", pipeline, "image", intensity=True)(transformed)["pred"], labels.expm1())
    assert_restored(pipeline.inverse(transformed)["image"], ramp())


@pytest.mark.parametrize("in_a_pipeline", [False, True])
def test_an_inverse_may_call_that_of_our_class(in_a_pipeline):
    class Counted(mi.Spacingd):
        def inverse(self, item):
            return super().inverse(item) | {"undone": item.get("undone", 0) + 1}

    transform = Counted("image", 1.5)
    transform = mi.Compose([mi.Flipd("image"), transform, mi.Flipd("image", 0)]) if in_a_pipeline else transform
    restored = transform.inverse(transform(item()))
    assert_restored(restored["image"], ramp())
    assert restored["undone"] == 1


def test_a_view_may_change_intensities_with_an_inv_func():
    view = mt.Lambda(lambda image: image + 3, lambda image: image - 3)
    assert torch.equal(mi.TTA(lambda batch: batch, [view], statistics="mean")(ramp()).mean, ramp() + 3)
