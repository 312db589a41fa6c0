"""What needs a real GPU. With REQUIRE_GPU=1, as in `make test-gpu`, the lack of one fails rather than skips."""

import os

import pytest
import torch
from monai.data import MetaTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import monai_inv as mi
from monai_inv.resample.gpu.availability import import_gpu_module, runs_triton
from tests.catalogue import CASES
from tests.images import noise, ramp
from tests.test_contract import EveryCase, assert_round_trip
from tests.test_sampling import GUIDED_SAMPLERS, item, sample_centers


@pytest.fixture(autouse=True)
def needs_cuda():
    if not (torch.cuda.is_available() and runs_triton(torch.device("cuda"))):
        give_up = pytest.fail if os.environ.get("REQUIRE_GPU") == "1" else pytest.skip
        give_up("needs a CUDA device on which Triton runs; see docs/gpu.md")


def preprocessed(shape=(40, 46, 34)):
    steps = [mi.Orientation("RAS"), mi.Spacing(1.5), mi.CenterSpatialCrop([n // 2 for n in shape])]
    return mi.Compose(steps)(noise(shape, channels=1))


def scores_for(image, classes=4):
    return torch.randn(classes, *image.shape[1:], generator=torch.Generator().manual_seed(0))


def test_every_transform_inverts_from_a_trace_of_cuda_tensors():
    dataset = EveryCase()
    for number, batch in enumerate(mi.DataLoader(dataset, batch_size=2, num_workers=2)):
        images = mi.EnsureTyped("image", device="cuda")(batch)["image"]
        items = mi.decollate_batch(images)
        collated = torch.utils.data.default_collate([each.applied_operations for each in items])
        images.applied_operations = tree_map_only(torch.Tensor, torch.Tensor.cuda, collated)
        images.meta["affine"] = images.meta["affine"].cuda()
        results = mi.invert(images, mode="linear", intensity=True)
        for index, entries in enumerate(mi.decollate_batch(images.applied_operations, detach=False)):
            assert any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in tree_leaves(entries))
            image = MetaTensor(items[index].as_tensor(), items[index].affine, applied_operations=entries)
            case, source = dataset.source(2 * number + index)
            for back in (results[index], mi.invert(image, mode="linear", intensity=True)):
                assert back.is_cuda
                assert_round_trip(case, image, back, source)
    assert number == len(CASES) - 1


class CopiesToHost(TorchDispatchMode):
    """Counts the elements that leave the GPU."""

    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        from_gpu = any(isinstance(argument, torch.Tensor) and argument.is_cuda for argument in arguments)
        if from_gpu and isinstance(result, torch.Tensor) and result.is_cpu:
            self.elements += result.numel()
        return result


def test_no_voxel_goes_to_the_host():
    pipeline = mi.Compose(
        [
            mi.EnsureType(device="cuda"),
            mi.NormalizeIntensity(nonzero=True),
            mi.CropForeground(),
            mi.Spacing(1.5),
            mi.Zoom(0.8),
            mi.Resize((12, 14, 13), anti_aliasing=True),
            mi.RandAffine(1, rotate_range=0.3),
            mi.Rand3DElastic((5, 7), (50, 100), 1),
        ]
    )
    with CopiesToHost() as copies:
        image = pipeline.set_random_state(0)(ramp())
        results = [mi.invert(image, **how) for how in ({}, {"argmax": True}, {"mode": "cubic"}, {"intensity": True})]
    assert all(result.is_cuda for result in (image, *results))
    assert copies.elements < 200  # indices of a bounding box, at most


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("name", "arguments"), GUIDED_SAMPLERS)
def test_samplers_draw_as_on_the_cpu_and_copy_no_label(name, arguments, order):
    on_gpu = {key: image.cuda() for key, image in item(order).items()}
    with CopiesToHost() as copies:
        centers = sample_centers(name, arguments, on_gpu)
    assert centers == sample_centers(name, arguments, item(order))
    assert copies.elements < 100  # a count for each plane and class


def test_float_scores_are_inverted_without_waiting_for_the_device():
    all_options = [{}, {"argmax": True}, {"threshold": 0.5}, {"fill": -3.0}, {"argmax": True, "fill": 9}]
    images = [preprocessed(), mi.Rotate(0.4)(noise())]
    cases = [(scores_for(image).cuda(), image, options) for image in images for options in all_options]
    for _ in range(2):  # the first round compiles
        import_gpu_module("launching")._call_cached.cache_clear()  # so that each plan is uploaded too
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        for scores, image, options in cases:
            mi.invert(scores, like=image, **options)
    assert not torch.cuda.current_stream().query()


def test_a_cuda_graph_replays_after_the_plan_cache_is_cleared():
    image, graph = preprocessed(), torch.cuda.CUDAGraph()
    scores = scores_for(image).cuda()
    mi.invert(scores, like=image)
    with torch.cuda.graph(graph):
        result = mi.invert(scores, like=image)
    import_gpu_module("launching")._call_cached.cache_clear()
    mi.invert(scores, like=mi.Flip(0)(image))
    scores.neg_()
    graph.replay()
    assert torch.equal(result, mi.invert(scores, like=image))


@pytest.mark.parametrize("is_oblique", [False, True])
def test_gradients_under_torch_compile(is_oblique):
    image = mi.Rotate(0.2)(preprocessed()) if is_oblique else preprocessed()

    def compute_loss(scores):
        return mi.invert(scores.sigmoid(), like=image).as_tensor().square().sum()

    scores = scores_for(image).requires_grad_()
    (expected,) = torch.autograd.grad(compute_loss(scores), scores)
    scores = scores.detach().cuda().requires_grad_()
    torch.testing.assert_close(torch.autograd.grad(torch.compile(compute_loss)(scores), scores)[0].cpu(), expected)


def get_device_type(_):
    return mi.Flip(0)(torch.ones(1, 2, 2, device="cuda")).device.type


def test_a_worker_of_the_fork_server_can_start_cuda():
    """The server has imported the package, which must not have initialized CUDA there."""
    loader = mi.DataLoader(mi.Dataset([0], get_device_type), 1, multiprocessing_context="forkserver")
    assert list(loader) == [["cuda"]]


def test_105_classes_become_labels_in_the_output_plus_a_fifth_of_the_input():
    image = preprocessed((160, 160, 90))
    scores = scores_for(image, 105).cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    labels = mi.invert(scores, like=image, argmax=True)
    assert torch.cuda.max_memory_allocated() - before <= labels.nbytes + 0.2 * scores.nbytes
    assert (labels.cpu() == mi.invert(scores.cpu(), like=image, argmax=True)).float().mean() > 0.9999


def test_work_is_queued_on_the_current_stream():
    image = preprocessed()
    scores = scores_for(image)
    expected, ready, late = mi.invert(scores, like=image, fill=0), scores.cuda(), torch.zeros_like(scores).cuda()
    mi.invert(ready, like=image, fill=0)  # compiles
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        result = mi.invert(late.copy_(ready), like=image, fill=0).cpu()
    torch.testing.assert_close(result.as_tensor(), expected.as_tensor())


def test_data_on_a_device_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    image = preprocessed()
    scores = scores_for(image)
    result = mi.invert(scores.to("cuda:1"), like=image)
    assert (result.device.index, torch.cuda.current_device()) == (1, 0)
    torch.testing.assert_close(result.as_tensor().cpu(), mi.invert(scores, like=image).as_tensor())


@pytest.mark.parametrize("shape", [(1, 2100, 1024, 1000), (3, 1100, 1024, 1000)], ids=["voxels", "channels"])
def test_more_than_2_to_the_31_elements(shape):
    if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 8 * 2**30:
        pytest.skip("needs 8 GiB of GPU memory")
    voxels = torch.empty(shape, dtype=torch.uint8, device="cuda")
    for channel in voxels:
        for planes in channel.split(100):
            planes.random_()
    flipped = mi.Flip(0)(voxels).as_tensor()
    for plane in (0, 1, 500, shape[1] - 1):
        assert torch.equal(flipped[:, plane], voxels[:, -1 - plane])
