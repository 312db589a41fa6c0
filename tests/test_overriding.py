"""A change to a transform takes effect or is refused; it is never ignored."""

import pytest

import monai_inv as mi
from tests.images import ramp


@pytest.mark.parametrize(
    ("base", "hook", "arguments"),
    [
        (mi.RandSpatialCrop, "randomize", [4]),
        (mi.RandRotate90d, "randomize", ["image"]),
        (mi.SpatialPad, "compute_pad_width", [4]),
        (mi.NormalizeIntensity, "_mean", []),
    ],
)
def test_a_hook_that_only_monai_calls_is_refused(base, hook, arguments):
    with pytest.raises(mi.MonaiInvError, match=f"Mine overrides `{hook}`.*monai.transforms.{base.__name__}"):
        type("Mine", (base,), {hook: lambda *_: None})(*arguments)


def test_a_subclass_may_call_its_own_hook_and_keep_its_own_attributes():
    class Mine(mi.SpatialPad):
        def compute_pad_width(self):
            self.padder = 3

        def __call__(self, image):
            self.compute_pad_width()
            return super().__call__(image) * self.padder

    assert Mine(4)(ramp()).max() == 3 * ramp().max()


@pytest.mark.parametrize("base", [mi.RandRotate, mi.RandomSpatialTransform])
def test_an_overridden_randomize_is_refused_even_if_the_subclass_calls_it(base):
    class Mine(base):
        def randomize(self, data=None):
            self._do_transform = True

        def __call__(self, image):
            self.randomize()
            return super().__call__(image)

    with pytest.raises(mi.MonaiInvError, match=r"Mine overrides `randomize`.*rename it"):
        Mine(prob=0)
    with pytest.raises(mi.MonaiInvError, match="`randomize` cannot be changed"):
        base(prob=0).randomize = print


@pytest.mark.parametrize(
    ("transform", "name"),
    [
        (mi.Spacingd("image", 1), "mode"),
        (mi.RandRotate(), "range_x"),
        (mi.RandAffine(), "rotate_range"),
        (mi.CenterSpatialCropd("image", 8), "cropper"),
    ],
)
def test_an_argument_that_is_not_kept_cannot_be_set(transform, name):
    with pytest.raises(mi.MonaiInvError, match=f"`{name}` cannot be changed later"):
        setattr(transform, name, 0)


def test_an_argument_that_is_kept_can_be_set():
    resize, flip = mi.Resize(4), mi.RandFlipd("image", 0, 0)
    resize.spatial_size, flip.prob = (3, 4, 5), 1
    assert resize(ramp()).shape == (3, 3, 4, 5)
    assert flip({"image": ramp()})["image"][0, 0, 0, 0] == 19


def test_a_key_that_is_added_later_is_transformed():
    resize = mi.Resized("image", 4)
    resize.keys = ("image", "label")
    assert resize({"image": ramp(), "label": ramp()})["label"].shape == (3, 4, 4, 4)


def test_a_key_that_stays_keeps_its_own_mode():
    spacing = mi.Spacingd(("image", "label"), 1.3, mode=("bilinear", "nearest"))
    with pytest.raises(mi.MonaiInvError, match=r"none for \['mask'\]"):
        spacing.keys = ("image", "label", "mask")
    spacing.keys = ["label"]
    assert spacing({"label": ramp()})["label"].applied_operations[0]["mode"] == "nearest"


def test_a_hook_that_is_monais_own_may_be_overridden():
    pipeline = type("Mine", (mi.Compose,), {"randomize": lambda *_: None})([mi.Flip(0)])
    assert pipeline(ramp())[0, 0, 0, 0] == 19
