"""Elastic fields and grid distortion: their statistics, their true inverses and their folds."""

import monai.transforms as mt
import numpy as np
import pytest
import torch

import monai_inv as mi
from tests.images import ramp, values, voxel_indices, within

USUAL = {
    "3D": (lambda lib: lib.Rand3DElastic((5, 7), (50, 150), 1, padding_mode="border"), (48, 52, 44)),
    "3D, turned": (lambda lib: lib.Rand3DElastic((5, 7), (50, 150), 1, (0.3, 0.2), scale_range=0.1), (48, 52, 44)),
    "2D": (lambda lib: lib.Rand2DElastic((20, 30), (1, 2), 1, padding_mode="border"), (150, 170)),
}


@pytest.mark.parametrize("name", USUAL)
def test_the_inverse_is_solved_for(name):
    build, shape = USUAL[name]
    source = ramp(shape)
    for seed in range(3):
        deformed = build(mi).set_random_state(seed)(source)
        points = voxel_indices(shape)
        inner = within(points, shape, 3) & within(mi.replay_points(points, deformed), shape, 0)
        assert inner.mean() > 0.5
        assert values(mi.coverage(deformed)).ravel()[inner].all()
        assert np.abs(values(mi.invert(deformed) - source)).reshape(len(shape), -1)[:, inner].max() < 0.01


@pytest.mark.parametrize("name", ["3D", "2D"])
def test_fields_have_the_size_and_smoothness_of_monais(name):
    shape = USUAL[name][1]
    source, inner = ramp(shape), (slice(None), *[slice(4, -4)] * len(shape))

    def statistics(library):
        fixed = (
            library.Rand3DElastic((4, 4), (90, 90), 1) if name == "3D" else library.Rand2DElastic((10, 10), (2, 2), 1)
        )
        fields = np.stack([values(fixed.set_random_state(seed)(source))[inner] for seed in range(6)])
        fields -= fields.mean(axis=0)  # the identity, on which MONAI's bicubic upsampling leaves a ripple
        return fields.std(), np.diff(fields, axis=-1).std()

    assert statistics(mi) == pytest.approx(statistics(mt), rel=0.12)


def test_the_trace_is_far_smaller_than_the_field():
    deformed = USUAL["3D"][0](mi)(torch.zeros(1, 128, 128, 128))
    assert len(mi.Trace.of(deformed).to_json()) < 128**3 * 3 * 4 / 100


def times_reached(deformed, shape):
    """For each source pixel, how many triangles of a fine mesh over the deformed image cover it."""
    fine = tuple(4 * (n - 1) + 1 for n in shape)
    nodes = mi.invert_points(voxel_indices(fine) / 4, deformed).reshape(*fine, 2)
    corners = nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:]
    count = np.zeros(shape, int)
    for a, b, c in (corners[:3], (corners[0], *corners[2:])):
        pixel = np.ceil(np.minimum(np.minimum(a, b), c))  # a triangle is smaller than a pixel
        sides = [
            (q - p)[..., 0] * (pixel - p)[..., 1] > (q - p)[..., 1] * (pixel - p)[..., 0]
            for p, q in ((a, b), (b, c), (c, a))
        ]
        covered = pixel[(sides[0] == sides[1]) & (sides[1] == sides[2])].astype(int)
        np.add.at(count, tuple(covered[within(covered, shape, 0)].T), 1)
    return count


@pytest.mark.parametrize("magnitude", [4, 6])
def test_where_a_field_folds_voxels_are_unseen(magnitude):
    shape = (120, 130)
    source = ramp(shape)
    deformed = mi.Rand2DElastic((12, 12), (magnitude,) * 2, 1, padding_mode="border").set_random_state(1)(source)
    inner = (slice(20, -20),) * 2
    count, seen = times_reached(deformed, shape)[inner], values(mi.coverage(deformed))[0][inner]
    assert (count > 1).sum() > 50
    assert seen[count > 1].mean() < 0.02
    assert seen[count == 1].mean() > 0.99
    assert np.abs(values(mi.invert(deformed) - source))[:, *inner][:, seen].max() < 0.05


def test_a_grid_distortion_that_doubles_back_is_unseen_there():
    source = ramp((40, 9))
    deformed = mi.GridDistortion((4, 1), [(2, -0.5, 1.5, 1, 1), (1, 1)])(source)
    seen = values(mi.coverage(deformed))[0, :, 4]
    assert not seen[16:20].any()
    assert seen[:14].all() and seen[22:].all()
    np.testing.assert_allclose(values(mi.invert(deformed))[0, :, 4][seen][:-3], np.flatnonzero(seen)[:-3], atol=1e-4)


def test_grid_distortion_covers_an_axis_that_its_cells_do_not():
    distorted = mi.GridDistortion(5, [(1.0,) * 6] * 2)(ramp((14, 20)))
    assert values(distorted)[0, -2:].min() >= 12
