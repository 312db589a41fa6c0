"""Random transforms draw from MONAI's distributions, and each patch inverts into its place."""

import monai.transforms as mt
import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp

import monai_inv as mi
from monai_inv.transforms.pools import MaskPool, weighted_picks
from tests.catalogue import CASES, first
from tests.images import image, ramp, values

SHAPE = (14, 16, 12)
LABEL = np.zeros((1, *SHAPE), np.float32)
LABEL[0, 3:5, 9:12, 4:9], LABEL[0, 9:13, 2:4, 6] = 1, 2
GUIDED_SAMPLERS = [
    ("RandWeightedCropd", {"w_key": "label"}),
    ("RandWeightedCropd", {"w_key": "bright"}),
    ("RandCropByPosNegLabeld", {"label_key": "label", "pos": 2, "image_key": "bright"}),
    ("RandCropByLabelClassesd", {"label_key": "label", "num_classes": 3, "ratios": [1, 2, 3]}),
    ("RandCropByLabelClassesd", {"label_key": "label", "num_classes": 3, "image_key": "bright", "warn": False}),
]


def item(order="C"):
    return {"image": ramp(SHAPE), "label": image(np.asarray(LABEL, order=order)), "bright": ramp(SHAPE)[:1] - 6}


def sample_centers(name, arguments, data):
    sampler = getattr(mi, name)("image", spatial_size=4, num_samples=5, **arguments).set_random_state(0)
    return [patch["image"].meta["crop_center"] for patch in sampler(data)]


def assert_same_distribution(ours, theirs):
    for mine, wanted in zip(np.round(ours, 4).T, np.round(theirs, 4).T):
        assert ks_2samp(mine, wanted, method="asymp").pvalue > 1e-4


@pytest.mark.parametrize("case", [c for c in CASES if c.name.startswith("Rand") and not (c.bends or c.called)], ids=str)
def test_draws_are_distributed_as_monais(case):
    source, changes = case.source(2), {"prob": 0.7} if "prob" in case.arguments else {}
    changes |= {"spatial_size": None} if case.name == "RandAffine" else {}

    def outcomes(library):
        transform = case.dictionary(2, library, **changes)
        results = (first(transform({"image": source.clone()}))["image"] for _ in range(120))
        return np.array([[*result.shape, *values(result.affine).ravel()] for result in results], dtype=float)

    assert_same_distribution(outcomes(mi), outcomes(mt))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("name", "arguments"), GUIDED_SAMPLERS)
def test_patches_are_placed_as_monais(name, arguments, order):
    def corners(library):
        sampler = getattr(library, name)("image", spatial_size=(5, 4, 6), num_samples=200, **arguments)
        return np.array([values(sample["image"])[:, 0, 0, 0] for sample in sampler.set_random_state(0)(item(order))])

    assert_same_distribution(corners(mi), corners(mt))


def test_each_patch_goes_its_own_way_and_back():
    keys = ["image", "label"]
    steps = [mi.Flipd(keys, 0), mi.RandCropByPosNegLabeld(keys, "label", 4, 1, 0, 5), mi.RandRotate90d(keys, 0.5)]
    pipeline = mi.Compose(steps).set_random_state(0)
    samples = pipeline(item() | {"notes": []})
    assert [sample["image"].meta["patch_index"] for sample in samples] == [0, 1, 2, 3, 4]
    assert samples[0]["notes"] is not samples[1]["notes"]
    for sample, back in zip(samples, pipeline.inverse(samples)):
        seen = mi.coverage(sample["image"])[0]
        assert sample["label"].max() > 0 and seen.sum() == 4**3
        assert torch.equal(back["image"][:, seen], ramp(SHAPE)[:, seen])


def test_indices_that_were_found_beforehand():
    indexed = mt.FgBgToIndicesd("label")(item())
    indices = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    for sample in mi.RandCropByPosNegLabeld("label", "label", 1, 1, 0, 9, **indices)(indexed):
        assert sample["label"] > 0 and "label_fg_indices" not in sample


def test_max_samples_per_class():
    sampler = mi.RandCropByLabelClasses(1, [0, 1, 0], image(LABEL), 3, 50, max_samples_per_class=3)
    assert len({patch.meta["crop_center"] for patch in sampler(ramp(SHAPE))}) == 3


def test_a_label_without_foreground_gives_background_patches():
    with pytest.warns(UserWarning, match=r"no voxel of class \[1\]"):
        assert len(mi.RandCropByPosNegLabel(4, pos=1, neg=0, num_samples=2)(ramp(SHAPE), image(LABEL * 0))) == 2


def test_a_patch_larger_than_the_image():
    with pytest.raises(mi.GeometryError, match="allow_smaller=True"):
        mi.RandCropByPosNegLabeld("image", "label", 15)(item())
    assert mi.RandCropByPosNegLabeld("image", "label", 15, allow_smaller=True)(item())[0]["image"].shape == (
        3,
        14,
        15,
        12,
    )


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(37,), (5, 13), (4, 7, 5)], ids=str)
def test_tensors_give_the_voxels_that_arrays_give(shape, order):
    """Labels on a GPU stay tensors."""
    weights = np.asarray(np.random.default_rng(0).normal(size=shape), np.float32, order=order)
    tensor = torch.from_numpy(weights)
    for limit in (None, 5):
        pools = [MaskPool(each > 0, limit) for each in (weights, tensor)]
        for expected, actual in (pools, [pool.complement() for pool in pools]):
            assert list(map(actual.voxel, range(len(actual)))) == list(map(expected.voxel, range(len(expected))))
    picks = [weighted_picks(np.random.RandomState(0), each, 20) for each in (weights, tensor)]
    assert picks[0] == picks[1]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("name", "arguments"), GUIDED_SAMPLERS)
def test_guides_that_stay_tensors_give_the_same_draws(name, arguments, order, monkeypatch):
    expected = sample_centers(name, arguments, item(order))
    monkeypatch.setattr("monai_inv.transforms.sampling._stays_on_device", lambda voxels: True)
    assert sample_centers(name, arguments, item(order)) == expected
