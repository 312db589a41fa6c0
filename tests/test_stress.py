"""Random chains against the ramp, threads, interruptions and leaks.

`make stress` runs 10,000 chains with bounds checking on, and the checks that need much time or memory.
"""

import gc
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import monai_inv as mi
from monai_inv.resample.cpu import crews, oblique, threads
from tests.images import (
    AFFINES,
    affine,
    assert_on_grid,
    assert_restored,
    image,
    noise,
    ramp,
    values,
    voxel_indices,
    within,
)

THOROUGH = "MONAI_INV_STRESS" in os.environ
thorough = pytest.mark.skipif(not THOROUGH, reason="run by `make stress`")


def random_transform(random, ndim, pad_value):
    """One that keeps a ramp a ramp. Its padding is NaN or zeros, so that the oracle can tell what it touched."""

    def numbers(low, high, count=ndim):
        return tuple(random.uniform(low, high, count).tolist())

    def sizes(low=1, high=30):
        return tuple(random.integers(low, high, ndim).tolist())

    zeros, blank = {"padding_mode": "zeros"}, {"value": pad_value}
    elastic = (
        lambda: mi.Rand2DElastic((9, 9), (0.3, 1), 1, **zeros),
        lambda: mi.Rand3DElastic((3, 5), (9, 30), 1, **zeros),
    )
    builders = [
        lambda: mi.Orientation(random.choice(["RAS", "LPS", "ALI"])),
        lambda: mi.RandAxisFlip(0.8),
        lambda: mi.RandRotate90(0.8, spatial_axes=random.permutation(ndim)[:2]),
        lambda: mi.Transpose([0, *random.permutation(ndim) + 1]),
        lambda: mi.Spacing(numbers(0.9, 2.5), **zeros),
        lambda: mi.Resize(sizes(), mode="bilinear", align_corners=True),
        lambda: mi.Rotate(numbers(-1, 1, 2 * ndim - 3), keep_size=random.random() < 0.7, **zeros),
        lambda: mi.RandAffine(0.9, numbers(0, 1), numbers(0, 0.2), numbers(0, 3), numbers(0, 0.3), **zeros),
        lambda: mi.RandSpatialCrop(sizes(8), random_size=False),
        lambda: mi.CenterScaleCrop(numbers(0.5, 1)),
        lambda: mi.BorderPad(sizes(0, 4), **blank),
        lambda: mi.ResizeWithPadOrCrop(sizes(), **blank),
        lambda: mi.RandGridDistortion(2, 1, 0.1, **zeros),
        elastic[ndim - 2],
    ]
    return builders[random.integers(len(builders))]()


def check_chain(seed):
    random = np.random.default_rng(seed)
    ndim = int(random.integers(2, 4))
    matrix = list(AFFINES.values())[random.integers(len(AFFINES))] if ndim == 3 else affine(degrees=(0, 0, 20))
    shape = tuple(random.choice([1, 9, 16, 21, 24], ndim, p=[0.04, 0.24, 0.24, 0.24, 0.24]).tolist())
    # A last channel of ones falls wherever padding comes in.
    array = np.concatenate([np.indices(shape), np.ones((1, *shape))]).astype(np.float32)
    source = image(np.asarray(array, order=random.choice(["C", "F"])), matrix)
    # A second pad value would split a lazy run, whose next pass could then read voxels that were clamped at an edge.
    lazy = bool(random.integers(2))
    transforms = [random_transform(random, ndim, 0 if lazy else np.nan) for _ in range(random.integers(1, 9))]
    result = mi.Compose(transforms, lazy=lazy).set_random_state(seed)(source)
    trace = mi.Trace.from_json(mi.Trace.of(result).to_json())

    # Forward: each voxel holds the source coordinate that the trace gives it, unless an edge or a bend intervened.
    points = voxel_indices(result.shape[1:])
    found = values(result).reshape(ndim + 1, -1).T
    bent = any(step.warp for step in trace.steps)
    clear = np.abs(found[:, -1] - 1) < 1e-6
    for count in range(len(trace) if not bent else 0):
        part = mi.Trace(trace.operations[count:], trace.operations[count].source, trace.grid, {})
        clear &= within(mi.invert_points(points, part), part.source.shape, 0)
    stretched = any(1 in step.input_shape and step.index_map is None for step in trace.steps)
    if not (bent or stretched):
        np.testing.assert_allclose(found[clear, :-1], mi.invert_points(points, trace)[clear], atol=2e-3)

    # Inverse: a ramp on the network's grid shows where each source voxel was read, bends included.
    marked = np.indices(result.shape[1:]).astype(np.float32)
    back, seen = mi.invert(marked, trace, mode="linear", fill=np.nan), values(mi.coverage(trace))[0]
    assert_on_grid(back, source)
    np.testing.assert_array_equal(np.isfinite(values(back)).all(axis=0), seen)
    points, clear = voxel_indices(shape), np.ones(seen.size, bool)
    for count, operation in enumerate(trace, 1):
        part = mi.Trace(trace.operations[:count], trace.source, operation.output(), {})
        clear &= within(mi.replay_points(points, part), part.grid.shape, 0.05 * bent)
    assert seen.ravel()[clear].all()
    read = values(back).reshape(ndim, -1).T[clear]
    np.testing.assert_allclose(mi.invert_points(read, trace), points[clear], atol=0.05 if bent else 2e-3)
    return int(clear.sum())


def test_random_chains_agree_with_the_ramp():
    checked = []
    for seed in range(10_000 if THOROUGH else 150):
        try:
            checked.append(check_chain(seed))
        except Exception as error:
            error.add_note(f"Chain {seed}.")
            raise
    assert np.mean(np.array(checked) > 0) > 0.7


def test_threads_share_one_pipeline():
    pipeline = mi.Compose([mi.RandFlipd("image", 0.5), mi.RandRotated("image", 0.3, prob=1), mi.Spacingd("image", 1.3)])

    def round_trip(number):
        source = ramp((40 + number % 3, 44, 42))
        assert_restored(pipeline.inverse(pipeline({"image": source}, threading=True))["image"], source)

    with ThreadPoolExecutor(6) as pool:
        assert len(list(pool.map(round_trip, range(48)))) == 48


@pytest.fixture(params=["torch's team", "our pool"])
def each_kind_of_thread(request, monkeypatch):
    if request.param == "our pool":
        monkeypatch.setattr(threads, "_team_starter", lambda process_id: 0)
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "label"])
@pytest.mark.parametrize("angle", [0, 0.3])
def test_the_number_of_threads_changes_no_bit(each_kind_of_thread, mode, angle):
    source = (noise((90, 100, 110)) * 4).floor()
    transform = mi.Compose([mi.Affine((angle, 0, 0), scale_params=(0.9, 1.1, 0.8), mode=mode), mi.NormalizeIntensity()])
    results = []
    for count in (1, 2, 5):
        torch.set_num_threads(count)
        result = transform(source)
        results.append(np.concatenate([values(result), values(mi.invert(result, argmax=True))]))
    np.testing.assert_array_equal(results[1], results[0])
    np.testing.assert_array_equal(results[2], results[0])


def test_ctrl_c_stops_a_long_inverse_between_pieces(each_kind_of_thread, monkeypatch):
    source, pieces, kernel = ramp((120, 120, 120)), [], oblique._interpolate
    like = mi.Rotate((0.1, 0.1, 0))(source)

    def interrupted(crew, arguments):
        kernel(crew, arguments)
        if threading.current_thread() is threading.main_thread():
            pieces.append(crew)
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threads, "_LONGEST_PIECE", 100_000)
        patch.setattr(oblique, "_interpolate", interrupted)
        mi.invert(like)
    assert len(pieces) == 1 and pieces[0][crews.STOP] < 120**3 / 2048 / 4
    assert_restored(mi.invert(like), source)


FORKING = """
import multiprocessing, numpy as np, torch, monai_inv as mi

def work(_):
    flipped = mi.Flip(0)(np.ones((1, 128, 128, 128), np.float32)).as_tensor()
    return float(flipped.mul(2).sum()) if multiprocessing.parent_process() else None

torch.set_num_threads(2)
for _ in range(2):
    work(0)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(work, range(2)) == [2.0 * 128**3] * 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_can_use_our_threads_and_torchs():
    assert subprocess.run([sys.executable, "-c", FORKING], timeout=240).returncode == 0


def test_iterations_leak_neither_memory_nor_threads():
    pipeline = mi.Compose([mi.RandZoom(1), mi.Rand3DElastic((3, 4), (5, 9), 0.2, 0.2), mi.RandSpatialCrop(10)])
    source = noise((14, 14, 14), channels=1)

    def held_after(iterations):
        for _ in range(iterations):
            mi.invert(pipeline(source))
        gc.collect()
        return tracemalloc.get_traced_memory()[0], threading.active_count()

    held_after(30)
    tracemalloc.start()
    try:
        full_caches, later = held_after(300), held_after(2000 if THOROUGH else 200)
    finally:
        tracemalloc.stop()
    assert later[0] - full_caches[0] < 2**18
    assert later[1] == full_caches[1]


class Doomed(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return mi.Spacing(1.5)(ramp())


def test_a_killed_worker_is_an_error_and_the_parent_goes_on():
    with pytest.raises((RuntimeError, OSError, EOFError)):
        list(mi.DataLoader(Doomed(), num_workers=1, multiprocessing_context="fork"))
    assert_restored(mi.invert(Doomed()[0]), ramp())


@thorough
def test_processes_compile_into_one_cold_cache(tmp_path):
    script = (
        "from monai_inv import *; from tests.images import *; assert_restored(invert(Spacing(1.5)(ramp())), ramp())"
    )
    for count in (4, 1):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        processes = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(count)]
        assert [process.wait() for process in processes] == [0] * count


@thorough
@pytest.mark.parametrize(
    "transform", [mi.Flip((0, 2)), mi.Rotate((0.01, 0, 0), mode="nearest"), mi.Zoom(1.01, "nearest")]
)
def test_more_than_2_to_the_31_elements(transform):
    shape = (1300, 1300, 1301)
    planes = (torch.arange(shape[0]) // 6).to(torch.uint8).view(1, -1, 1, 1)
    like = transform(planes.expand(1, *shape))
    back = mi.invert(like).as_tensor()
    assert back.numel() > 2**31
    for plane in (20, 651, 1280):
        assert torch.equal(back[0, plane, 30:-30, 30:-30], planes[0, plane].expand(1240, 1241))


ON_ANY_PROCESSOR = """
from tests.test_resample import *

for dtype, tolerance in ((torch.float32, 1e-6), (torch.float16, 2**-11 * 1.001)):
    voxels = torch.from_numpy(random_values(0, (5, 13, 4))).to(dtype)
    expected, _ = reference.inverse(voxels.double().numpy(), ALIGNED, "linear", 0.0)
    np.testing.assert_allclose(inverted(voxels, ALIGNED, "linear").double(), expected, rtol=tolerance)
    assert values.value_range(voxels) == (voxels.min(), voxels.max())
"""


@thorough
def test_a_processor_without_avx2_or_float16(tmp_path):
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", ON_ANY_PROCESSOR], env=environment).returncode == 0
