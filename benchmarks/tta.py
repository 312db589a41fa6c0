"""Test-time augmentation with a model that costs nearly nothing, so that what is timed is everything else."""

import itertools
import subprocess
import sys

import monai.data
import monai.transforms as mt
import torch
from monai.data import MetaTensor

import monai_inv as mi
from benchmarks import scans
from benchmarks.harness import Row, compare

# Linux's high-water mark of resident memory covers torch, NumPy and the kernels alike. It is reset after a warm-up.
PEAK_MEMORY = """
import pathlib, re, sys
import monai_inv as mi
from benchmarks import tta

def kilobytes(field):
    return int(re.search(field + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

tta.all_statistics(*tta.image_and_model(16, 4), 2)
image, model = tta.image_and_model(96, 4)
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = kilobytes("VmRSS")
tta.all_statistics(image, model, int(sys.argv[1]))
print((kilobytes("VmHWM") - before) * 1024)
"""


def image_and_model(size, classes, device=None):
    """The model hands out probabilities that were made beforehand."""
    scores = (3 * scans.smooth(classes, (size,) * 3, device=device)).softmax(dim=0)
    return MetaTensor(scans.smooth(1, (size,) * 3, device=device)), lambda batch: scores.expand(
        len(batch), *scores.shape
    )


def flips_and_affine(library):
    ranges = {"rotate_range": (0.2,) * 3, "scale_range": (0.1,) * 3, "translate_range": (4,) * 3}
    flips = [library.RandFlipd("image", 0.5, axis) for axis in range(3)]
    return library.Compose([*flips, library.RandAffined("image", prob=1, padding_mode="zeros", **ranges)])


def all_statistics(image, model, num_views):
    result = mi.TTA(model, flips_and_affine(mi), num_views, progress=False)(image)
    return result.labels, result.mean, result.std, result.vvc, result.entropy, result.mutual_information


def affine_views():
    image, model = image_and_model(96, 4)
    streaming = mi.TTA(model, flips_and_affine(mi), 16, statistics=("std", "vvc"), progress=False)

    def ours():
        """The counterparts of MONAI's four results."""
        result = streaming(image)
        return result.labels, result.mean, result.std, result.vvc

    def drop_in(tools, library):
        augment = tools.TestTimeAugmentation(
            flips_and_affine(library), 1, inferrer_fn=model, orig_key="image", nearest_interp=False, progress=False
        )
        return lambda: augment({"image": image}, num_examples=16)

    def check(name, ours, theirs):
        """The draws differ, so the means cannot be compared; but where every view sees, both are probabilities."""
        for mean in (ours[1], theirs[1]):
            assert mean.shape == (4, 96, 96, 96), name
            assert (mean[:, 24:72, 24:72, 24:72].sum(dim=0) - 1).abs().max() < 1e-5, name

    title = "16 flip-and-affine views, 4x96^3"
    name, theirs = "MONAI TestTimeAugmentation", drop_in(monai.data, mt)
    yield from compare(f"TTA, {title}", ours, {name: (theirs, 8)}, check)
    yield from compare(f"TestTimeAugmentation, {title}", drop_in(mi, mi), {name: (theirs, None)}, check)


def average_mirrors(model, batch):
    total = model(batch).clone()
    for count in (1, 2, 3):
        for axes in itertools.combinations((2, 3, 4), count):
            total += torch.flip(model(torch.flip(batch, axes)), axes)
    return total.div_(8)[0]


def mirrors():
    image, model = image_and_model(160, 14)
    augment, batch = mi.TTA(model, mi.mirror_views(), statistics="mean", progress=False), image.as_tensor()[None]

    def check(name, ours, theirs):
        assert (ours.as_tensor() - theirs).abs().max() < 1e-6, name

    peers, size = {"torch.flip loop": (lambda: average_mirrors(model, batch), 2)}, model(batch).nbytes
    yield from compare("8 mirrors, mean only, 14x160^3", lambda: augment(image).mean, peers, check, (8 * size, size))


def memory():
    if sys.platform == "linux":
        many, few = (int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, views])) for views in ("64", "8"))
        figure = f"{many / 1e6:.0f} / {few / 1e6:.0f} MB"
        yield Row("TTA, all statistics, 64 views, 4x96^3", "memory: 8 views", figure, many / few, 1.1, True)


def run():
    yield from affine_views()
    yield from mirrors()
    yield from memory()
