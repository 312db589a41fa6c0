"""The Triton kernels, under the interpreter and on a GPU: the other executors' cases, and what is new here."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import monai_inv as mi
from monai_inv import Step
from monai_inv.geometry import matrices
from monai_inv.geometry.warps import Warp
from monai_inv.resample import executor, portable
from monai_inv.resample.accumulate import accumulate
from monai_inv.resample.cpu.executor import execute as execute_on_cpu
from monai_inv.resample.defaults import LabelMapTest, ValueDefaults
from monai_inv.resample.plan import Output
from monai_inv.resample.planner import forward_hop, plan, plan_inverse
from monai_inv.resample.points import move_points
from monai_inv.resample.runs import apply_steps
from monai_inv.resample.tally import Tally, add_values
from monai_inv.resample.values import LinearMap, map_linearly, mean_and_deviation
from tests import test_contract, test_deformations, test_resample
from tests.catalogue import CASES
from tests.chains import chains, in_any_layout, seeds
from tests.images import AFFINES, Elsewhere, ramp, values, voxel_indices, within
from tests.test_resample import ALIGNED, OBLIQUE, SHAPE, both_kinds, inverted, random_values
from tests.triton_backends import interpreting, on_the_gpu, without_kernels

SHARED_CASES = {
    test_resample: (
        "test_fused_forward_equals_one_step_at_a_time",
        "test_moves_of_whole_voxels_are_bit_exact",
        "test_inverse_follows_each_grid_in_turn",
        "test_nearest_and_cubic_inverse",
        "test_fused_argmax_and_threshold_equal_those_of_the_linear_inverse",
        "test_agrees_with_scipy",
        "test_floats_are_rounded_once_to_their_own_type",
        "test_every_16_bit_float_is_read_and_written_exactly",
        "test_nearest_keeps_the_dtype_and_every_bit",
        "test_integers_interpolate_to_float32",
        "test_infinity_stays_infinity",
        "test_ties_round_to_even_in_the_input_of_the_interpolating_step",
        "test_padding_never_blends_into_the_inverse",
        "test_gradients",
    ),
    test_deformations: (
        "test_a_grid_distortion_that_doubles_back_is_unseen_there",
        "test_grid_distortion_covers_an_axis_that_its_cells_do_not",
    ),
}
globals().update({name: getattr(module, name) for module, names in SHARED_CASES.items() for name in names})

BENDS = np.random.default_rng(0).normal(size=(3, 5, 7, 4))
DEFORMED = (OBLIQUE[0]._replace(warp=Warp.spline(0.5 * BENDS, (3, 3, 3))),)
FOLDED = (OBLIQUE[0]._replace(warp=Warp.spline(9 * BENDS, (3, 3, 3))),)
all_kinds = pytest.mark.parametrize("steps", [ALIGNED, OBLIQUE, DEFORMED], ids=["aligned", "oblique", "deformed"])
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)], ids=["interpreter", "cuda"])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def launched(device, request, monkeypatch):
    if device == "cpu" and hasattr(request.function, "hypothesis"):  # the interpreter is slow
        fewer = settings(max_examples=settings().max_examples // 6)
        monkeypatch.setattr(request.function, "_hypothesis_internal_use_settings", fewer)
    with interpreting() if device == "cpu" else on_the_gpu() as names:
        yield names


def scores(channels=3):
    return torch.from_numpy(random_values(0, (5, 13, 4), channels=channels))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_transform_keeps_its_contract(case, launched, monkeypatch):
    monkeypatch.setattr(test_contract, "AFFINES", {"oblique": AFFINES["oblique"]})
    test_contract.test_the_affine_is_true_and_the_inverse_restores(case, case.dimensions[0], "cpu")
    assert len(launched) >= (1 if "Intensity" in str(case) else 2)  # linear maps are left to torch


@given(chains(("nearest", "linear", "cubic", "bicubic", "area")), seeds, st.booleans())
def test_every_padding_rule_in_every_mode_of_the_kernels(steps, seed, labelled):
    steps = tuple(step._replace(mode="label") if labelled and step.mode == "linear" else step for step in steps)
    voxels = torch.from_numpy(random_values(seed, steps[0].input_shape) * 4).floor()
    result = apply_steps(voxels, steps)
    with without_kernels():
        torch.testing.assert_close(result, apply_steps(voxels, steps))


@all_kinds
@pytest.mark.parametrize(
    ("mode", "output", "kernel"),
    [
        ("linear", Output(torch.float32, torch.tensor([-1.0, -2, -3])), "interpolate"),
        ("linear", Output(torch.uint8, argmax=True), "interpolate"),
        ("nearest", Output(torch.int16, argmax=True), "interpolate"),
        ("linear", Output(torch.uint8, threshold=1.7), "interpolate"),
        ("nearest", Output(torch.float32, torch.tensor([-1.0, -2, -3])), "gather"),
        ("label", Output(torch.float32), "gather"),
    ],
    ids=["values", "argmax", "nearest argmax", "threshold", "nearest", "label"],
)
def test_one_launch_gives_what_torch_gives(steps, mode, output, kernel, launched):
    """Forward, since the inverse of a field is only as exact as its solver's tolerance."""
    voxels = torch.from_numpy(random_values(0, SHAPE, channels=3) * 4)
    voxels = voxels.floor() if mode == "label" else voxels
    whole = plan([forward_hop(step) for step in steps], mode)
    result = executor.execute(whole, voxels, output)
    assert [name.removesuffix("_pairs") for name in launched] == [kernel]
    torch.testing.assert_close(result, portable.execute(whole, voxels, output), rtol=0, atol=2e-5)


@both_kinds
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64])
def test_labels_are_compared_by_value_in_their_own_type(steps, dtype, launched):
    ids = {torch.bool: [0, 1, 1], torch.int64: [-(2**62), 2**62, 2**62 + 1]}.get(dtype, [-2, -1, 3])
    labels = torch.tensor(ids, dtype=dtype)[(scores(2) * 3).long()]
    for chain in (steps, (Step.resize((5, 13, 2), (5, 13, 4)),)):  # the second is all ties
        inverse = plan_inverse(chain, "label")
        assert torch.equal(
            executor.execute(inverse, labels, Output(dtype)), portable.execute(inverse, labels, Output(dtype))
        )
    assert launched == ["gather"] * 2


@both_kinds
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_scores_are_compared_in_float32(steps, dtype):
    narrow = (1 + scores() / 50).to(dtype)
    for output in ({"argmax": True}, {"threshold": 1.0101}):
        expected = inverted(narrow.float(), steps, "linear", dtype=torch.uint8, **output)
        assert torch.equal(inverted(narrow, steps, "linear", dtype=torch.uint8, **output), expected)


def test_a_float64_threshold_is_not_rounded():
    voxels = torch.tensor([0.1 - 1e-12, 0.1, 0.1 + 1e-12], dtype=torch.float64).view(1, 1, 3)
    masks = inverted(voxels, (Step.identity((1, 3)),), "linear", dtype=torch.uint8, threshold=0.1)
    assert masks.flatten().tolist() == [0, 1, 1]


def test_more_classes_than_a_byte_holds():
    voxels = torch.eye(260)[:, 250:].reshape(260, 2, 5)
    labels = inverted(voxels, (Step.identity((2, 5)),), "linear", dtype=torch.int16, argmax=True)
    assert labels.flatten().tolist() == list(range(250, 260))


@both_kinds
def test_a_constant_stays_exactly_that(steps):
    result = inverted(torch.full((1, 5, 13, 4), 0.7), steps, "linear", fill=torch.full((1,), 0.7))
    assert (result == 0.7).all()


DEFORMATIONS = {
    "3D": (mi.Rand3DElastic((5, 7), (100, 150), 1, (0.3, 0.2), scale_range=0.1), (20, 23, 17)),
    "2D": (mi.Rand2DElastic((20, 30), (1, 2), 1, padding_mode="reflection"), (50, 61)),
    "steep": (mi.Rand2DElastic((12, 12), (2.4, 2.4), 1, padding_mode="border"), (50, 61)),
    "knots, turned": (
        mi.Compose([mi.GridDistortion((4, 2), [(2, -0.5, 1.5, 1, 1), (1.2, 0.7, 1)]), mi.Rotate(0.3)], lazy=True),
        (40, 29),
    ),
}


@pytest.mark.parametrize("name", DEFORMATIONS)
def test_deformations_run_both_ways_in_the_kernel(name, launched):
    transform, shape = DEFORMATIONS[name]

    def round_trip():
        deformed = transform.set_random_state(1)(ramp(shape))
        return values(deformed), values(mi.invert(deformed)), values(mi.coverage(deformed))[0]

    deformed, restored, seen = round_trip()
    assert launched[-2:] == ["interpolate", "gather"] and launched[0] == "interpolate"
    with without_kernels():  # which has the CPU's coordinates
        expected, expected_restored, expected_seen = round_trip()
    np.testing.assert_allclose(deformed, expected, atol=1e-4)
    # Each solver stops within 0.01 voxels of its goal, which can move a voxel across the edge.
    both = seen & expected_seen
    assert both.mean() > 0.5 and (seen != expected_seen).mean() < 0.002
    np.testing.assert_allclose(restored[:, both], expected_restored[:, both], atol=0.01)


def test_a_field_too_steep_for_plain_iteration_is_solved(launched):
    shape = (5, 13, 4)
    slopes = np.array([[1.2, 0.2, -0.3], [-0.5, 1.1, 0.3], [0.2, -0.2, 1.4]])
    controls = 3 * (np.indices(BENDS.shape[1:]).T - [2, 3, 1.5]).T
    steps = (OBLIQUE[0]._replace(warp=Warp.spline(np.tensordot(slopes, controls, 1) + 0.3 * BENDS, (3, 3, 3))),)
    found = inverted(
        torch.from_numpy(np.indices(shape)).double(), steps, "linear", fill=torch.full((3,), -9.0).double()
    )
    assert launched == ["interpolate"]
    expected = move_points(voxel_indices(SHAPE), steps, to_input=False)
    inside = within(expected, shape, 0.02)
    assert inside.mean() > 0.5
    # The field stretches, so a miss of 0.01 voxels comes from a point that is closer than that.
    np.testing.assert_allclose(found.flatten(1).T[inside], expected[inside], atol=0.01)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(9, 11, 4), (5, 21, 9), (16, 7, 3), (1, 12, 4)], ids=str)
@pytest.mark.parametrize("options", [{}, {"argmax": True}, {"threshold": 0.5}], ids=["values", "argmax", "threshold"])
def test_voxels_that_share_a_cell_get_the_bits_that_they_get_alone(size, align_corners, options, launched):
    """With a margin and a flip; and with a NaN and an infinity, which must not reach a voxel that shares their cell."""
    margined = tuple(length + 1 for length in size)
    steps = (Step.window(margined, (1, 0, 1), size), Step.flip(size, [1]), Step.resize(size, (5, 6, 4), align_corners))
    voxels = torch.from_numpy(random_values(0, (5, 6, 4), holes=True, channels=3))
    voxels[1, 2, 3, 1] = -torch.inf
    results, dtype = [], torch.uint8 if options else torch.float32
    for gain in (0, 5):
        with mock.patch("monai_inv.resample.gpu.packing._MIN_PAIRING_GAIN", gain):
            executor.import_gpu_module("launching")._call_cached.cache_clear()
            results.append(inverted(voxels, steps, "linear", dtype=dtype, **options))
    assert launched == ["interpolate_pairs", "interpolate"]
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    expected = portable.execute(plan_inverse(steps, "linear"), voxels, Output(dtype, **options))
    torch.testing.assert_close(results[0], expected, equal_nan=True)


def test_what_no_kernel_covers_goes_to_torch(launched):
    cases = [(FOLDED, "linear", scores()), (ALIGNED, "nearest", scores().cfloat())]
    cases += [(ALIGNED, "label", (scores() * 3).to(torch.uint16)), (ALIGNED, "label", scores().requires_grad_())]
    for steps, mode, voxels in cases:
        result = inverted(voxels, steps, mode)
        expected = portable.execute(plan_inverse(steps, mode), voxels, Output(voxels.dtype))
        torch.testing.assert_close(result, expected)
        assert result.requires_grad == voxels.requires_grad
    assert launched == []


SOURCE_SHAPE = (21, 34, 18)
WIDE_STEPS = {
    "area": (Step.resize(SOURCE_SHAPE, (8, 13, 25), mode="area"), 1),
    "area by axis": (Step.resize(SOURCE_SHAPE, (4, 5, 3), mode="area"), 3),
    "anti-aliased": (Step.resize(SOURCE_SHAPE, (9, 11, 18), blur=(1.0, 1.5, 0.0)), 2),
    "anti-aliased nearest": (Step.resize(SOURCE_SHAPE, (9, 11, 7), mode="nearest", blur=(1.0, 1.5, 0.8)), 3),
    "cubic": (Step.resize(SOURCE_SHAPE, (30, 13, 25), mode="cubic"), 1),
}


@pytest.mark.parametrize("name", WIDE_STEPS)
def test_many_taps_between_a_permutation_and_padding(name, launched):
    step, pass_count = WIDE_STEPS[name]
    padded_shape = [length + 3 for length in step.output_shape]
    steps = (
        Step.permute((18, 21, 34), (1, 2, 0), flipped=[2]),
        step,
        Step.window(step.output_shape, (-1, -2, 0), padded_shape, fill=7.0),
    )
    voxels = torch.from_numpy(random_values(0, (18, 21, 34), holes=True))
    result = apply_steps(voxels, steps)
    assert launched == ["interpolate"] * pass_count
    with without_kernels():
        torch.testing.assert_close(result, apply_steps(voxels, steps), equal_nan=True)


@pytest.mark.parametrize("padding", ["constant", "zeros", "border", "reflection", "mirror", "wrap"])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_oblique_ties_and_edges_fall_as_on_the_cpu(mode, padding):
    """In thirds and sixths, which no binary format holds, a large share of the voxels lies on a tie or an edge."""
    shape = (3, 40, 700)
    matrix = np.array([[1, 0, 0, 0], [0, 1 / 3, 1 / 6, -61.5], [0, -1 / 6, 7 / 6, -2.5], [0, 0, 0, 1]])
    inner = Step.affine(shape, shape, matrix, mode=mode, padding=padding)
    outer = Step.affine(shape, shape, np.diag([1, 3, 2 / 3, 1]), mode=mode, padding="border")
    voxels = torch.from_numpy(random_values(0, shape, channels=1))
    fill = 0.0 if padding == "zeros" else -1.0  # which blends toward 0, and so has no other fill
    for steps in ((inner,), (inner, outer)):
        whole, output = plan([forward_hop(step) for step in steps], mode), Output(torch.float32, torch.full((1,), fill))
        expected = execute_on_cpu(whole, voxels, output)
        for execute in (executor.execute, portable.execute):
            torch.testing.assert_close(execute(whole, voxels, output), expected, rtol=0, atol=2e-6)


SCIPY_MODES = ["constant", "grid-constant", "nearest", "reflect", "mirror", "grid-wrap"]


@pytest.mark.parametrize("geometry", ["aligned", "oblique", "deformed", "2D"])
@pytest.mark.parametrize(
    ("order", "scipy_mode"),
    [*zip([0, 5, 4, 2, 5, 1], SCIPY_MODES), (0, "grid-wrap"), (1, "constant"), *zip([3] * 6, SCIPY_MODES)],
)
def test_splines_equal_scipys(order, scipy_mode, geometry, device, launched):
    shape = (19, 14) if geometry == "2D" else (9, 12, 11)
    size = tuple(length + 3 for length in shape)
    angles = () if geometry == "aligned" else (0.3, -0.2, 0.1)
    # No voxel lies within the tolerance of a tie, which SciPy does not have.
    motion = matrices.motion(len(shape), angles, (), (0.43, -0.32, 0.27), (1.1, 0.9, 1.2))
    fields = {"mode": f"spline{order}", "options": json.dumps({"mode": scipy_mode})}
    if geometry == "deformed":
        fields["warp"] = Warp.spline(np.random.default_rng(0).normal(size=(3, 7, 8, 8)), (3, 3, 3))
    step = Step.affine(shape, size, matrices.about_centres(motion, shape, size), **fields)
    voxels = torch.from_numpy(random_values(0, shape))
    expected, moved = apply_steps(voxels, (step,)), voxels.cuda() if device == "cuda" else voxels.as_subclass(Elsewhere)
    assert launched == []
    torch.testing.assert_close(apply_steps(moved, (step,)).cpu(), expected, rtol=0, atol=2e-5)
    assert launched
    with without_kernels():
        torch.testing.assert_close(apply_steps(moved, (step,)).cpu(), expected, rtol=0, atol=2e-5)


def test_coordinates_beyond_the_fixed_point_range():
    matrix = np.array([[1, 0.25, 2.0**24], [0.125, 1, -3], [0, 0, 1]])
    whole = plan([forward_hop(Step.affine((7, 9), (7, 9), matrix, padding="wrap"))], "linear")
    voxels, output = torch.from_numpy(random_values(0, (1, 7, 9))), Output(torch.float32)
    torch.testing.assert_close(executor.execute(whole, voxels, output), portable.execute(whole, voxels, output))


@both_kinds
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("content", ["scores", "positive", "labels", "not finite"])
def test_default_mode_and_fill_are_decided_on_the_device(steps, dtype, content, device, launched):
    voxels = torch.from_numpy(random_values(0, (5, 13, 4), channels=18)) * 9 - 4 * (content != "positive")
    voxels = voxels if content == "positive" else voxels.floor()
    voxels[-1, -1, -1, -1] = {"scores": -6.5, "positive": 0.5, "labels": -7, "not finite": -torch.inf}[content]
    voxels = voxels.to(device, dtype)
    minimum = {"scores": -6.5, "positive": 0, "labels": -7, "not finite": -4}[content]
    mode = "linear" if content in ("scores", "positive") else "nearest"
    steps = (Step.window((12, 12, 7), (1, 0, 0), SHAPE), *steps)
    result = inverted(voxels, steps, "linear", defaults=ValueDefaults(LabelMapTest([voxels]), True, True))
    assert launched[0] == "_summarize_scores" and len(launched) == 2
    assert torch.equal(result, inverted(voxels, steps, mode, fill=torch.full((18,), minimum, dtype=dtype)))
    fill = torch.arange(18).to(dtype)
    result = inverted(voxels, steps, "linear", fill=fill, defaults=ValueDefaults(LabelMapTest([voxels]), True))
    assert torch.equal(result, inverted(voxels, steps, mode, fill=fill))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("has_other_item", [False, True])
@pytest.mark.parametrize(("plan_mode", "fills_zero"), [("nearest", True), ("linear", True), ("linear", False)])
@pytest.mark.parametrize(
    ("low", "high", "step"), [(0, 1, 0.125), (2, 7, 0.5), (-3, 5, 0.5), (-1, 5, 1), (0, 5, 1), (256, 500, 2)]
)
def test_the_device_decides_as_the_host_does(low, high, step, plan_mode, fills_zero, has_other_item, dtype):
    voxels = (low + step * (scores() * (high - low) / step).floor()).to(dtype)
    steps = (Step.window((12, 12, 7), (1, 0, 0), SHAPE), *ALIGNED)

    def invert():
        test = LabelMapTest([voxels, torch.full((3,), 0.5)][: 1 + has_other_item])
        defaults = ValueDefaults(test, plan_mode == "linear" and fills_zero, True, fills_zero, True)
        return inverted(voxels, steps, plan_mode, defaults=defaults)

    result = invert()
    with without_kernels():
        expected = invert()
    assert torch.equal(result[:, 0], expected[:, 0])  # the margin
    torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("only_nonzero", [False, True])
def test_intensity_kernels_equal_the_cpus(dtype, only_nonzero, device, launched):
    voxels = (torch.from_numpy(random_values(0, (17, 19, 15))) * 120 + 100).to(dtype).transpose(1, 3)
    voxels[:, :3] = 0
    maps = [LinearMap(150, 7, 4, 0, -20, 30, 1e-30 * only_nonzero), LinearMap(offset=7)]

    def compute(voxels):
        mapped = [map_linearly(voxels, own, torch.float32, only_nonzero).cpu() for own in (maps, maps[:1])]
        return mean_and_deviation(voxels, only_nonzero), torch.stack(mapped)

    moments, mapped = compute(voxels.to(device))
    assert launched == ["_map_linearly", "_map_linearly", "_compute_moments"]
    with mock.patch("monai_inv.resample.values.runs_triton", lambda device: False):
        expected_moments, expected_mapped = compute(voxels)
    assert moments == pytest.approx(expected_moments, rel=1e-12)
    assert torch.equal(mapped, expected_mapped)


def compute_gradients(voxels, steps):
    """The result, its gradient, and a second derivative."""
    voxels = voxels.detach().requires_grad_()
    result = apply_steps(voxels, steps)
    weights = torch.from_numpy(random_values(1, result.shape[1:]))
    (gradient,) = torch.autograd.grad((weights * result**2).sum(), voxels, create_graph=True)
    return result, gradient, torch.autograd.grad(gradient.square().sum(), voxels)[0]


@given(st.data(), chains(("nearest", "linear", "cubic", "area"), longest=3), seeds)
def test_first_and_second_derivatives_equal_torchs(data, steps, seed):
    voxels = data.draw(in_any_layout(random_values(seed, steps[0].input_shape)))
    results = compute_gradients(voxels, steps)
    with without_kernels():
        for result, expected in zip(results, compute_gradients(voxels, steps)):
            torch.testing.assert_close(result, expected, rtol=0, atol=1e-5 * max(1, expected.abs().max().item()))


@all_kinds
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_the_backward_pass_is_one_launch_and_the_adjoint(steps, dtype, launched):
    voxels = scores().to(dtype).requires_grad_()
    result = inverted(voxels, steps, "linear")
    weights = torch.from_numpy(random_values(1, SHAPE, channels=3)).to(dtype)
    result.backward(weights)
    assert launched[1:] == ["interpolate" if steps is ALIGNED else "scatter"]
    assert voxels.grad.dtype == dtype
    products = [(a.detach().double() * b.double()).sum().item() for a, b in ((result, weights), (voxels, voxels.grad))]
    assert products[0] == pytest.approx(products[1], rel=4 * torch.finfo(dtype).eps)


def test_deterministic_algorithms_avoid_atomic_additions(launched):
    torch.use_deterministic_algorithms(True)
    try:
        inverted(scores().requires_grad_(), OBLIQUE, "linear").sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert launched == []


@both_kinds
def test_the_operator_passes_torchs_own_checks(steps, device):
    with mock.patch.object(torch.ops.monai_inv, "resample", wraps=torch.ops.monai_inv.resample) as operator:
        inverted(scores().to(device).requires_grad_(), steps, "linear")
    assert set(torch.library.opcheck(torch.ops.monai_inv.resample.default, operator.call_args.args).values()) == {
        "SUCCESS"
    }


def empty_tally(device, threshold, squares=True, entropy=True):
    def zeros(channels, dtype=torch.float32):
        return torch.zeros(channels, *SHAPE, dtype=dtype, device=device)

    entropies = zeros(1 if threshold is None else 3) if entropy else None
    return Tally(zeros(1, torch.int32), zeros(3), zeros(3) if squares else None, entropies, threshold)


@pytest.mark.parametrize("threshold", [None, 0.4])
@pytest.mark.parametrize(
    "wanted", [(1, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1)], ids=["all", "squares", "entropy", "volumes"]
)
def test_accumulating_equals_inverting_and_then_adding(threshold, wanted, device, launched):
    views = [(ALIGNED, "linear", (0, 1, 2), torch.float32), (OBLIQUE, "nearest", (1, 0, 2), torch.float16)]
    views += [(DEFORMED, "linear", (0, 2, 1), torch.bfloat16)] * all(wanted)
    tally, expected = empty_tally(device, threshold, *wanted[:2]), empty_tally("cpu", threshold, *wanted[:2])
    volumes, expected_volumes = torch.zeros(2, 3, dtype=torch.int64) if wanted[2] else (None, None)
    volumes = volumes.to(device) if wanted[2] else None
    for seed, (steps, mode, order, dtype) in enumerate(views):
        voxels = (torch.from_numpy(random_values(seed, (4, 13, 5), holes=seed == 1, channels=3)) * 1.2 - 0.1).to(dtype)
        voxels, inverse = voxels.transpose(1, 3), plan_inverse(steps, mode)
        accumulate(inverse, voxels.to(device), tally, order, volumes)
        assert launched[-1:] == ["accumulate"]
        resampled = executor.execute(inverse, voxels[list(order)], Output(torch.float32))
        add_values(expected, resampled, executor.seen_mask(inverse.nearest, torch.device("cpu")), expected_volumes)
    assert expected.count.unique().tolist()[:3] == [0, 1, 2]
    torch.testing.assert_close(
        (*tally[:4], volumes), (*expected[:4], expected_volumes), equal_nan=True, check_device=False
    )


def test_tta_adds_each_view_in_one_launch(device, launched):
    def averaged():
        views = mi.RandAffine(1, rotate_range=0.3, padding_mode="border")
        result = mi.TTA(lambda x: (x / 9).softmax(1), views=views, num_views=3, seed=0)(ramp(SHAPE).to(device))
        return [values(part) for part in (result.mean, result.std, result.entropy, result.count)]

    found = averaged()
    assert launched.count("accumulate") == 3
    with without_kernels():
        torch.testing.assert_close(found, averaged())


def test_accumulating_a_constant_leaves_no_deviation(device):
    tally = empty_tally(device, None)
    for steps in (ALIGNED, OBLIQUE, ALIGNED):
        accumulate(plan_inverse(steps, "linear"), torch.full((3, 5, 13, 4), 0.3, device=device), tally, (0, 1, 2))
    assert torch.equal(tally.mean == 0.3, (tally.count > 0).expand_as(tally.mean))
    assert not tally.squares.any()
