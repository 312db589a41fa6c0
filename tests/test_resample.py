"""The planner and the executors against the float64 reference and SciPy."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from monai_inv import Step
from monai_inv.geometry import matrices
from monai_inv.resample import executor, portable, values
from monai_inv.resample.plan import Output
from monai_inv.resample.planner import plan_inverse
from monai_inv.resample.runs import apply_steps
from tests import reference
from tests.chains import chains, in_any_layout, seeds

TILT = matrices.motion(3, (0.3, -0.2, 0.1), (), (0.4, -0.3, 0.2), (1.1, 0.9, 1.2))
SHAPE = (9, 12, 7)
ALIGNED = (Step.window(SHAPE, (1, 2, 0), (7, 9, 7)), Step.flip((7, 9, 7), [2]), Step.resize((7, 9, 7), (5, 13, 4)))
OBLIQUE = (Step.affine(SHAPE, (5, 13, 4), matrices.about_centres(TILT, SHAPE, (5, 13, 4))),)
both_kinds = pytest.mark.parametrize("steps", [ALIGNED, OBLIQUE], ids=["aligned", "oblique"])


@pytest.fixture(params=["numba", "torch"], scope="module", autouse=True)
def each_executor(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "torch":
            patch.setattr(executor.cpu, "execute", portable.execute)
            patch.setattr(portable, "SLAB_ELEMENTS", 2**11)
        yield


def random_values(seed, shape, holes=False, channels=2):
    random = np.random.default_rng(seed)
    array = random.random((channels, *shape), dtype=np.float32)
    if holes:
        array.flat[random.integers(array.size)] = np.nan
    return array


def inverted(voxels, steps, mode, **output):
    result = executor.execute(plan_inverse(steps, mode), voxels, Output(**{"dtype": voxels.dtype, **output}))
    return result.view(-1, *steps[0].input_shape)


@given(st.data(), chains(("nearest", "linear", "cubic", "bicubic", "area")), seeds, st.booleans())
def test_fused_forward_equals_one_step_at_a_time(data, steps, seed, holes):
    array = random_values(seed, steps[0].input_shape, holes)
    result = apply_steps(data.draw(in_any_layout(array)), steps)
    assert result.is_contiguous()
    np.testing.assert_allclose(result, reference.forward(array, steps), atol=2e-5)


@given(st.data(), chains(kinds=("permute", "window"), longest=6), st.sampled_from(["u1", "i2", "u4", "i8", "f2", "c8"]))
def test_moves_of_whole_voxels_are_bit_exact(data, steps, dtype):
    array = (random_values(0, steps[0].input_shape) * 100).astype(dtype)
    result = apply_steps(data.draw(in_any_layout(array)), steps).numpy()
    assert result.dtype == array.dtype
    np.testing.assert_array_equal(result, reference.forward(array, steps))


@given(st.data(), chains(), seeds, st.sampled_from(["linear", "label"]), st.booleans())
def test_inverse_follows_each_grid_in_turn(data, steps, seed, mode, holes):
    array = random_values(seed, steps[-1].output_shape, holes and mode == "linear")
    array = np.floor(array * 3) if mode == "label" else array
    expected, seen = reference.inverse(array, steps, mode, -5.0)
    result = inverted(data.draw(in_any_layout(array)), steps, mode, fill=torch.full((2,), -5.0))
    np.testing.assert_allclose(result, expected, atol=2e-5)
    mask = executor.seen_mask(plan_inverse(steps, "nearest"), torch.device("cpu"))
    np.testing.assert_array_equal(mask.view(seen.shape), seen)


@given(chains(kinds=("permute", "scale", "oblique")), seeds, st.sampled_from(["nearest", "cubic"]))
def test_nearest_and_cubic_inverse(steps, seed, mode):
    array = random_values(seed, steps[-1].output_shape)
    expected, _ = reference.inverse(array, steps, mode, 0.0)
    np.testing.assert_allclose(inverted(torch.from_numpy(array), steps, mode), expected, atol=2e-5)


@given(chains(), seeds)
def test_fused_argmax_and_threshold_equal_those_of_the_linear_inverse(steps, seed):
    scores = torch.from_numpy(np.round(random_values(seed, steps[-1].output_shape, True, channels=4) * 4))
    linear = inverted(scores, steps, "linear")
    seen = executor.seen_mask(plan_inverse(steps, "nearest"), torch.device("cpu")).view(linear.shape[1:])
    assert torch.equal(inverted(scores, steps, "linear", dtype=torch.uint8, argmax=True)[0], linear.argmax(0).byte())
    for level in (-1.0, 2.0):
        masks = inverted(scores, steps, "linear", dtype=torch.uint8, threshold=level)
        assert torch.equal(masks, ((linear >= level) & seen).byte())


@pytest.mark.parametrize(("order", "mode"), [(0, "nearest"), (1, "linear")])
@pytest.mark.parametrize(
    ("padding", "name"),
    [("zeros", "grid-constant"), ("border", "nearest"), ("reflection", "reflect"), ("mirror", "mirror")],
)
def test_agrees_with_scipy(order, mode, padding, name):
    array = random_values(0, SHAPE, channels=1)
    for motion in (TILT, np.diag([1.37, -0.61, 2.13, 1])):
        matrix = matrices.about_centres(motion, SHAPE, (14, 12, 10))
        result = apply_steps(
            torch.from_numpy(array), (Step.affine(SHAPE, (14, 12, 10), matrix, mode=mode, padding=padding),)
        )
        expected = ndimage.affine_transform(array[0], matrix, output_shape=(14, 12, 10), order=order, mode=name)
        np.testing.assert_allclose(result[0], expected, atol=1e-5)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("mode", ["nearest", "linear", "area"])
def test_volumes_of_many_tiles_in_any_memory_order(order, mode, monkeypatch):
    monkeypatch.setattr(portable, "SLAB_ELEMENTS", 2**18)
    shape = (37, 70, 101)
    array = random_values(0, shape, channels=1)
    axes = (0, *(axis + 1 for axis in order))
    voxels = torch.from_numpy(array).permute(axes).contiguous().permute(np.argsort(axes).tolist())
    steps = (
        Step.flip(shape, [1]),
        Step.resize(shape, (50, 41, 64), mode=mode),
        Step.window((50, 41, 64), (-2, 3, -1), (50, 41, 64), fill=3),
    )
    np.testing.assert_allclose(apply_steps(voxels, steps), reference.forward(array, steps), atol=1e-5)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("shape", "size"), [((37, 51, 41), (45, 31, 70)), ((3, 2501), (9, 4100)), ((2501, 9), (171, 3))], ids=str
)
@pytest.mark.parametrize("mode", ["nearest", "linear", "label", "cubic"])
def test_inverses_of_many_tiles_with_margins(order, shape, size, mode):
    whole = tuple(n + 3 for n in size)
    steps = (Step.window(whole, [1] * len(size), size), Step.flip(size, [len(size) - 1]), Step.resize(size, shape))
    array = np.asarray(np.floor(random_values(0, shape, channels=3) * 5), order=order)
    expected, seen = reference.inverse(array, steps, mode, -5.0)
    result = inverted(torch.from_numpy(array), steps, mode, fill=torch.full((3,), -5.0))
    np.testing.assert_allclose(result, expected, atol=2e-5)
    if mode in ("linear", "cubic"):
        labels = inverted(torch.from_numpy(array), steps, mode, dtype=torch.uint8, argmax=True)
        np.testing.assert_array_equal(labels[0], result.numpy().argmax(0) * seen)


@pytest.mark.parametrize("shape", [(11, 19, 43), (45, 75)], ids=str)
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection", "wrap"])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_oblique_tiles_of_whole_and_of_ragged_lanes(shape, padding, mode):
    motion = matrices.motion(len(shape), (0.3, -0.2, 0.1), (), (0.4, -0.3, 0.2), (1.1, 0.9, 1.2))
    steps = (Step.affine(shape, shape, matrices.about_centres(motion, shape, shape), mode=mode, padding=padding),)
    array = random_values(0, shape)
    np.testing.assert_allclose(apply_steps(torch.from_numpy(array), steps), reference.forward(array, steps), atol=2e-5)
    result = inverted(torch.from_numpy(array), steps, mode, fill=torch.full((2,), -5.0))
    np.testing.assert_allclose(result, reference.inverse(array, steps, mode, -5.0)[0], atol=2e-5)


@pytest.mark.parametrize("length", [40, 210], ids=["reused memory", "new pages"])
@pytest.mark.parametrize("margins", [(2, 0, 0), (0, 2, 0), (1, 2, 3)], ids=str)
def test_a_pad_is_zero_whatever_its_memory_held(length, margins):
    array = random_values(0, (length,) * 3, channels=1)
    expected = np.pad(array, [(0, 0), *((n, n) for n in margins)])
    np.full_like(expected, np.nan)  # freed at once, for the output to take
    step = Step.window(array.shape[1:], [-n for n in margins], expected.shape[1:])
    np.testing.assert_array_equal(apply_steps(torch.from_numpy(array), (step,)), expected)


@both_kinds
@pytest.mark.parametrize("dtype", [torch.int16, torch.float16, torch.int32, torch.int64])
def test_label_mode_keeps_each_dtypes_extremes_apart(steps, dtype):
    top = 2048 if dtype.is_floating_point else torch.iinfo(dtype).max
    ids = torch.tensor([-top, top - 1, top], dtype=dtype)
    which = np.floor(random_values(0, (5, 13, 4)) * 3)
    expected, seen = reference.inverse(which, steps, "label", 0)
    result = inverted(ids[which.astype(int)], steps, "label")
    assert torch.equal(result[:, seen], ids[expected.astype(int)][:, seen])


@both_kinds
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 2**-11), (torch.bfloat16, 2**-8), (torch.float64, 1e-12)]
)
def test_floats_are_rounded_once_to_their_own_type(steps, dtype, tolerance):
    voxels = torch.from_numpy(random_values(0, (5, 13, 4))).to(dtype)
    result = inverted(voxels, steps, "linear")
    assert result.dtype == dtype
    expected, _ = reference.inverse(voxels.double().numpy(), steps, "linear", 0.0)
    np.testing.assert_allclose(result.double(), expected, rtol=tolerance * 1.001)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_is_read_and_written_exactly(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, 256, 256)
    result = inverted(every, (Step.identity((256, 256)),), "linear")
    torch.testing.assert_close(result, every, rtol=0, atol=0, equal_nan=True)


@both_kinds
@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.uint16, torch.int64])
def test_nearest_keeps_the_dtype_and_every_bit(steps, dtype):
    ids = torch.tensor(
        [0, 1] if dtype == torch.bool else [torch.iinfo(dtype).max - 1, torch.iinfo(dtype).max], dtype=dtype
    )
    which = (random_values(0, (5, 13, 4)) > 0.5).astype(int)
    expected, seen = reference.inverse(which, steps, "nearest", 0)
    result = inverted(torch.from_numpy(ids.numpy()[which]), steps, "nearest").numpy()
    assert result.dtype == ids.numpy().dtype
    assert (result == ids.numpy()[expected.astype(int)])[:, seen].mean() == 1


def test_a_tie_goes_to_the_lowest_label_beyond_the_signed_range():
    labels = torch.tensor([[[200, 100]]], dtype=torch.uint8)
    assert inverted(labels, (Step.resize((1, 1), (1, 2)),), "label").item() == 100


@both_kinds
def test_integers_interpolate_to_float32(steps):
    array = (random_values(0, (5, 13, 4)) * 2000 - 1000).astype(np.int16)
    result = inverted(torch.from_numpy(array), steps, "linear", dtype=torch.float32)
    np.testing.assert_allclose(result, reference.inverse(array, steps, "linear", 0.0)[0], atol=1e-3)


@both_kinds
def test_infinity_stays_infinity(steps):
    array = random_values(0, (5, 13, 4))
    array[0, :, :6] = -np.inf
    result = inverted(torch.from_numpy(array), steps, "linear")
    np.testing.assert_allclose(result, reference.inverse(array, steps, "linear", 0.0)[0], atol=1e-5)


@pytest.mark.parametrize("start", [0, 1, 2, 3])
def test_ties_round_to_even_in_the_input_of_the_interpolating_step(start):
    line = torch.arange(12.0).view(1, 1, 12)
    steps = (
        Step.window((1, 12), (0, start), (1, 8)),
        Step.flip((1, 8), [1]),
        Step.resize((1, 8), (1, 4), mode="nearest"),
    )
    assert apply_steps(line, steps).flatten().tolist() == [start + 7 - index for index in (0, 2, 4, 6)]
    back = (Step.resize((1, 4), (1, 8)), Step.window((1, 8), (0, -start), (1, 12)))
    assert inverted(line, back, "nearest").flatten().tolist() == [start + index for index in (0, 2, 4, 6)]


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_padding_never_blends_into_the_inverse(mode):
    steps = (
        *ALIGNED[2:],
        Step.window((5, 13, 4), (-3, -3, -3), (12, 20, 9)),
        Step.window((12, 20, 9), (1, 5, 1), (10, 14, 8)),
    )
    padded = apply_steps(torch.ones(1, 5, 13, 4), (steps[1]._replace(fill=np.nan), steps[2]))
    result = inverted(padded, steps, mode, fill=torch.ones(1))
    np.testing.assert_allclose(result, 1, atol=1e-6)


@both_kinds
def test_gradients(steps):
    voxels = torch.from_numpy(random_values(0, (5, 13, 4), channels=1)).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: inverted(x, steps, "linear"), voxels, fast_mode=True)


def test_value_summaries():
    array = (random_values(0, (70, 50, 40)) * 50 + 1e4).astype(np.float32)
    array[0, :30] = 0
    voxels = torch.from_numpy(array).permute(3, 0, 2, 1)
    counted = array[array != 0].astype(float)
    assert values.mean_and_deviation(voxels, True) == pytest.approx((counted.mean(), counted.std()), rel=1e-9)
    assert values.value_range(voxels) == (0, array.max())
    assert not values.all_whole(voxels)
    assert values.all_whole(voxels.round())
    array[1, -1, -1, -3:] = -np.inf, np.nan, -2
    assert values.finite_range(voxels) == (-2, array[np.isfinite(array)].max())
    assert np.isnan(values.value_range(voxels)).all()
