"""Deterministic transforms give the installed MONAI's shape, affine and values; and where they deliberately do not."""

import monai.transforms as mt
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import monai_inv as mi
from tests.images import AFFINES, affine, assert_on_grid, image, mapped, noise, ramp, values, voxel_indices, within

pytestmark = pytest.mark.filterwarnings("ignore")

flags = st.booleans()
sampling = {
    "mode": st.sampled_from(["bilinear", "bilinear", "nearest", 1, 3]),
    "padding_mode": st.sampled_from(["zeros", "border", "reflection"]),
}
pad_modes = st.sampled_from(["constant", "edge", "symmetric", "mean", "maximum", "linear_ramp", "replicate"])
methods = st.sampled_from(["symmetric", "end"])


def each(ndim, elements):
    return st.tuples(*[elements] * ndim)


def real(low, high):
    """Never a round number, which would put voxels on ties and edges, where MONAI follows rounding noise."""
    return st.integers(0, 10**6).map(lambda seed: np.random.default_rng(seed).uniform(low, high))


def arguments(name, ndim):
    sizes, linear = each(ndim, st.integers(4, 18)), st.sampled_from(["area", "bilinear"] + ["bicubic"] * (ndim == 2))
    order = {"rotate_order": st.sampled_from(["XYZ", "zyx", "YXZ"])}
    table = {
        "Orientation": {"axcodes": st.sampled_from(["RAS", "LPI", "ALS"] + ["SRA", "IPL"] * (ndim == 3))},
        "Flip": {"spatial_axis": st.sampled_from([None, 0, -1, (0, 1)])},
        "Rotate90": {"k": st.integers(-1, 4), "spatial_axes": st.permutations(range(ndim)).map(lambda p: p[:2])},
        "Spacing": {"pixdim": each(ndim, real(0.7, 2.5)), "diagonal": flags, "align_corners": flags, **sampling},
        "Resize": {"spatial_size": sizes, "mode": linear, "anti_aliasing": flags},
        "Zoom": {"zoom": each(ndim, real(0.6, 1.6)), "mode": linear, "keep_size": flags, "padding_mode": pad_modes},
        "Rotate": {
            "angle": each(3, real(-1, 1)) if ndim == 3 else real(-3, 3),
            "keep_size": flags,
            "align_corners": flags,
            **sampling,
            "mode": st.sampled_from(["bilinear", "nearest"] + ["bicubic"] * (ndim == 2)),
            **order,
        },
        "Affine": {
            "rotate_params": each(ndim, real(-1, 1)),
            "shear_params": each(ndim * (ndim - 1), real(-0.2, 0.2)),
            "translate_params": each(ndim, real(-3, 3)),
            "scale_params": each(ndim, real(0.7, 1.3)),
            "spatial_size": st.none() | sizes,
            **sampling,
            **order,
        },
        "SpatialCrop": {"roi_center": each(ndim, st.integers(0, 3)), "roi_size": sizes},
        "CenterSpatialCrop": {"roi_size": each(ndim, st.integers(-1, 14).filter(lambda n: n not in (1, 2, 3)))},
        "CenterScaleCrop": {"roi_scale": each(ndim, real(0.8, 1.2))},
        "SpatialPad": {"spatial_size": sizes, "method": methods, "mode": pad_modes},
        "BorderPad": {
            "spatial_border": each(2 * ndim, st.integers(0, 1)),
            "mode": st.sampled_from(["reflect", "wrap"]),
        },
        "DivisiblePad": {"k": each(ndim, st.integers(0, 8)), "method": methods, "value": real(-1, 1)},
        "ResizeWithPadOrCrop": {"spatial_size": sizes, "method": methods, "mode": pad_modes},
        "ScaleIntensityRange": {
            "a_min": real(0, 0.4),
            "a_max": real(0.6, 1),
            "b_min": real(-1, 0),
            "b_max": real(0.5, 1),
            "clip": flags,
        },
        "ScaleIntensity": {
            "minv": st.sampled_from([None, -1.0]),
            "maxv": st.sampled_from([None, 2.0]),
            "factor": real(0, 1),
            "channel_wise": flags,
        },
        "NormalizeIntensity": {"channel_wise": flags},
    }
    return st.fixed_dictionaries(table[name]) if name else list(table)


NAMES = arguments(None, 3)


@st.composite
def sources(draw):
    shape = draw(st.lists(st.integers(8, 15), min_size=2, max_size=3))
    grids = list(AFFINES.values()) if len(shape) == 3 else [AFFINES["LPS"], affine(degrees=(0, 0, 25))]
    stored = draw(st.sampled_from([np.float64, np.float32]))  # a file's header holds float32
    return noise(shape, draw(st.sampled_from(grids)).astype(stored))


def assert_same(ours, theirs, ties=False):
    assert_on_grid(ours, theirs)
    assert ours.dtype == theirs.dtype
    differs = np.abs(values(ours) - values(theirs)) > 1e-4 * max(1, float(theirs.max() - theirs.min()))
    if ties:  # either neighbour is right there
        positions = mi.invert_points(voxel_indices(ours.shape[1:]), ours)
        differs &= (np.abs(positions % 1 - 0.5) > 1e-4).all(axis=1).reshape(ours.shape[1:])
    assert not differs.any()


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data(), source=sources())
def test_single_transforms(name, data, source):
    chosen = data.draw(arguments(name, source.ndim - 1))
    if isinstance(chosen.get("mode"), int):  # MONAI's splines stray from their affine under align_corners
        chosen.pop("align_corners", None)
    ours, theirs = (getattr(library, name + "d")("image", **chosen)({"image": source.clone()}) for library in (mi, mt))
    assert_same(ours["image"], theirs["image"], ties=chosen.get("mode") == "nearest")


@given(st.data(), sources(), st.lists(st.sampled_from(NAMES), min_size=2, max_size=5))
def test_default_chains(data, source, names):
    chosen = [data.draw(arguments(name, source.ndim - 1)) for name in names]
    for each_one in chosen:
        if each_one.get("mode") in ("nearest", 1, 3):
            each_one["mode"] = "bilinear"
    ours, theirs = (
        library.Compose([getattr(library, name + "d")("image", **own) for name, own in zip(names, chosen)])
        for library in (mi, mt)
    )
    assert_same(ours({"image": source})["image"], theirs({"image": source.clone()})["image"])


WEIGHTS = np.linspace(1, 2, 2 * 20 * 23 * 17, dtype=np.float32).reshape(2, 20, 23, 17)


def above(x):
    return x > 0.9995


@pytest.mark.parametrize(
    ("name", "chosen", "called"),
    [
        ("Spacing", {"pixdim": (1.1, 1.5), "min_pixdim": (0.9, 1.4, 1), "max_pixdim": 1.2}, {}),
        ("Spacing", {"pixdim": (1.0005, -1, 2.0)}, {}),
        ("Spacing", {"pixdim": 1.7}, {"output_spatial_shape": (9, 20, 21), "padding_mode": "zeros"}),
        *[("Spacing", {"pixdim": 1.37, "mode": order, "padding_mode": "mirror"}, {}) for order in range(6)],
        ("SpatialResample", {}, {"dst_affine": torch.tensor(AFFINES["oblique"])}),
        (
            "SpatialResample",
            {"padding_mode": "zeros"},
            {"dst_affine": torch.tensor(AFFINES["LPS"]), "spatial_size": -1},
        ),
        ("ResampleToMatch", {}, {"img_dst": ramp((9, 30, 12), AFFINES["oblique"])}),
        ("Orientation", {"as_closest_canonical": True}, {}),
        ("Orientation", {"axcodes": "bcf", "labels": ("ab", "cd", "ef")}, {}),
        ("Resize", {"spatial_size": 15, "size_mode": "longest", "mode": "trilinear"}, {}),
        ("Resize", {"spatial_size": (7, -1, 9), "anti_aliasing": True, "anti_aliasing_sigma": (2, 1, 0.5)}, {}),
        ("Resize", {"spatial_size": (7, 31, 9), "mode": "nearest-exact"}, {}),
        ("Affine", {"affine": affine((1.1, 0.9, 1), (5, 0, 10), (2, -1, 1)), "image_only": True}, {"spatial_size": 12}),
        *[
            ("Affine", {"rotate_params": 0.3, "mode": 1, "padding_mode": p, "image_only": True}, {})
            for p in ("grid-wrap", "grid-constant", "wrap")
        ],
        ("GridDistortion", {"num_cells": (3, 4, 2), "distort_steps": [(1.2, 0.8, 1, 1.1, 1)] * 3}, {}),
        ("SpatialCrop", {"roi_slices": [slice(-9, None), slice(2, -3)]}, {}),
        ("SpatialCrop", {"roi_start": torch.tensor([1, 2, 3]), "roi_end": np.array([9, 99, 8])}, {}),
        ("CropForeground", {"select_fn": above, "margin": (9, 0, 1), "k_divisible": 5, "mode": "edge"}, {}),
        ("CropForeground", {"select_fn": above, "margin": 6, "allow_smaller": True, "channel_indices": 1}, {}),
        ("SpatialPad", {"spatial_size": 25, "mode": "median", "stat_length": 2}, {}),
        ("SpatialPad", {"spatial_size": 25, "constant_values": ((0, 0), (1, 2), (3, 4), (5, 6))}, {}),
        ("SpatialPad", {"spatial_size": 25, "mode": "reflect", "reflect_type": "odd"}, {}),
        ("SpatialPad", {"spatial_size": 25}, {"to_pad": ((0, 0), (1, 2), (0, 0), (3, 0)), "mode": "circular"}),
        (
            "NormalizeIntensity",
            {"subtrahend": (0.1, 0.2), "divisor": (2, 0), "channel_wise": True, "nonzero": True},
            {},
        ),
        ("NormalizeIntensity", {"subtrahend": WEIGHTS, "divisor": WEIGHTS}, {}),
        ("NormalizeIntensity", {"divisor": WEIGHTS[:, :1, :1, :1], "dtype": np.float64}, {}),
        ("ScaleIntensityRange", {"a_min": 0.2, "a_max": 0.8, "b_min": 0.1, "clip": True}, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rarer_arguments(name, chosen, called):
    source = noise()
    source[:, :2] = 0
    ours, theirs = (getattr(library, name)(**chosen)(source.clone(), **called) for library in (mi, mt))
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("Resize", {"spatial_size": (9, 30, 12), "mode": "trilinear", "align_corners": True}),
        ("Zoom", {"zoom": 1.3, "mode": "trilinear", "align_corners": True}),
        ("Affine", {"rotate_params": 0.3, "align_corners": True, "spatial_size": 15}),
        ("Affine", {"affine": np.diag([0.1, 0.08, 0.11, 1])}),
        ("Spacing", {"pixdim": 1.5, "recompute_affine": True}),
        ("Transpose", {"indices": (0, 2, 3, 1)}),
    ],
)
def test_same_voxels_but_a_true_affine(name, chosen):
    source = ramp()
    only = {"image_only": True, "normalized": "affine" in chosen} if name == "Affine" else {}
    ours, theirs = (getattr(library, name)(**chosen, **only)(source.clone()) for library in (mi, mt))
    np.testing.assert_allclose(values(ours), values(theirs), atol=1e-4)
    assert_true_affine(ours, source)


def assert_true_affine(result, source, tolerance=1e-4):
    said = mapped(voxel_indices(result.shape[1:]), result, source)
    inside = within(said, source.shape[1:], 0)
    error = (values(result).reshape(len(result), -1).T - said)[inside]
    assert np.abs(error).max() <= tolerance
    assert np.abs(error.mean(axis=0)).max() < 0.1


def test_nearest_resize_is_unbiased():
    assert_true_affine(mi.Resize((13, 45, 7), mode="nearest")(ramp()), ramp(), tolerance=0.5001)


@pytest.mark.parametrize("pixdim", [(0.5, 0.6, 0.5), (2, 1.2, 4)])
def test_scale_extent_keeps_the_extent(pixdim):
    source = ramp((12, 12, 12))
    result = mi.Spacing(pixdim, scale_extent=True)(source)
    assert mi.Trace.of(result).grid.distance_to(mi.Trace.of(source).grid) < 1e-9
    assert_true_affine(result, source)


def test_a_sagittal_slice_keeps_its_place():
    source = ramp((9, 1, 12), AFFINES["oblique"])
    result = mi.Compose([mi.SqueezeDim(2), mi.Spacing(0.7), mi.Orientation("LPI")])(source)
    assert mi.Trace.of(result).grid.spacing == pytest.approx((0.7, 0.7))
    assert_true_affine(result, source)


def test_matching_keeps_the_images_own_metadata():
    source, target = ramp(), ramp((9, 9, 9))
    source.meta |= {"filename_or_obj": "a", "site": "x"}
    target.meta["filename_or_obj"] = "b"
    result = mi.ResampleToMatch()(source, target)
    assert (result.meta["filename_or_obj"], result.meta["site"]) == ("a", "x")


def test_an_image_without_foreground_is_kept_whole():
    assert mi.CropForeground()(image(np.zeros((1, 5, 6, 7)))).shape == (1, 5, 6, 7)


def test_affine_returns_its_matrix():
    (_, ours), (_, theirs) = (library.Affine(0.3, spatial_size=9)(noise()) for library in (mi, mt))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_pixdim_follows_the_grid():
    source = ramp()
    source.meta["pixdim"] = np.array([1, 1, 1.2, 2, 0, 0, 0, 0])
    result = mi.Spacing(1.5)(source)
    np.testing.assert_allclose(result.meta["pixdim"][1:4], 1.5)
    np.testing.assert_allclose(mi.invert(result).meta["pixdim"], source.meta["pixdim"])
