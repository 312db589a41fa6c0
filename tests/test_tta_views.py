"""What may be a view, what may not, and when left and right trade places."""

import monai.transforms as mt
import numpy as np
import pytest
import torch

import monai_inv as mi
from tests.images import AFFINES, assert_on_grid, image, noise, ramp, values

SHAPE = (12, 14, 10)


def unchanged(batch):
    return batch


class Shift(mt.InvertibleTransform):
    """A user's own transform, whose inverse pads."""

    def __call__(self, data):
        shifted = data.clone()
        shifted[:, :-2] = data[:, 2:]
        self.push_transform(shifted)
        return shifted

    def inverse(self, data):
        self.pop_transform(data)
        restored = torch.zeros_like(data)
        restored[:, 2:] = data[:, :-2]
        return restored


def random_mirrors(library):
    return [library.RandFlipd("image", 0.5, 0), library.RandRotate90d("image", 0.7)]


UNDOABLE = {
    "ours": mi.Compose([mi.RandAxisFlip(0.8), mi.RandSpatialCrop((8, 9, 7), random_size=True)]),
    "MONAI's": mt.Compose([mt.RandAxisFlip(0.8), mt.RandSpatialCrop((8, 9, 7), random_size=True)]),
    "our dictionary": mi.Compose(random_mirrors(mi)),
    "MONAI's dictionary": mt.Compose(random_mirrors(mt)),
    "MONAI's, lazily": mt.Compose(random_mirrors(mt), lazy=True),
    "MONAI's, left pending": mt.RandFlip(0.5, 1, lazy=True),
    "mixed": mt.Compose([mi.Flipd("image", 2), mi.Compose(random_mirrors(mt)), mi.RandFlipd("image", 0.5, 1)]),
    "our choice": mi.OneOf([mt.Flip(0), mi.Rotate90(), mi.SomeOf([mi.Flip(1), mi.Flip(2)])]),
    "MONAI's choice": mt.OneOf([mt.Flipd("image", 0), mi.Rotate90d("image")]),
    "our sampler": mi.RandSpatialCropSamples((8, 9, 7), 4),
    "MONAI's sampler": mt.Compose([mt.RandSpatialCropSamplesd("image", (8, 9, 7), 4), *random_mirrors(mi)]),
    "a function of transforms": lambda x: mi.RandAxisFlip(1)(mt.Rotate90()(x)),
    "a foreign inverse": mi.Compose([mi.RandFlip(0.5, 0), Shift(), mi.RandFlip(0.5, 1)]),
    "a function and a foreign inverse": mi.Compose([lambda x: mi.Flip(2)(x), Shift(), mi.RandFlip(0.5, 1)]),
}


@pytest.mark.parametrize("views", UNDOABLE.values(), ids=UNDOABLE)
def test_any_view_is_undone(views):
    source = mi.Flip(0)(ramp(SHAPE))
    result = mi.TTA(unchanged, views, 6, batch_size=4)(source)
    seen = values(result.count)[0] > 0
    assert_on_grid(result.mean, source)
    assert int(result.count.max()) == 6
    np.testing.assert_array_equal(values(result.mean)[:, seen], values(source)[:, seen])
    assert result.mean.applied_operations == source.applied_operations and not values(result.vvc).any()


def test_what_a_foreign_inverse_pads_is_not_seen():
    count = values(mi.TTA(unchanged, [Shift()])(ramp(SHAPE)).count)
    assert not count[:, :2].any() and count[:, 2:].all()


@pytest.mark.parametrize("brighter", [mt.ShiftIntensity(2), mt.Lambda(lambda x: x + 2), lambda x: x.add_(2)])
def test_intensity_views_are_not_undone_on_predictions_and_leave_the_input_alone(brighter):
    source = ramp(SHAPE)
    result = mi.TTA(unchanged, [brighter, mi.Compose(), mi.ScaleIntensityRange(0, 1, 4, 5)])(source)
    np.testing.assert_array_equal(values(source), values(ramp(SHAPE)))
    np.testing.assert_array_equal(values(result.mean), values(source) + 2)


def test_dictionaries_and_plain_arrays():
    source, label = ramp(SHAPE), image(torch.zeros(1, *SHAPE))
    label[0, 6, 7, 5] = 1
    views = mi.RandCropByPosNegLabeld(["scan", "label"], "label", (4, 4, 4), neg=0, num_samples=2)
    result = mi.TTA(unchanged, views, 3, key="scan")({"scan": source, "label": label})
    assert int(result.count[0, 6, 7, 5]) == 3 and int((result.count > 0).sum()) == 64
    for data in ({"image": source}, values(source), source.as_tensor()):
        np.testing.assert_array_equal(values(mi.TTA(unchanged, mi.mirror_views())(data).mean), values(source))


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (mt.Rand3DElastic((2, 3), (20, 40), prob=1), "Use monai_inv.Rand3DElastic"),
        (mi.Compose([mt.RandGridDistortiond("image", prob=1)]), "Use monai_inv.RandGridDistortiond"),
        (lambda x: x.flip(1), "moved voxels without leaving an entry"),
        (mi.Compose([mi.Flip(1), mt.Lambda(lambda x: x.roll(1, 3))]), "It rearranged the voxels"),
        (lambda x: x[:, 1:], "changed the grid without leaving an entry"),
        (lambda x: mi.Flip(0)(x).as_tensor(), "must give a MetaTensor"),
        (mt.Compose([mt.Flip(0), mt.ToTensor()]), "MONAI's ToTensor"),
        (mt.Lambda(lambda x: x.flip(1) + 3, inv_func=lambda x: x.flip(1) - 3), "changes the values"),
        (mi.Flipd("label", 0, allow_missing_keys=True), "the image is under 'image'"),
    ],
)
def test_a_view_that_cannot_be_undone_is_an_error(view, message):
    with pytest.raises(mi.MonaiInvError, match=message):
        mi.TTA(unchanged, [view])(noise(SHAPE))


@pytest.mark.parametrize(
    ("views", "count", "determinants"),
    [
        (mi.mirror_views(), 8, {-1, 1}),
        (mi.mirror_views((0, -1)), 4, {-1, 1}),
        (mi.rotation_views(), 4, {1}),
        (mi.rotation_views((0, 1, 2)), 24, {1}),
    ],
)
def test_the_fixed_views_all_differ_and_start_with_the_plain_image(views, count, determinants):
    source = ramp(SHAPE, np.eye(4))
    matrices = [values(view(source).affine)[:3, :3] for view in views]
    assert len(views) == len({(matrix + 0.0).tobytes() for matrix in matrices}) == count
    assert {round(np.linalg.det(matrix)) for matrix in matrices} == determinants
    np.testing.assert_array_equal(matrices[0], np.eye(3))


@pytest.mark.parametrize(("make", "axes"), [(mi.mirror_views, (0, 0)), (mi.mirror_views, 3), (mi.rotation_views, (1,))])
def test_bad_axes(make, axes):
    with pytest.raises(mi.GeometryError, match="`axes` must name"):
        make(axes)


def test_a_mirror_along_an_axis_that_the_image_lacks_is_an_error_if_it_was_named():
    with pytest.raises(mi.GeometryError, match="from 0 to 1"):
        mi.TTA(unchanged, mi.mirror_views((0, 2)))(noise((8, 9)))


@pytest.mark.parametrize("name", AFFINES)
def test_a_model_that_tells_sides_by_position_is_right_under_all_mirrors(name):
    source = noise(SHAPE, AFFINES[name])
    axis = 2 if name == "sagittal" else 0

    def sides(batch):
        is_low = torch.from_numpy(np.indices(SHAPE)[axis] < SHAPE[axis] // 2)
        return torch.stack([1 - batch[:, 0], batch[:, 0] * is_low, batch[:, 0] * ~is_low], dim=1)

    plain = values(sides(source.as_tensor()[None])[0])
    result = mi.TTA(sides, mi.mirror_views(), swap_channels=[(1, 2)])(source)
    np.testing.assert_array_equal(values(result.mean), plain)
    assert not values(result.vvc).any()
    assert np.abs(values(mi.TTA(sides, mi.mirror_views())(source).mean) - plain).max() > 0.4


@pytest.mark.parametrize(
    ("view", "swaps"),
    [
        (mi.Flip(0), True),
        (mt.RandFlipd("image", 1, (0, 1)), True),
        (mi.Flip(1), False),
        (mi.Compose([mi.Flip(0), mi.Flip(0)]), False),
        (mi.Rotate90(2), False),
        (mi.Rotate((0, 0, np.pi)), False),
        (mi.Compose([mi.Rotate90(), mi.Flip(0)]), False),
        (mi.Compose([mi.Rotate90(), mi.Flip(1)]), True),
        (mi.Affine((0.2, 0, 0.3), scale_params=(-1, 1, 1), image_only=True), True),
        (mi.Affine((0.2, 0, 0.3), scale_params=(1, -1, 1), image_only=True), False),
        (mi.Orientation("RAS"), True),
    ],
)
def test_mirrors_of_the_left_right_axis_swap_and_turns_never_do(view, swaps):
    scores = torch.tensor([[0.0, 1.0, 2.0]])
    for model in (lambda batch: scores, lambda batch: scores.view(1, 3, 1, 1, 1).expand(-1, -1, *batch.shape[2:])):
        mean = mi.TTA(model, [view], swap_channels=[(2, 1)])(noise(SHAPE)).mean
        assert values(mean).reshape(3, -1).max(axis=1).tolist() == ([0, 2, 1] if swaps else [0, 1, 2])


def test_a_sagittal_slice_has_no_sides_to_swap():
    source = noise((8, 9), AFFINES["sagittal"])
    result = mi.TTA(unchanged, mi.mirror_views(), swap_channels=[(0, 1)])(source)
    np.testing.assert_array_equal(values(result.mean), values(source))


@pytest.mark.parametrize(
    ("pairs", "view", "data", "message"),
    [
        ((0, 1), mi.Flip(0), noise(SHAPE), "must be pairs"),
        ([(0, 1), (1, 2)], mi.Flip(0), noise(SHAPE), "each named once"),
        ([(1, 2)], mi.Flip(1), noise(SHAPE), "channels 0 to 1"),
        ([(0, 1)], mi.Flip(0), torch.zeros(2, *SHAPE), "from the affine"),
        ([(0, 1)], mi.Transpose((0, 2, 1, 3)), noise(SHAPE), "cannot tell"),
        ([(0, 1)], Shift(), noise(SHAPE), "its entry does not say"),
    ],
)
def test_sides_that_cannot_be_swapped(pairs, view, data, message):
    with pytest.raises(mi.MonaiInvError, match=message):
        mi.TTA(unchanged, [view], swap_channels=pairs)(data)
