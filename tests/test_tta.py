"""`TTA`: what it averages, and the statistics that it streams."""

import random
import weakref

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference

import monai_inv as mi
from monai_inv.tta import predicting
from tests.images import DEVICES, assert_on_grid, image, noise, ramp, values

SHAPE = (12, 14, 10)
CONSTANT = torch.tensor([0.1, 0.7, 0.2])


def constant(batch):
    return CONSTANT.to(batch.device).view(1, 3, *[1] * (batch.ndim - 2)).expand(len(batch), -1, *batch.shape[2:])


def unchanged(batch):
    return batch


def restless(batch):
    """Logits that depend on where a voxel is in the view, so that views disagree."""
    position = torch.linspace(-2, 2, batch.shape[-1], device=batch.device)
    return torch.cat([3 * batch[:, :1], 3 * batch[:, 1:2] + position, 2 - batch[:, :1] * position], dim=1)


def affine_views():
    return mi.Compose([mi.RandFlip(0.5, 2), mi.RandAffine(1, rotate_range=(0.4,) * 3, translate_range=(3,) * 3)])


def stacked(source, views, activation):
    """Each view's inverted prediction, with NaN where it saw nothing."""
    made = [view(source) for view in views]
    scores = [activation(restless(view.as_tensor()[None]))[0] for view in made]
    return np.stack([values(mi.invert(s, like=v, mode="linear", fill=np.nan)) for s, v in zip(scores, made)]).astype(
        float
    )


FIXED = [
    mi.Flip(2),
    mi.Affine(rotate_params=(0.3, 0.1, -0.2), translate_params=(2, 0, -1), image_only=True),
    mi.Compose([mi.Zoom(1.3), mi.Flip(2)]),
    mi.SpatialCrop(roi_start=(2, 3, 1), roi_end=(9, 14, 8)),
    mi.Rotate90(1, (0, 2)),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "views",
    [
        mi.RandSpatialCrop((6, 7, 5), random_size=True),
        mi.RandRotate(0.6, 0.4, 0.5, prob=1),
        mi.RandZoom(1, 0.7, 1.4),
        mi.Rand3DElastic((2, 3), (20, 40), prob=1, rotate_range=0.3),
        mi.RandGridDistortion(3, prob=1, distort_limit=0.2),
        mt.Compose([mt.RandSpatialCrop((8, 9, 7)), mt.RandRotate(0.6, prob=1)]),
    ],
    ids=lambda views: type(views).__name__,
)
def test_a_constant_model_gives_exactly_its_constant(views, device):
    result = mi.TTA(constant, views, num_views=5)(noise(SHAPE).to(device))
    seen = values(result.count)[0] > 0
    assert result.mean.device.type == device and seen.mean() > 0.3
    assert (values(result.mean)[:, seen] == CONSTANT.numpy()[:, None]).all()
    assert not values(result.std).any() and not values(result.vvc).any()
    assert (values(result.labels)[0] == seen).all()
    assert values(result.mutual_information).max() < 1e-6


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [SHAPE, (9, 11), (13,)])
def test_a_voxelwise_model_under_mirrors_gives_its_plain_prediction(shape, device):
    source = noise(shape).to(device)
    result = mi.TTA(lambda batch: batch * 3 - 1, mi.mirror_views(), batch_size=3)(source)
    assert_on_grid(result.mean, source)
    np.testing.assert_array_equal(values(result.mean), values(source * 3 - 1))
    assert (values(result.count) == 2 ** len(shape)).all() and not values(result.std).any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_statistics_are_those_of_the_stacked_inverses(activation, device):
    source, exclusive = noise(SHAPE), activation == "softmax"
    stack = stacked(source, FIXED, torch.nn.Softmax(1) if exclusive else torch.sigmoid)
    result = mi.TTA(restless, FIXED, activation=activation, batch_size=2, device=device)(source)

    def entropy(p):
        return -(p * np.log(p)).sum(axis=-4, keepdims=True) if exclusive else -p * np.log(p) - (1 - p) * np.log(1 - p)

    def structures(p):
        return p.argmax(axis=-4, keepdims=True) == np.arange(3).reshape(3, 1, 1, 1) if exclusive else p >= 0.5

    mean = np.nanmean(stack, axis=0)
    np.testing.assert_array_equal(values(result.count), np.isfinite(stack[:, :1]).sum(axis=0))
    np.testing.assert_allclose(values(result.mean), mean, atol=1e-6)
    np.testing.assert_allclose(values(result.std), np.nanstd(stack, axis=0, ddof=1), atol=1e-6)
    np.testing.assert_allclose(values(result.entropy), entropy(mean), atol=1e-6)
    information = entropy(mean) - np.nanmean(entropy(stack), axis=0)
    np.testing.assert_allclose(values(result.mutual_information), information, atol=1e-6)
    np.testing.assert_array_equal(values(result.labels), mean.argmax(axis=0)[None] if exclusive else mean >= 0.5)
    volumes = structures(np.where(np.isnan(stack), mean, stack)).sum(axis=(2, 3, 4))
    np.testing.assert_array_equal(values(result.volumes), volumes)
    np.testing.assert_allclose(values(result.vvc), volumes.std(axis=0, ddof=1) / volumes.mean(axis=0), rtol=1e-6)


def test_a_small_spread_on_a_large_value_survives():
    models = [lambda batch, step=step: batch * 0 + 4096 + step / 16 for step in range(9)]
    result = mi.TTA(models, [mi.Flip(0)])(noise(SHAPE))
    np.testing.assert_allclose(values(result.std), np.std(np.arange(9) / 16, ddof=1), rtol=1e-6)


def test_voxels_that_no_view_saw_read_as_background():
    crop = [mi.SpatialCrop(roi_start=(0, 0, 0), roi_end=(5, 14, 10))]
    result = mi.TTA(constant, crop)(noise(SHAPE))
    for name in ("count", "mean", "std", "labels", "entropy", "mutual_information"):
        assert not values(getattr(result, name))[:, 5:].any(), name
    with torch.inference_mode():
        logits = mi.TTA(lambda batch: constant(batch) - 0.5, crop, threshold=-1)(noise(SHAPE))
    assert (values(logits.mean)[:, 5:] == values(logits.mean)[0, 0, 0, 0]).all()
    assert values(logits.labels)[:, :5].all() and not values(logits.labels)[:, 5:].any()


@pytest.mark.parametrize("library", [mi, mt])
def test_results_keep_the_trace_and_go_on_to_the_scan(library):
    scan = noise((16, 18, 9))
    source = library.Compose([library.Orientation("RAS"), library.Spacing((1.4, 1.5, 1.6)), library.Flip(1)])(scan)
    result = mi.TTA(unchanged, mi.mirror_views())(source)
    assert mi.Trace.of(result.std) == mi.Trace.of(source)
    labels = mi.invert(result.mean, argmax=True)
    assert_on_grid(labels, scan)
    np.testing.assert_array_equal(values(labels), values(mi.invert(source, argmax=True)))


def test_the_seed_fixes_everything_and_disturbs_nothing():
    views = mt.Compose([affine_views(), mt.RandGaussianNoise(1), lambda x: x + np.random.rand() + random.random()])
    source, dropout = noise(SHAPE), torch.nn.Dropout(0.5)

    def states():
        legacy = [state.get_state() for state in (np.random, mt.Randomizable.R, views.R, views.transforms[1].R)]
        return [(state[1].tolist(), state[2]) for state in legacy], random.getstate(), torch.get_rng_state().tolist()

    before = states()
    first, again, other, fresh = (values(mi.TTA(dropout, views, 3, seed)(source).mean) for seed in (4, 4, 5, None))
    assert states() == before
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other) and not np.array_equal(first, fresh)


def test_the_batch_size_changes_nothing_but_the_batches():
    sizes = []

    def model(batch):
        assert type(batch) is torch.Tensor and not torch.is_grad_enabled()
        sizes.append(len(batch))
        return restless(batch)

    results = [mi.TTA(model, affine_views(), 5, batch_size=size)(noise(SHAPE)) for size in (1, 3, 8)]
    assert sizes == [1] * 5 + [3, 2, 5]
    for result in results[1:]:
        np.testing.assert_array_equal(values(result.std), values(results[0].std))
    sizes.clear()
    mi.TTA(model, mi.rotation_views(), batch_size=4)(noise(SHAPE))
    assert sizes == [2, 2]


def test_no_view_or_output_is_kept():
    alive = []

    def model(batch):
        assert not any(reference() is not None for reference in alive)
        output = np.ones((len(batch), 2, *batch.shape[2:]), np.float32)
        alive.append(weakref.ref(output))
        return output

    assert int(mi.TTA(model, affine_views(), 4)(noise(SHAPE)).count.max()) == len(alive) == 4


def test_an_ensemble_of_any_callables():
    source, network = noise(SHAPE), torch.nn.Conv3d(2, 2, 1)
    models = [
        lambda batch: batch.mul_(2),
        network,
        lambda batch: MetaTensor(batch.double()),
        lambda batch: sliding_window_inference(batch, (8, 8, 8), 2, network),
    ]
    result = mi.TTA(models, mi.mirror_views(0))(source)
    expected = (3 * values(source) + 2 * values(network(source[None])[0])) / 4
    np.testing.assert_allclose(values(result.mean), expected, atol=1e-6)
    assert (values(result.count) == 8).all() and not result.mean.requires_grad


def test_the_activation_comes_before_the_mean():
    models = [lambda batch: batch[:, :1] * 0 + 6, lambda batch: batch[:, :1] * 0 - 1]
    result = mi.TTA(models, [mi.Flip(0)], activation=torch.sigmoid)(noise(SHAPE))
    np.testing.assert_allclose(values(result.mean), torch.tensor([6.0, -1.0]).sigmoid().mean(), rtol=1e-6)
    assert values(result.volumes).tolist() == [[np.prod(SHAPE)], [0]]


@pytest.mark.parametrize(
    "sigmoid", [torch.nn.functional.sigmoid, torch.special.expit, torch.nn.Sigmoid(), mt.Activations(sigmoid=True)]
)
def test_every_spelling_of_a_sigmoid_gives_a_mask_for_each_channel(sigmoid):
    source = noise(SHAPE) - 0.5
    labels = mi.TTA(unchanged, mi.mirror_views(0), activation=sigmoid)(source).labels
    np.testing.assert_array_equal(values(labels), values(source) >= 0)


def test_monais_softmax_along_the_channels_of_the_batch():
    result = mi.TTA(unchanged, mi.mirror_views(0), activation=mt.Activations(softmax=True, dim=1))(noise(SHAPE))
    np.testing.assert_allclose(values(result.mean), values(noise(SHAPE).softmax(0)), atol=1e-6)


def test_a_class_that_is_masked_out_never_wins():
    def masked(batch):
        return torch.cat([torch.full_like(batch[:, :1], -torch.inf), batch], dim=1)

    with pytest.raises(mi.MonaiInvError, match=r'`labels`.*infinite or NaN.*activation="softmax"'):
        _ = mi.TTA(masked, mi.mirror_views())(noise(SHAPE)).labels
    labels = mi.TTA(masked, mi.mirror_views(), activation="softmax")(noise(SHAPE)).labels
    np.testing.assert_array_equal(values(labels)[0], values(noise(SHAPE)).argmax(axis=0) + 1)


def test_a_voxel_that_is_nan_in_all_classes_is_background():
    source = noise(SHAPE)
    source[:, 3, 4, 5] = torch.nan
    result = mi.TTA(unchanged, mi.mirror_views(), activation="softmax")(source)
    np.testing.assert_array_equal(values(result.labels)[0], np.nan_to_num(values(source)).argmax(axis=0))
    with pytest.raises(mi.MonaiInvError, match=r"`entropy`.*hold NaN"):
        _ = result.entropy


def test_a_model_on_another_device_is_told_what_it_was_given():
    with pytest.raises(RuntimeError) as caught:
        mi.TTA(torch.nn.Linear(10, 10, device="meta"), mi.mirror_views())(noise(SHAPE))
    assert "shape (1, 2, 12, 14, 10) on cpu. If it is on another device, name that as" in caught.value.__notes__[0]


def test_an_image_without_its_channel_axis():
    with pytest.raises(mi.GeometryError, match=r"batch of shape \(1, 12, 14, 10\).*image has its channel axis"):
        mi.TTA(torch.nn.Conv3d(1, 2, 1), mi.mirror_views())(noise(SHAPE)[0])


def test_a_classifier_needs_no_inverse():
    views = [mi.Flip(()), mi.Flip(0), mt.Rand3DElastic((2, 3), (0, 0), prob=0)]
    result = mi.TTA(lambda batch: batch[:, :, 0, 1, 2], views, activation="softmax", batch_size=2)(ramp(SHAPE))
    expected = torch.tensor([[0.0, 1, 2], [11, 1, 2], [0, 1, 2]]).softmax(dim=1)
    torch.testing.assert_close(result.mean, expected.mean(dim=0))
    torch.testing.assert_close(result.std, expected.std(dim=0))
    assert result.labels.tolist() == [2] and result.count.tolist() == [3]
    assert 0 < float(result.mutual_information) < float(result.entropy)
    with pytest.raises(mi.MonaiInvError, match="classifier"):
        _ = result.vvc
    assert mi.TTA(lambda batch: batch.amax((1, 2, 3, 4)), views)(ramp(SHAPE)).mean.tolist() == [13]


def test_scores_at_another_resolution_need_rescale():
    def coarse(batch):
        return torch.nn.functional.avg_pool3d(batch, 2)

    with pytest.raises(mi.GeometryError, match="rescale=True"):
        mi.TTA(coarse, mi.mirror_views())(ramp(SHAPE))
    result = mi.TTA(coarse, mi.mirror_views(), rescale=True)(ramp(SHAPE))
    inner = (slice(None), *[slice(1, -1)] * 3)
    np.testing.assert_allclose(values(result.mean)[inner], values(ramp(SHAPE))[inner], atol=1e-5)


@pytest.mark.parametrize("name", ["std", "mutual_information", "vvc"])
def test_a_statistic_that_was_left_out_says_how_to_get_it(name):
    result = mi.TTA(constant, mi.mirror_views(), statistics="mean")(noise(SHAPE))
    assert (values(result.labels) == 1).all() and values(result.entropy).min() > 0
    with pytest.raises(mi.MonaiInvError, match=f"Add '{name}' to TTA's `statistics`"):
        getattr(result, name)


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        (restless, "entropy", "run from"),
        (unchanged, "mutual_information", "do not add up to 1"),
        (lambda batch: batch[:, :1] - 0.5, "labels", "or a `threshold`"),
    ],
)
def test_what_needs_probabilities_refuses_logits(model, name, message):
    result = mi.TTA(model, mi.mirror_views(0))(noise(SHAPE))
    with pytest.raises(mi.MonaiInvError, match=message):
        getattr(result, name)


def test_the_bar_shows_only_on_long_runs(capsys, monkeypatch):
    for delay, progress, shown in ((3600, True, False), (0, False, False), (0, True, True)):
        monkeypatch.setattr(predicting, "SECONDS_BEFORE_THE_BAR", delay)
        mi.TTA(unchanged, mi.mirror_views(), progress=progress)(noise(SHAPE))
        assert ("8/8" in capsys.readouterr().err) == shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": []}, "`model` must be a callable"),
        ({"views": mi.RandFlip}, "`views` must be a callable object"),
        ({"views": mi.Flip(0)}, "must be random to give 16"),
        ({"num_views": 3}, "8 items are each applied once"),
        ({"views": mi.RandFlip(), "num_views": 0}, "`num_views` must be a whole number"),
        ({"batch_size": 1.5}, "`batch_size` must be a whole number"),
        ({"seed": -1}, "`seed`"),
        ({"activation": "relu"}, "'softmax', 'sigmoid'; got 'relu'"),
        ({"statistics": ["variance"]}, "got 'variance'"),
        ({"threshold": float("nan")}, "`threshold`"),
        ({"model": lambda batch: batch[:, :1], "activation": "softmax"}, "2 or more channels"),
        ({"model": lambda batch: (batch, batch)}, r"got a tuple. Wrap the model.*model\(batch\)\[0\]"),
        ({"model": lambda batch: {"seg": batch}, "activation": "sigmoid"}, r"got a dict.*model\(batch\)\['seg'\]"),
        ({"model": [unchanged, lambda batch: batch.to("meta")]}, "on the meta device.*one real device"),
        ({"device": "meta"}, "on the meta device.*one real device"),
        ({"model": mi.mirror_views(), "views": torch.nn.Identity()}, r"a Identity. The order is TTA\(model, views\)"),
        ({"views": mi.mirror_views}, r"must be the list, mirror_views\(\).*Call it"),
        ({"activation": torch.nn.Sigmoid}, r"`activation` must be an instance, Sigmoid\(\)"),
        ({"activation": mt.Activations(softmax=True)}, "`activation` gets a batch.*Activations.*dim=1"),
        ({"activation": mt.Compose([mt.AsDiscrete(argmax=True)])}, "`activation` gets a batch.*AsDiscrete.*dim=1"),
        ({"model": lambda batch: batch[0]}, "Keep the batch axis"),
        ({"model": lambda batch: batch.argmax(1)}, r"got \(batch, 12, 14, 10\). Keep the channel axis"),
        ({"model": [unchanged, constant]}, "same classes"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(mi.MonaiInvError, match=message):
        mi.TTA(**{"model": unchanged, "views": mi.mirror_views(), **arguments})(noise(SHAPE))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch.zeros(2, 1, *SHAPE), "decollate_batch"),
        (mi.list_data_collate([image(torch.zeros(1, 8, 9))] * 2), "decollate_batch"),
        ({"scan": noise(SHAPE)}, "no key 'image'"),
        ("scan.nii.gz", "Load the file first"),
    ],
)
def test_bad_images(data, message):
    with pytest.raises(mi.MonaiInvError, match=message):
        mi.TTA(unchanged, mi.mirror_views())(data)
