"""The main job: scores and labels back to the source grid; an oblique affine; the first call in a new process."""

import functools
import math
import os
import subprocess
import sys
import tempfile

import affiners
import monai.transforms as mt
import numpy as np
import SimpleITK as sitk
import torch
import torch.nn.functional as F
from monai.data import MetaTensor

import monai_inv as mi
from benchmarks import scans
from benchmarks.harness import Row, compare, duration, extra_memory

FIRST_CALL = """
import time, torch, monai.transforms as mt, monai_inv as mi
from benchmarks import scans
image = scans.preprocessing(mt)({"image": scans.ct((128, 128, 30))})["image"]
scores = scans.smooth(14, image.shape[1:])
times = []
for _ in range(2):
    start = time.perf_counter()
    mi.invert(scores, like=image)
    times.append(time.perf_counter() - start)
print(times[0] - times[1])
"""


class Case:
    """One scan through both libraries' preprocessing, and a prediction on the result."""

    def __init__(self, shape, classes):
        self.pipeline = scans.preprocessing(mt)
        scan = scans.ct(shape)
        self.theirs = self.pipeline({"image": scan})
        self.image = scans.preprocessing(mi)({"image": scan})["image"]
        self.scores = scans.smooth(classes, self.image.shape[1:])
        self.seen = mi.coverage(self.image).as_tensor()[0]
        self.box = tuple(slice(int(index.min()), int(index.max()) + 1) for index in self.seen.nonzero().T)
        self.box_shape = tuple(self.seen[self.box].shape)

    def invertd(self, prediction, nearest=False):
        undo = mt.Invertd("pred", self.pipeline, orig_keys="image", nearest_interp=nearest)
        return undo({**self.theirs, "pred": MetaTensor(prediction)})

    def interpolate(self):
        """Less than the whole job: no flip back and no padding, and a geometry that is only close."""
        return F.interpolate(self.scores[None], self.box_shape, mode="trilinear", align_corners=True)[0]

    def aligned(self, name, ours, theirs):
        """Both results on the seen box, in one orientation."""
        theirs = theirs.flip(1, 2) if name.startswith("F.") else theirs["pred"].as_tensor()[:, *self.box]
        return ours.as_tensor()[:, *self.box][:, ::3, ::3], theirs[:, ::3, ::3]

    def check_scores(self, name, ours, theirs):
        ours, theirs = self.aligned(name, ours, theirs)
        assert (ours - theirs).abs().max() < (0.3 if name.startswith("F.") else 1e-4), name

    def check_labels(self, name, ours, theirs, agreement=0.9999):
        ours, theirs = self.aligned(name, ours, theirs)
        assert (ours == theirs).float().mean() > (0.9 if name.startswith("F.") else agreement), name


def scores_and_labels(shape, classes):
    case = Case(shape, classes)
    title = f"{classes} classes, {'x'.join(map(str, shape))}"

    def scores():
        return mi.invert(case.scores, like=case.image)

    def labels():
        return mi.invert(case.scores, like=case.image, argmax=True)

    peers = {"MONAI Invertd": (lambda: case.invertd(case.scores), 60), "F.interpolate": (case.interpolate, 5)}
    voxels = math.prod(shape)
    size = 4 * classes * voxels
    yield from compare(f"scores, {title}", scores, peers, case.check_scores, (case.scores.nbytes, size))
    peak = extra_memory(scores)[0]
    yield Row(
        f"scores, {title}", "memory: the output", f"{peak / 1e6:.0f} / {size / 1e6:.0f} MB", peak / size, 1.1, True
    )
    discrete = mt.AsDiscreted("pred", argmax=True)
    peers = {
        "MONAI Invertd + AsDiscreted": (lambda: discrete(case.invertd(case.scores)), 60),
        "F.interpolate + max": (lambda: case.interpolate().max(0, keepdim=True).indices, 5),
    }
    yield from compare(f"labels, {title}", labels, peers, case.check_labels, (case.scores.nbytes, voxels))
    peak = extra_memory(labels)[0]
    allowed = voxels + 0.2 * case.scores.nbytes
    figure = f"{peak / 1e6:.0f} / {allowed / 1e6:.0f} MB"
    yield Row(f"labels, {title}", "memory: output + 20% of input", figure, peak / allowed, 1, True)


def label_map():
    case = Case((512, 512, 90), 14)
    labels = case.scores.max(0, keepdim=True).indices.float()
    peers = {"MONAI Invertd": (lambda: case.invertd(labels, nearest=True), 40)}
    # Where a coordinate is a tie, MONAI's choice follows rounding noise.
    check, traffic = functools.partial(case.check_labels, agreement=0.97), (labels.nbytes, 4 * case.seen.numel())
    yield from compare("label map, nearest", lambda: mi.invert(labels, like=case.image), peers, check, traffic)


def oblique(channels):
    image = MetaTensor(scans.smooth(channels, (160, 160, 160)))
    arguments = {"rotate_params": (0.3, -0.2, 0.4), "scale_params": (1.1, 0.9, 1.05), "padding_mode": "zeros"}
    ours, theirs = (library.Affine(**arguments, image_only=True) for library in (mi, mt))
    matrix = ours(image).affine.numpy()
    linear, offset = np.ascontiguousarray(matrix[:3, :3]), matrix[:3, 3].copy()
    motion = sitk.AffineTransform(linear[::-1, ::-1].ravel().tolist(), offset[::-1].tolist())
    arrays = list(image.numpy())
    itk_images = [sitk.GetImageFromArray(array) for array in arrays]
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(torch.get_num_threads())

    def check(name, our_result, their_result):
        planes = [sitk.GetArrayFromImage(each) if name == "SimpleITK" else np.asarray(each) for each in their_result]
        assert np.abs(np.stack(planes) - our_result.numpy())[:, 50:110, 50:110, 50:110].max() < 1e-3, name

    peers = {
        "MONAI": (lambda: theirs(image), 10),
        "SimpleITK": (lambda: [sitk.Resample(each, motion, sitk.sitkLinear) for each in itk_images], 2),
        "affine-rs": (lambda: [affiners.affine_transform(each, linear, offset) for each in arrays], 1.5),
    }
    yield from compare(f"oblique affine, {channels}x160^3", lambda: ours(image), peers, check, (image.nbytes,) * 2)


def first_call():
    with tempfile.TemporaryDirectory() as cache:
        for state, limit in (("cold", 8), ("warm", 0.5)):
            environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
            extra = float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", FIRST_CALL], env=environment))
            yield Row(f"first invert, {state} kernel cache", "extra seconds", duration(extra), extra, limit, True)


def run():
    yield from scores_and_labels((512, 512, 90), 14)
    yield from scores_and_labels((256, 256, 48), 105)
    yield from label_map()
    yield from oblique(1)
    yield from oblique(4)
    yield from first_call()
