"""What surrounds the kernels and needs no GPU to test: the choice of executor, memory, and the benchmark's logic."""

import runpy
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from monai_inv import Step, resample
from monai_inv.resample import accumulate, executor, values
from monai_inv.resample.gpu import availability
from monai_inv.resample.plan import Output
from monai_inv.resample.planner import plan_inverse
from monai_inv.resample.values import LinearMap
from tests.images import Elsewhere
from tests.test_resample import random_values

CUDA = torch.device("cuda", 0)


@pytest.fixture
def triton(monkeypatch):
    """A machine with a suitable card and a working Triton."""
    module = mock.Mock(__version__="3.9.0+git1234")
    monkeypatch.setitem(sys.modules, "triton", module)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    monkeypatch.delenv("MONAI_INV_TRITON", raising=False)
    availability._is_ready.cache_clear()
    yield module
    availability._is_ready.cache_clear()


def test_triton_is_for_cuda_only(triton):
    assert [availability.runs_triton(torch.device(name)) for name in ("cuda:0", "cpu", "mps")] == [True, False, False]


@pytest.mark.parametrize(
    "obstacle",
    [
        lambda patch: patch.setenv("MONAI_INV_TRITON", "0"),
        lambda patch: patch.setitem(sys.modules, "triton", None),
        lambda patch: patch.setattr(sys.modules["triton"], "__version__", "3.5.0"),
        lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5)),
        lambda patch: patch.setattr(torch.version, "hip", "6.2"),
    ],
    ids=["turned off", "not installed", "old Triton", "old card", "ROCm"],
)
def test_torch_serves_where_triton_cannot(obstacle, triton, monkeypatch):
    obstacle(monkeypatch)
    assert not availability.runs_triton(CUDA)


def test_a_triton_that_cannot_start_is_reported_once(triton):
    triton.runtime.driver.active.get_current_target.side_effect = RuntimeError("Failed to find C compiler")
    with pytest.warns(UserWarning, match=r"cuda:0 \(Failed to find C compiler\).*torch executor") as warned:
        assert not availability.runs_triton(CUDA)
        assert not availability.runs_triton(CUDA)
    assert len(warned) == 1


def test_the_cpu_needs_no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in [name for name in sys.modules if name.startswith(("triton.", "monai_inv.resample.gpu"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(resample, "gpu", resample.gpu)  # importing it anew rebinds this
    execute, _ = (runpy.run_path(module.__file__).get("execute") for module in (executor, accumulate))
    flipped = execute(plan_inverse((Step.flip((2, 2), [0]),), "nearest"), torch.eye(2)[None], Output(torch.float32))
    assert flipped.flatten().tolist() == [0, 1, 1, 0]


class LargestAllocation(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.elements = max(self.elements, result.numel())
        return result


SUMMARIES = {
    "range": values.value_range,
    "finite range": values.finite_range,
    "whole": values.all_whole,
    "moments": lambda voxels: values.mean_and_deviation(voxels, False),
    "nonzero moments": lambda voxels: values.mean_and_deviation(voxels, True),
}


def awkward_values(kind):
    array = random_values(0, (7, 9, 31)).astype(float) * 50 + 1e4
    array[0, :3] = 0
    array[1, -1, -1, -3:] = (-np.inf, np.nan, -2) if kind == "not finite" else 3
    array = {"whole": array.round(), "zeros": np.zeros_like(array), "one line": array[1, 0, 0]}.get(kind, array)
    voxels = torch.from_numpy(array).to({"integers": torch.uint16, "half": torch.float16}.get(kind, torch.float32))
    return voxels.permute(*range(voxels.ndim)[::-1])[1:]


@pytest.mark.parametrize("kind", ["plain", "not finite", "whole", "zeros", "one line", "integers", "half"])
def test_summaries_off_the_cpu_equal_the_cpus_and_work_in_pieces(kind, monkeypatch):
    monkeypatch.setattr(values, "PIECE_ELEMENTS", 200)
    voxels = awkward_values(kind)
    for name, summary in SUMMARIES.items():
        if name == "whole" and kind == "integers":
            continue
        with np.errstate(invalid="ignore"):
            expected = summary(voxels)
        with LargestAllocation() as largest:
            found = summary(voxels.as_subclass(Elsewhere))
        assert found == pytest.approx(expected, rel=1e-9, nan_ok=True), name
        assert largest.elements <= 200, name


@pytest.mark.parametrize("only_nonzero", [False, True])
@pytest.mark.parametrize("each_channel", [False, True])
def test_linear_maps_off_the_cpu_equal_the_cpus(only_nonzero, each_channel, monkeypatch):
    monkeypatch.setattr(values, "PIECE_ELEMENTS", 50)
    voxels = (torch.from_numpy(random_values(0, (7, 9, 11))) * 6).short().transpose(1, 3)
    maps = [LinearMap(2, 3, 4, 0, -1, 3, 1e-30 * only_nonzero), LinearMap(offset=7)][: 1 + each_channel]
    expected = values.map_linearly(voxels, maps, torch.float32, only_nonzero)
    for given in (voxels.as_subclass(Elsewhere), voxels.float().requires_grad_()):
        result = values.map_linearly(given, maps, torch.float32, only_nonzero)
        assert torch.equal(result, expected)
        assert result.requires_grad == given.requires_grad


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_benchmark_checks_its_peers_and_yields_every_target(monkeypatch):
    from benchmarks import gpu, gpu_harness

    monkeypatch.setattr(gpu_harness, "TIME_BUDGET_SECONDS", 0)
    monkeypatch.setattr(gpu_harness, "measure_device_seconds", lambda work: 1e-3)
    for name in ("synchronize", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 10**9)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 10**9 + 2 * 10**6)
    rows = list(gpu.generate_rows((64, 64, 12), 16, torch.device("cpu")))
    assert [row.target for row in rows if row.target] == [2, 0.6, 50, 5, 4, 50, 5, 4, 5, 5, 5, 2, 2, 1]
    assert all(row.ratio > 0 for row in rows) and rows[0].figure.endswith("device 1 ms / 1 ms; peak 2 / 2 MB")
    assert torch.cuda.synchronize.called
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a CUDA device"):
        next(gpu.run())
