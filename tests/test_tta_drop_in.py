"""`TestTimeAugmentation`, against MONAI's."""

import inspect

import monai.data
import monai.transforms as mt
import nibabel as nib
import numpy as np
import pytest
import torch

import monai_inv as mi
from monai_inv.tta.voting import MAX_LAYERS, Votes
from tests.images import DEVICES, affine, assert_on_grid, image, noise, ramp, values

SHAPE = (12, 14, 10)
KEYS = ("image", "label")


def tta(transform, model=lambda batch: batch, batch_size=2, **arguments):
    return mi.TestTimeAugmentation(transform, batch_size, inferrer_fn=model, progress=False, **arguments)


def restless(batch):
    return 4 * batch + torch.linspace(-2, 2, batch.shape[-1], device=batch.device)


class ScriptedFlipd(mt.RandFlipd):
    """MONAI's class seeds its transforms anew, so equal draws need a script."""

    def __init__(self, axis, script):
        super().__init__(KEYS, spatial_axis=axis)
        self.script = iter(script)

    def randomize(self, data):
        self._do_transform = next(self.script) == "1"


def test_the_signature_is_monais():
    for method in ("__init__", "__call__"):
        ours, theirs = (
            list(inspect.signature(getattr(library.TestTimeAugmentation, method)).parameters.values())
            for library in (mi, monai.data)
        )
        assert len(ours) >= len(theirs)
        for mine, other in zip(ours, theirs):
            assert mine.name == other.name and (mine.default == other.default or inspect.isfunction(other.default))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("arguments", [{}, {"post_func": lambda x: (x[:1] > 2).float()}, {"return_full_data": True}])
def test_where_every_view_sees_everything_the_numbers_are_monais(arguments, device):
    def run(library):
        transform = mt.Compose([mt.Rotate90d(KEYS), ScriptedFlipd(2, "110100"), ScriptedFlipd(0, "011001")])
        augment = library.TestTimeAugmentation(transform, 2, 0, restless, device, progress=False, **arguments)
        return augment({"image": noise(SHAPE), "label": noise(SHAPE)}, num_examples=6)

    for ours, theirs in zip(run(mi), run(monai.data), strict=True):
        np.testing.assert_allclose(values(ours), values(theirs), atol=2e-6)
        assert type(ours) is type(theirs) and getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)


@pytest.mark.parametrize("nearest", [True, False])
def test_padding_is_not_averaged_in(nearest):
    transform = mi.Compose([mi.RandSpatialCropd("image", (8, 8, 8)), mi.RandRotated("image", 0.5, prob=1)])
    augment = tta(transform.set_random_state(0), lambda batch: batch * 0 + 3, 4, nearest_interp=nearest)
    mode, mean, std, vvc = augment({"image": noise(SHAPE)}, num_examples=5)
    assert np.unique(values(mean)).tolist() == [0, 3] and not values(std).any() and vvc == 0
    np.testing.assert_array_equal(values(mode), values(mean))


@pytest.mark.parametrize("library", [mi, mt])
def test_preprocessing_runs_once_and_is_undone(library, tmp_path):
    scan, calls = ramp(SHAPE), []
    nib.save(nib.Nifti1Image(values(scan)[0], affine()), tmp_path / "scan.nii")
    loading = [
        library.LoadImaged("image", ensure_channel_first=True),
        library.Lambdad("image", lambda x: (calls.append("before"), x)[1]),
    ]
    drawing = [
        library.Orientationd("image", "RAS"),
        library.RandFlipd("image", 0.5, 0),
        library.Lambdad("image", lambda x: (calls.append("after"), x)[1]),
    ]
    transform = library.Compose([library.Compose(loading), library.Compose(drawing)])
    _, mean, _, _ = tta(transform)({"image": tmp_path / "scan.nii"}, num_examples=4)
    assert calls == ["before"] + ["after"] * 4
    assert_on_grid(mean, scan)
    np.testing.assert_array_equal(values(mean), values(scan)[:1])


def test_a_lazy_pipeline_gives_the_views_that_it_gives_alone():
    transform = mi.Compose([mi.Rotated("image", (0.3, 0, 0)), mi.RandRotated("image", 0.5, prob=1)], lazy=True)
    data = {"image": noise(SHAPE)}
    stack = tta(transform.set_random_state(1), apply_inverse_to_pred=False, return_full_data=True)(data, 1)
    np.testing.assert_array_equal(values(stack[0]), values(transform.set_random_state(1)(data)["image"]))


def test_earlier_entries_stay_and_a_label_that_did_not_move_is_not_followed():
    source = mi.Flip(1)(ramp(SHAPE))
    transform = mi.Compose([mi.Flipd(KEYS, 2), mi.RandFlipd("image", 1, 0)])
    _, mean, _, _ = tta(transform)({"image": source, "label": source}, num_examples=3)
    np.testing.assert_array_equal(values(mi.invert(mean)), values(ramp(SHAPE)))


def test_a_prediction_on_the_labels_grid_follows_the_label():
    label = image(torch.zeros(1, 6, 7, 5), mi.Resize((6, 7, 5))(ramp(SHAPE)).affine.numpy())
    augment = tta(mi.RandFlipd(KEYS, 1, 0), lambda batch: torch.nn.functional.avg_pool3d(batch, 2))
    _, mean, _, _ = augment({"image": ramp(SHAPE), "label": label}, num_examples=2)
    assert_on_grid(mean, label)
    np.testing.assert_array_equal(values(mean), 2 * np.indices((6, 7, 5)) + 0.5)


def test_a_plain_array_takes_its_affine_from_the_metadata_beside_it():
    data = {"image": values(ramp(SHAPE)), "image_meta_dict": {"affine": affine()}}
    assert_on_grid(tta(mi.RandFlipd("image", 0.5, 0))(data, 2)[1], ramp(SHAPE))


def test_a_channel_last_image_is_made_channel_first_by_the_pipeline():
    transform = mi.Compose([mi.EnsureChannelFirstd("image", channel_dim=-1), mi.RandFlipd("image", 0.5, 0)])
    mean = tta(transform)({"image": ramp(SHAPE).permute(1, 2, 3, 0), "label": np.array(["cyst"])}, 4)[1]
    assert_on_grid(mean, ramp(SHAPE))
    np.testing.assert_array_equal(values(mean), values(ramp(SHAPE)))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_mode_keeps_labels_that_float32_would_round(dtype):
    outputs = iter([2**24 + 3, 2**24 + 1, 2**24 + 1])
    augment = tta(mi.RandFlipd("image", 0.5, 0), lambda batch: torch.full_like(batch, next(outputs), dtype=dtype), 1)
    assert np.unique(values(augment({"image": noise(SHAPE)}, 3)[0])).tolist() == [2**24 + 1]


def test_a_batch_of_slices_is_not_taken_for_a_volume():
    with pytest.raises(mi.GeometryError, match=r"one item, got a batch of shape \(1, 2, 8, 9\).*decollate_batch"):
        tta(mi.RandFlipd("image", 0.5, 0))({"image": mi.Flip(0)(noise((8, 9)))[None]})


def test_a_classifier():
    flips = mi.RandFlipd("image", 0.5, 0).set_random_state(0)
    augment = tta(flips, lambda batch: batch.mean((2, 3, 4)), apply_inverse_to_pred=False)
    mode, mean, std, _ = augment({"image": ramp(SHAPE)})
    assert (mode.tolist(), mean.tolist(), std.tolist()) == ([5, 6, 4], [5.5, 6.5, 4.5], [0, 0, 0])


@pytest.mark.parametrize(("views", "spread"), [(7, 2), (90, 6), (90, 1000)])
def test_votes_give_the_lowest_of_the_most_frequent_seen_values(views, spread):
    generator = torch.Generator().manual_seed(0)
    stack = spread * torch.randn(views, 2, 200, generator=generator)
    seen = torch.rand(views, 1, 200, generator=generator) < 0.4
    votes = Votes(stack[0])
    for output, shown in zip(stack, seen):
        votes.add(output, shown)
    expected = [
        [
            int(column[shown].long().mode().values) if shown.any() else 0
            for column, shown in zip(channel.T, seen[:, 0].T)
        ]
        for channel in stack.unbind(1)
    ]
    assert votes.winners(seen.sum(dim=0)).tolist() == expected
    assert len(votes.layers) <= MAX_LAYERS and bool(votes.overflow) == (views > MAX_LAYERS)


def test_a_transform_that_is_not_random_warns():
    with pytest.warns(UserWarning, match="no random step"):
        tta(mi.Compose([mi.Flipd("image", 0)]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": lambda batch: batch.mean((2, 3, 4))}, "apply_inverse_to_pred=False"),
        ({"apply_inverse_to_pred": False}, "must have one shape"),
        ({"post_func": lambda x: x[0]}, "`post_func` must keep"),
        ({"image_key": "scan"}, "image under 'scan'"),
        ({"batch_size": 0}, "`batch_size`"),
        ({"num_workers": torch.nn.Identity()}, "`num_workers` must be a whole number.*inferrer_fn=model"),
        ({"device": "meta"}, "on the meta device"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(mi.MonaiInvError, match=message):
        tta(mi.RandRotate90d("image", 0.5).set_random_state(0), **arguments)({"image": noise(SHAPE)})
