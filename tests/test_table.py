import re
import tracemalloc

import monai.transforms
import numpy as np
import pytest
import torch

import monai_inv as mi
from monai_inv.trace.operations import Foreign, Note, Spatial
from tests.images import AFFINES, image, noise, values


def rows(trace):
    header, rule, *lines = str(trace).splitlines()
    spans = [match.span() for match in re.finditer("-+", rule)]
    return [{header[a:b].strip(): line[a:b].strip() for a, b in spans} for line in lines]


@pytest.mark.parametrize("library", [mi, monai.transforms])
def test_each_step_has_a_row(library):
    steps = [library.Orientation("RAS"), library.Spacing((2, 1.2, 2)), library.SpatialCrop(roi_slices=[slice(0, 5)])]
    trace = mi.Trace.of(library.Compose(steps)(noise((21, 23, 17), AFFINES["LAS"])))
    assert [list(row.values())[1:] for row in rows(trace)] == [
        ["21x23x17", "1x1.2x2", "LAS", "", "100%"],
        ["21x23x17", "1x1.2x2", "RAS", "exact", "100%"],
        ["11x23x17", "2x1.2x2", "RAS", "linear", "100%"],
        ["5x23x17", "2x1.2x2", "RAS", "exact", "47.6%"],
    ]
    assert repr(trace) == str(trace)


@pytest.mark.parametrize("shape", [(20, 23, 17), (70, 61, 45), (300, 211)])
def test_the_share_in_view_is_that_of_coverage(shape):
    steps = [
        mi.Rotate([0.4] * (2 * len(shape) - 3)),
        mi.CenterScaleCrop(0.8),
        mi.BorderPad(9),
        mi.Resize([30] * len(shape)),
    ]
    result = mi.Compose(steps)(noise(shape, channels=1))
    shown = float(rows(mi.Trace.of(result))[-1]["in view"].rstrip("%"))
    assert shown == pytest.approx(100 * values(mi.coverage(result)).mean(), abs=0.2)


def test_a_huge_scan_costs_no_memory_and_one_lost_slice_shows():
    source = mi.Grid((2000, 2000, 3000))
    step = mi.Step.window(source.shape, (0, 0, 1), (2000, 2000, 2999))
    trace = mi.Trace([Spatial("Crop", "", source, (step,))], source, source.after(step), {})
    tracemalloc.start()
    last = rows(trace)[-1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert last["in view"] == "99.9%"
    assert peak < 20e6


def test_letters_follow_the_affine_and_its_space():
    assert rows(mi.Trace.of(noise(matrix=AFFINES["sagittal"])))[0]["orientation"] == "PSR"
    assert rows(mi.Trace.of(noise((8, 9), AFFINES["sagittal"])))[0]["orientation"] == "PS"
    scan = image(torch.ones(1, 4, 5, 6), np.diag([1.0, 2, 3, 1]))
    scan.meta["space"] = "LPS"
    assert rows(mi.Trace.of(scan))[0]["orientation"] == "LPS"


def test_nothing_is_claimed_after_a_step_that_is_not_on_record():
    grid = mi.Grid((4, 5))
    flip = Spatial("Flip", "", grid, (mi.Step.flip(grid.shape, [0]),))
    _, foreign, flipped = rows(mi.Trace([Foreign("Mine", "", (4, 5)), flip], grid, grid, {}))
    assert (foreign["mode"], foreign["shape"], foreign["in view"]) == ("not on record", "?", "?")
    assert (flipped["shape"], flipped["in view"]) == ("4x5", "?")


def test_names_stay_text():
    grid = mi.Grid((4, 5))
    trace = mi.Trace([Note("<script>&\n\x1b[2J", "", (4, 5))], grid, grid, {})
    assert rows(trace)[1]["step"] == r"<script>&\n\x1b[2J"
    assert "&lt;script&gt;&amp;" in trace._repr_html_()
    assert "<script" not in trace._repr_html_()
