"""The fused CPU accumulation against the torch version, on images of several tiles."""

import numpy as np
import pytest
import torch

import monai_inv as mi
from monai_inv.resample.accumulate import accumulate, accumulate_with_torch
from monai_inv.resample.planner import lifted, plan_inverse
from monai_inv.tta.result import empty_tally
from tests.images import noise

VIEWS = [
    mi.Flip(None),
    mi.Rotate90(1, (0, -1)),
    mi.Compose([mi.CenterScaleCrop(0.6), mi.Rotate90(3, (-2, -1)), mi.BorderPad(2)]),
    mi.Zoom(1.2),
    mi.RandAffine(1, rotate_range=0.5, translate_range=9).set_random_state(0),
]


@pytest.mark.parametrize("shape", [(21, 45, 70), (150, 131)])
@pytest.mark.parametrize("threshold", [None, 0.3])
def test_the_kernels_agree_with_torch(shape, threshold):
    ours, theirs = (empty_tally((3, *shape), torch.device("cpu"), True, True, threshold) for _ in range(2))
    generator = torch.Generator().manual_seed(0)
    for index, view in enumerate(VIEWS):
        trace = mi.Trace.of(view(noise(shape, channels=1)))
        plan = plan_inverse(trace.steps, "linear" if index > 2 else "nearest")
        logits = 4 * torch.randn(*lifted(trace.grid.shape), 3, generator=generator)
        scores = logits.softmax(dim=-1).movedim(-1, 0)
        scores, order = (scores, (2, 1, 0)) if index % 2 else (scores.contiguous(), (0, 1, 2))
        volumes = torch.zeros(2, 3, dtype=torch.int64)
        accumulate(plan, scores, ours, order, volumes[0])
        accumulate_with_torch(plan, scores, theirs, order, volumes[1])
        assert volumes[0].tolist() == volumes[1].tolist()
    assert torch.equal(ours.count, theirs.count) and ours.count.min() < ours.count.max()
    for name in ("mean", "squares", "entropy"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=2e-6, err_msg=name)


@pytest.mark.parametrize("add", [accumulate, accumulate_with_torch])
def test_a_constant_stays_exact_and_a_nan_stays_where_it_is(add):
    shape = (9, 12, 10)
    tally = empty_tally((2, *shape), torch.device("cpu"), True)
    for view in (mi.Zoom(0.73, keep_size=False), mi.Rotate((0.3, 0.2, 0.1)), mi.Flip(0)):
        trace = mi.Trace.of(view(noise(shape)))
        scores = torch.full((2, *trace.grid.shape), 0.1)
        scores[1, 3, 4, 4] = torch.nan
        add(plan_inverse(trace.steps, "linear"), scores, tally, (0, 1))
    assert (tally.mean[0] == 0.1).all() and not tally.squares[0].any()
    assert 0 < tally.mean[1].isnan().sum() < 50
