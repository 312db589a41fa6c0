"""Inverses, preprocessing and test-time augmentation on a CUDA device, against peers on the same device."""

import itertools
import time
from statistics import median

import monai.transforms as mt
import torch
import torch.nn.functional as F
from monai.data import MetaTensor

import monai_inv as mi
from benchmarks import scans, tta
from benchmarks.gpu_harness import compare_on_device, format_measurements, measure
from benchmarks.harness import Row, duration
from monai_inv.resample.gpu.availability import runs_triton


class Case:
    """One scan through both libraries' preprocessing on the CPU, and scores on `device`."""

    def __init__(self, scan, device):
        self.pipeline, self.device = scans.preprocessing(mt), device
        self.monai_item = self.pipeline({"image": scan})
        self.image = scans.preprocessing(mi)({"image": scan})["image"]
        is_seen = mi.coverage(self.image).as_tensor()[0]
        self.box = tuple(slice(int(index.min()), int(index.max()) + 1) for index in is_seen.nonzero().T)
        self.box_shape = tuple(is_seen[self.box].shape)

    def create_scores(self, class_count):
        return scans.smooth(class_count, self.image.shape[1:], device=self.device)

    def invert_with_monai(self, scores):
        invert = mt.Invertd("pred", self.pipeline, "image", nearest_interp=False, device=self.device)
        return invert({**self.monai_item, "pred": MetaTensor(scores)})["pred"].as_tensor()

    def interpolate(self, scores):
        """Less than the whole job: no flip back and no padding, and a geometry that is only close."""
        return F.interpolate(scores[None], self.box_shape, mode="trilinear", align_corners=True)[0]

    def check(self, name, ours, theirs):
        assert ours.device == theirs.device, name
        ours, is_approximate = ours.as_tensor()[:, *self.box], name.startswith("F.")
        theirs = theirs.flip(1, 2) if is_approximate else theirs[:, *self.box]
        if not ours.is_floating_point():
            assert (ours == theirs).float().mean() > (0.9 if is_approximate else 0.9999), name
        elif is_approximate:
            assert (ours - theirs).abs().mean() < 0.05, name
        else:
            assert (ours - theirs).abs().max() < 1e-4, name


def check_close(name, ours, theirs):
    ours, theirs = (each.as_subclass(torch.Tensor) for each in (ours, theirs))
    assert ours.device == theirs.device and ours.shape == theirs.shape, name
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max(), name


def benchmark_scores(case):
    scores, title = case.create_scores(14), "14 classes to scores"

    def invert():
        return mi.invert(scores, like=case.image)

    peers = {
        "MONAI Invertd": (lambda: case.invert_with_monai(scores), None),
        "F.interpolate": (lambda: case.interpolate(scores), 2),
    }
    yield from compare_on_device(title, invert, peers, case.check)
    # This copy reads and writes as many bytes, together, as the inverse must.
    source = scores.new_empty((scores.numel() + invert().numel()) // 2).normal_()
    destination = torch.empty_like(source)
    ours, copy = measure(invert), measure(lambda: destination.copy_(source))
    yield Row(title, "copy bandwidth", format_measurements(ours, copy), copy.wall_seconds / ours.wall_seconds, 0.6)


def benchmark_labels(case, class_count):
    scores, title = case.create_scores(class_count), f"{class_count} classes to labels"

    def invert():
        return mi.invert(scores, like=case.image, argmax=True)

    peers = {
        "MONAI Invertd + argmax": (lambda: case.invert_with_monai(scores).argmax(0, keepdim=True), 50),
        "F.interpolate + argmax": (lambda: case.interpolate(scores).argmax(0, keepdim=True), 5),
    }
    yield from compare_on_device(title, invert, peers, case.check)
    ours, read = measure(invert), measure(scores.amax)
    yield Row(title, "reading the scores", format_measurements(ours, read), ours[0] / read[0], 4, at_most=True)


def benchmark_forward(scan, size):
    def compare(title, create, data, target, check=check_close):
        ours, theirs = create(mi), create(mt)
        yield from compare_on_device(title, lambda: ours(data), {"MONAI": (lambda: theirs(data), target)}, check)

    def check_items(name, ours, theirs):
        check_close(name, ours["image"], theirs["image"])

    def check_shapes(name, ours, theirs):
        """The two libraries draw differently."""
        assert [(each.shape, each.device) for each in ours] == [(each.shape, each.device) for each in theirs], name

    resized_shape, patch_shape = [length // 2 for length in scan.shape[1:]], [min(size, *scan.shape[1:]) // 2] * 3
    volume, label = MetaTensor(scans.smooth(1, (size,) * 3, device=scan.device)), (scan > 100).to(torch.uint8)
    yield from compare("CT preprocessing", scans.preprocessing, {"image": scan}, 5, check_items)
    yield from compare("Resize to half, by area", lambda library: library.Resize(resized_shape), scan, 5)
    yield from compare(
        f"Rand3DElastic, {size}^3",
        lambda library: library.Rand3DElastic((5, 7), (100, 150), 1, device=scan.device),
        volume,
        5,
        check_shapes,
    )
    yield from compare(
        "Resize to half, anti-aliased",
        lambda library: library.Resize(resized_shape, mode="trilinear", anti_aliasing=True),
        scan,
        None,
    )
    yield from compare("NormalizeIntensity", lambda library: library.NormalizeIntensity(nonzero=True), scan, None)
    yield from compare(
        "RandCropByPosNegLabel, 4 patches",
        lambda library: library.RandCropByPosNegLabel(patch_shape, label, num_samples=4),
        scan,
        None,
        check_shapes,
    )


def benchmark_backward(size, device):
    shape = (size,) * 3
    affine = mi.Affine((0.2, 0.1, -0.15), scale_params=(1.1, 0.9, 1.0), padding_mode="zeros", image_only=True)
    image = affine(MetaTensor(torch.zeros(1, *shape)))
    scores = scans.smooth(4, shape, device=device).requires_grad_()
    # The two differ within a voxel of the border, so only the center has a gradient.
    gradient = F.pad(scans.smooth(4, [size // 2] * 3, 1, device), [size // 4] * 6)
    # `affine_grid` takes coordinates from -1 to 1, with the axes in reverse.
    to_unit = torch.eye(4, dtype=torch.float64)[[2, 1, 0, 3]] * 2 / size
    to_unit[:, 3] = torch.tensor([1 / size - 1] * 3 + [1])
    theta = (to_unit @ image.affine.inverse() @ to_unit.inverse())[None, :3].to(device, torch.float32)

    def ours():
        return torch.autograd.grad(mi.invert(scores, like=image).as_tensor(), scores, gradient)[0]

    def theirs():
        grid = F.affine_grid(theta, [1, 4, *shape], align_corners=False)
        return torch.autograd.grad(F.grid_sample(scores[None], grid, align_corners=False)[0], scores, gradient)[0]

    peers = {"affine_grid + grid_sample": (theirs, 2)}
    yield from compare_on_device(f"oblique inverse with backward, 4x{size}^3", ours, peers, check_close)


def benchmark_mirrors(size, device):
    image, model = tta.image_and_model(size, 14, device)
    augment = mi.TTA(model, mi.mirror_views(), statistics="mean", progress=False)
    peers = {"torch.flip loop": (lambda: tta.average_mirrors(model, image.as_tensor()[None]), 2)}
    yield from compare_on_device(f"8 mirrors, 14x{size}^3", lambda: augment(image).mean, peers, check_close)


def measure_host_seconds(works):
    """The median time to queue each of `works` on an idle device."""
    times = []
    for work in works:
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return median(times)


def benchmark_host_time(case, scan, call_count=200):
    scores = case.create_scores(14)
    row = scores[0, 0, 0]
    limit = measure_host_seconds([lambda: [row.add(1) for _ in range(20)]] * call_count)
    # Each has a crop of its own, so that nothing is cached from an earlier call.
    zeros = MetaTensor(torch.zeros(()).expand(1, scan.shape[1] + call_count, *scan.shape[2:]), affine=scan.affine)
    steps = [mi.Orientation("RAS"), mi.Resize(scores.shape[1:], mode="nearest")]
    pipelines = (
        mi.Compose([mi.SpatialCrop(roi_start=(start, 0, 0), roi_end=zeros.shape[1:]), *steps])
        for start in range(call_count // 10)
    )
    images = {
        "a repeated geometry": (itertools.repeat(case.image, call_count), 1),
        "a new geometry": ([pipeline(zeros) for pipeline in pipelines], None),
    }
    for name, (likes, target) in images.items():
        seconds = measure_host_seconds([lambda like=like: mi.invert(scores, like=like, argmax=True) for like in likes])
        figure = f"{duration(seconds)} / {duration(limit)}"
        yield Row(f"host time of invert, {name}", "20 small torch calls", figure, seconds / limit, target, True)


def generate_rows(scan_shape, size, device):
    scan = scans.ct(scan_shape)
    case = Case(scan, device)
    yield from benchmark_scores(case)
    for class_count in (14, 105):
        yield from benchmark_labels(case, class_count)
    yield from benchmark_forward(scan.to(device), size)
    yield from benchmark_backward(size, device)
    yield from benchmark_mirrors(size, device)
    yield from benchmark_host_time(case, scan)


def run():
    if not (torch.cuda.is_available() and runs_triton(torch.device("cuda"))):
        raise SystemExit("This benchmark needs a CUDA device on which Triton runs. See docs/gpu.md.")
    for row in generate_rows((512, 512, 90), 160, torch.device("cuda")):
        row.work += f", {torch.cuda.get_device_name()}"
        yield row
