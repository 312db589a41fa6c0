"""What only a launch shows: that each variant compiles, how blocks tile the output, and offsets past 2**31."""

import itertools
import os
import re
from unittest import mock

import numpy as np
import pytest
import torch

from monai_inv import Step
from monai_inv.geometry import matrices
from monai_inv.resample import executor, portable, values
from monai_inv.resample.accumulate import accumulate
from monai_inv.resample.defaults import LabelMapTest, ValueDefaults
from monai_inv.resample.gpu import launching
from monai_inv.resample.gpu.values import FLOAT_DTYPES, READABLE_DTYPES, summarize_scores
from monai_inv.resample.plan import Output
from monai_inv.resample.planner import plan_inverse
from monai_inv.resample.tally import Tally
from tests.test_resample import ALIGNED, OBLIQUE, TILT, both_kinds, inverted, random_values
from tests.test_triton import DEFORMED, empty_tally, scores
from tests.triton_backends import compiling, interpreter_builder, interpreting

UPSAMPLED = (Step.resize((10, 26, 4), (5, 13, 4)),)
GEOMETRIES = {"upsampled": UPSAMPLED, "oblique": OBLIQUE, "deformed": DEFORMED, "aligned": ALIGNED}
# Each operation, with its mode, its output, and the dtypes that give it separate variants.
OPERATIONS = {
    "values": ("linear", None, READABLE_DTYPES),
    "values as float32": ("linear", Output(torch.float32), (torch.float16, torch.bfloat16, torch.float64)),
    "cubic": ("cubic", None, READABLE_DTYPES),
    "spline": ("spline2", None, FLOAT_DTYPES[2:3]),
    "argmax": ("linear", Output(torch.uint8, argmax=True), READABLE_DTYPES),
    "wide argmax": ("linear", Output(torch.int16, argmax=True), FLOAT_DTYPES),
    "threshold": ("linear", Output(torch.uint8, threshold=0.5), READABLE_DTYPES),
    "nearest": ("nearest", None, (torch.uint8, torch.int16, torch.float32, torch.int64)),
    "label": ("label", None, READABLE_DTYPES),
    "backward": ("linear", None, FLOAT_DTYPES),
    "accumulate": ("linear", None, FLOAT_DTYPES[:3]),
}


def variants():
    """EVERY_VARIANT=1 gives the whole product for both targets, which takes minutes.

    Otherwise: every operation aligned and oblique, every kernel deformed, and every dtype in some operation, with the
    targets in turn.
    """
    if os.environ.get("EVERY_VARIANT") == "1":
        products = {name: itertools.product(GEOMETRIES, OPERATIONS[name][2], (80, 90)) for name in OPERATIONS}
        return [(name, *rest) for name in OPERATIONS for rest in products[name]]
    dtypes = {
        "values": (torch.float32, torch.bfloat16),
        "cubic": (torch.float16, torch.float32),
        "spline": (torch.float32, torch.float32),
        "argmax": (torch.float32, torch.float16, torch.bfloat16),
        "threshold": (torch.float64, torch.int16),
        "nearest": (torch.uint8, torch.int64),
        "label": (torch.int32, torch.int8, torch.float32),
        "backward": (torch.bfloat16, torch.float32),
        "accumulate": (torch.float32, torch.bfloat16, torch.float16),
    }
    cases = [(name, *rest) for name in dtypes for rest in zip(GEOMETRIES, dtypes[name])]
    return [(*case, capability) for case, capability in zip(cases, itertools.cycle((80, 90)))]


@pytest.mark.parametrize(("operation", "geometry", "dtype", "capability"), variants(), ids=str)
def test_compiles(operation, geometry, dtype, capability):
    mode, output, _ = OPERATIONS[operation]
    plan, voxels = plan_inverse(GEOMETRIES[geometry], mode), scores().to(dtype)
    with compiling(capability) as compiled:
        if operation == "accumulate":
            accumulate(plan, voxels, empty_tally("cpu", None), (0, 1, 2))
        elif operation == "backward":
            executor.execute(plan, voxels.requires_grad_(), Output(dtype)).sum().backward()
        else:
            keeps_dtype = dtype.is_floating_point or mode in ("nearest", "label")
            executor.execute(plan, voxels, output or Output(dtype if keeps_dtype else torch.float32))
    assert len(compiled) == 1 + (operation == "backward")
    for binary in compiled:
        assert f".target sm_{capability}" in binary.asm["ptx"]
        assert binary.asm["cubin"]
        if geometry != "deformed":
            assert not re.search(r"(div|rem)\.[su]64", binary.asm["ptx"])
            assert dtype == torch.float64 or ".f64" not in binary.asm["ptx"]  # most cards are very slow at float64


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_kernels_over_values_compile(dtype):
    voxels = scores().to(dtype)
    with compiling(80) as compiled, np.errstate(all="ignore"):  # nothing runs, so the moments are uninitialized
        summarize_scores(voxels, torch.zeros(5, dtype=torch.int64), ValueDefaults(LabelMapTest([voxels]), True, True))
        values.mean_and_deviation(voxels, True)
        values.map_linearly(voxels, [values.LinearMap()], dtype)
    assert [bool(binary.asm["cubin"]) for binary in compiled] == [True] * 3


def test_sizes_strides_and_alignment_only_choose_between_two_kernels():
    with compiling(80) as compiled:
        for channels, shape in ((1, (1, 1, 1)), (16, (16, 32, 16)), (3, (5, 7)), (2, (3, 3, 3)), (1, (32, 1))):
            voxels = torch.zeros(channels, *shape[:-1], shape[-1] + 1)[..., 1:]
            inverted(voxels, (Step.resize((16, 9, 3)[-len(shape) :], shape),), "linear")
        inverted(scores(), ALIGNED, "linear", fill=torch.arange(4.0)[1:])
    assert len(compiled) == 6
    assert sorted({binary.hash: binary.name for binary in compiled}.values()) == ["interpolate", "interpolate_pairs"]


@pytest.mark.parametrize(
    "motion", [np.diag([1.9, 1.8, 0.7, 1]), np.diag([0.9, 0.8, 0.7, 1]), TILT], ids=["upsampled", "aligned", "oblique"]
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_blocks_of_the_real_size_tile_the_output(motion, order):
    shape = (9, 19, 35)
    plan = plan_inverse(
        (Step.affine(shape, (5, 13, 44), matrices.about_centres(motion, shape, (5, 13, 44))),), "linear"
    )
    voxels = torch.from_numpy(np.asarray(random_values(0, (5, 13, 44), channels=3), order=order))
    tally, volumes = Tally(torch.zeros(1, *shape).int(), torch.zeros(3, *shape)), torch.zeros(3, dtype=torch.int64)
    with interpreting(real_blocks=True):
        result = executor.execute(plan, voxels, Output(torch.float32))
        labels = (voxels * 9).floor()
        by_value = executor.execute(
            plan, labels, Output(torch.float32, defaults=ValueDefaults(LabelMapTest([labels]), True))
        )
        accumulate(plan, voxels, tally, (0, 1, 2), volumes)
    torch.testing.assert_close(result, portable.execute(plan, voxels, Output(torch.float32)))
    assert torch.equal(by_value, portable.execute(plan.nearest, labels, Output(torch.float32)))
    assert torch.equal(tally.mean, result)
    assert volumes.tolist() == result.argmax(0)[tally.count[0] == 1].bincount().tolist()


@both_kinds
@pytest.mark.parametrize("axis", range(4))
def test_sources_that_span_more_than_2_to_the_31(steps, axis):
    """Memory that is never touched is never mapped, so this needs only a few pages."""
    compact = (scores() * 200).byte()
    strides = list(compact.stride())
    strides[axis] = 2**31 // (compact.shape[axis] - 2) + 2**12
    spread = torch.empty_strided(compact.shape, strides, dtype=torch.uint8).copy_(compact)
    with interpreting():
        for mode, dtype in (("linear", torch.float32), ("nearest", torch.uint8), ("label", torch.uint8)):
            assert torch.equal(inverted(spread, steps, mode, dtype=dtype), inverted(compact, steps, mode, dtype=dtype))


@pytest.mark.parametrize("oblique", [False, True], ids=["aligned", "oblique"])
def test_outputs_of_more_than_2_to_the_31(oblique):
    """Only the last block is run."""
    shape, small = (2100, 1024, 1000), (3, 4, 250)
    matrix = np.diag([*np.divide(shape, small), 1.0])
    matrix[2, 1] = 1e-3 * oblique
    steps = (Step.affine(shape, small, matrix, keeps_view=True),)
    voxels = torch.arange(250, dtype=torch.uint8).expand(1, *small)
    expected = np.rint((np.arange(1000) - matrix[2, 1] * 1023 / 256) / 4).clip(0, 249)[-8:]
    launch_kernel, get_program_id, grid = launching.launch_kernel, interpreter_builder.create_get_program_id, []

    def launch_last_program(launch, *tensors):
        grid.extend([launch.grid_x, launch.grid_y, launch.grid_z])
        launch_kernel(launch._replace(grid_x=1, grid_y=1, grid_z=1), *tensors)

    def get_last_id(axis):
        handle = get_program_id(axis)
        handle.data += grid[axis] - 1
        return handle

    with (
        interpreting(real_blocks=True),
        mock.patch.object(launching, "launch_kernel", launch_last_program),
        mock.patch.object(interpreter_builder, "create_get_program_id", get_last_id),
    ):
        result = inverted(voxels, steps, "nearest")
    assert result[0, -1, -1, -8:].tolist() == expected.tolist()
