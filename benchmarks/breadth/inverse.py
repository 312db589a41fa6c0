"""`invert` in each mode, after MONAI's own Orientation and Spacing; and points."""

import monai.transforms as mt
import numpy as np
import torch
from monai.data import MetaTensor
from scipy import ndimage

import monai_inv as mi
from benchmarks import scans
from benchmarks.breadth import peers
from benchmarks.breadth.inputs import INPUTS, LARGEST, image_of, volume
from benchmarks.breadth.job import Job, same_centre, same_shape

MODES = ("linear", "argmax", "threshold", "label", "nearest", "cubic")


def check(name, ours, theirs):
    """`F.interpolate` and SciPy do not flip back, and MONAI's ties follow rounding noise."""
    return same_centre(name, ours, theirs, 0.75) if name == "MONAI" else same_shape(name, ours, theirs)


def image_jobs(label):
    image = image_of(label)
    pipeline = mt.Compose([mt.Orientationd("image", "RAS"), mt.Spacingd("image", (1.2, 1.2, 2.0))])
    item = pipeline({"image": image[:1]})
    like, size, classes = item["image"], tuple(image.shape[1:]), max(len(image), 2 if label == LARGEST else 3)
    scores = volume(like.shape[1:], classes, image.dtype if image.is_floating_point() else torch.float32).as_tensor()
    labels = scores.max(0, keepdim=True).indices.to(torch.uint8)

    def invertd(data, mode="linear"):
        undo = mt.Invertd("pred", pipeline, "image", nearest_interp=mode == "nearest")
        return undo(item | {"pred": MetaTensor(data)})["pred"].as_tensor()

    def resized(data, mode="linear"):
        return peers.interpolate(data, size, mode)

    def one_hot():
        return (labels == torch.arange(classes).view(-1, *[1] * len(size))).float()

    # For each mode: our data and options, and the same job by way of a peer's `undo`.
    modes = {
        "linear": (scores, {}, lambda undo: undo(scores)),
        "argmax": (scores, {"argmax": True}, lambda undo: undo(scores).max(0, keepdim=True).indices),
        "threshold": (scores, {"threshold": 0.5}, lambda undo: undo(scores) >= 0.5),
        "label": (labels, {"mode": "label"}, lambda undo: undo(one_hot()).max(0, keepdim=True).indices),
        "nearest": (labels, {}, lambda undo: undo(labels, "nearest")),
    }
    for mode, (data, options, job) in modes.items():
        others = {"MONAI": lambda job=job: job(invertd), "F.interpolate": lambda job=job: job(resized)}
        if label == LARGEST:  # MONAI is far from the fastest, and needs 20 GB
            del others["MONAI"]
        yield Job(f"invert {mode}, {label}", lambda d=data, o=options: mi.invert(d, like, **o), others, check)
    first = scores[:1].float()
    others = {"F.interpolate": lambda: resized(first, "cubic")}
    if len(size) == 3:
        others = {"SciPy": lambda: ndimage.zoom(first[0].numpy(), np.divide(size, like.shape[1:]), order=3)[None]}
    if label != LARGEST:
        yield Job(f"invert cubic, {label}", lambda: mi.invert(first, like, mode="cubic"), others, check)


def point_jobs():
    like = scans.preprocessing(mi)({"image": scans.ct((128, 128, 30))})["image"]
    to_source = torch.linalg.inv(torch.tensor(scans.CT_AFFINE)) @ like.affine
    mover = mt.ApplyTransformToPoints(torch.float64, to_source, invert_affine=False)
    for count in (10, 100_000):
        points = torch.rand(1, count, 3, dtype=torch.float64) * 50
        yield Job(
            f"invert {count:,} points",
            lambda points=points: mi.invert_points(points[0], like),
            {"MONAI": lambda points=points: mover(points)},
            lambda name, ours, theirs: torch.allclose(ours, theirs[0]),
            interpolates=False,
        )


def jobs(wanted):
    for label in INPUTS:
        if any(wanted(f"invert {mode}, {label}") for mode in MODES):
            yield from (job for job in image_jobs(label) if wanted(job.title))
    yield from (job for job in point_jobs() if wanted(job.title))
