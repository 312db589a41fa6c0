"""Ten times the job: how many times the time and the memory does it take?"""

import torch
from monai.data import MetaTensor

import monai_inv as mi
from benchmarks import scans
from benchmarks.harness import Row, duration, extra_memory, median_seconds

FACTOR = 10


def prediction(slices=30, classes=4):
    image = scans.preprocessing(mi)({"image": scans.ct((512, 512, slices))})["image"]
    return scans.smooth(classes, image.shape[1:]), image


def preprocess(times):
    item, pipeline = {"image": scans.ct((512, 512, 60 * times))}, scans.preprocessing(mi)
    return lambda: pipeline(item)


def inverse(axis, usual, **options):
    def build(times):
        scores, image = prediction(**{axis: usual * times})
        return lambda: mi.invert(scores, like=image, **options)

    return build


def rotation(times):
    image, rotate = MetaTensor(scans.smooth(1, (256, 256, 160 * times))), mi.Rotate((0, 0, 0.3))
    return lambda: rotate(image)


def steps(times):
    """Eight steps, or eighty, forward and back, with new draws each time."""
    image = MetaTensor(scans.smooth(1, (96, 96, 96)))
    four = [mi.RandAxisFlip(1), mi.RandRotate(0.02, prob=1), mi.RandSpatialCrop(94), mi.BorderPad(1)]
    pipeline = mi.Compose(four * 2 * times).set_random_state(0)
    return lambda: pipeline.inverse(pipeline(image))


def views(times):
    image, scores = MetaTensor(scans.smooth(1, (64, 64, 64))), scans.smooth(4, (64, 64, 64)).softmax(dim=0)
    augment = mi.TTA(lambda batch: scores[None], mi.RandRotate(0.2, prob=1), 8 * times, progress=False)
    return lambda: augment(image).mean


def batch_size(times):
    pipeline = mi.Compose([mi.Spacingd("image", 1.5), mi.RandSpatialCropd("image", 64)])
    image = MetaTensor(scans.smooth(1, (128, 128, 128)))
    items = [pipeline({"image": image}) for _ in range(4 * times)]
    scores = torch.rand(len(items), 2, 64, 64, 64)
    return lambda: mi.invert(scores, like=mi.list_data_collate(items)["image"], argmax=True)


JOBS = {
    "voxels: CT preprocessing": preprocess,
    "voxels: scores": inverse("slices", 30),
    "voxels: scores to labels": inverse("slices", 30, argmax=True),
    "voxels: rotation": rotation,
    "classes: scores": inverse("classes", 10),
    "classes: scores to labels": inverse("classes", 10, argmax=True),
    "steps: forward and back": steps,
    "views: TTA": views,
    "batch size, from 4: collate and invert": batch_size,
    # Here even the smaller job is too large for the processor's cache and for memory that the allocator reuses.
    "batch size, from 40: collate and invert": lambda times: batch_size(10 * times),
}


def measured(work):
    work()
    return median_seconds(work), extra_memory(work)[0]


def run():
    for title, build in JOBS.items():
        (seconds, peak), (more_seconds, higher_peak) = (measured(build(times)) for times in (1, FACTOR))
        figures = {
            "time": (f"{duration(more_seconds)} / {duration(seconds)}", more_seconds / seconds),
            "memory": (f"{higher_peak / 1e6:.0f} / {peak / 1e6:.0f} MB", higher_peak / peak),
        }
        for kind, (figure, ratio) in figures.items():
            yield Row(f"{FACTOR} times the {title}", f"the usual {kind}", figure, ratio, FACTOR, at_most=True)
