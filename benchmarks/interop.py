"""Inside MONAI: the inverse of its own transforms, and a DataLoader's throughput."""

import time

import monai.data
import monai.transforms as mt
import torch

import monai_inv as mi
from benchmarks import forward, scans
from benchmarks.harness import Row, duration, interleaved_medians


def inverse_of_monais_pipeline():
    scan, undo = scans.ct(), []
    for library in (mt, mi):
        pipeline = scans.preprocessing(library)
        item = pipeline({"image": scan})
        item["pred"] = scans.smooth(14, item["image"].shape[1:])
        invert = mi.Invertd("pred", pipeline, "image", nearest_interp=False)
        undo.append(lambda invert=invert, item=item: invert(item)["pred"].as_tensor())
    assert torch.equal(undo[0](), undo[1]())
    theirs, ours = interleaved_medians(undo, rounds=9)
    figure = f"{duration(theirs)} / {duration(ours)}"
    yield Row("inverse of MONAI's transforms", "that of ours", figure, theirs / ours, 1.1, at_most=True)


def samples_per_second(library, loader, lazy, samples):
    items = [forward.labelled((160,) * 3)] * samples
    batches = iter(
        loader(monai.data.Dataset(items, forward.training_sample(library, lazy)), batch_size=2, num_workers=2)
    )
    for _ in range(2):  # each worker's first batch, which includes its start
        assert next(batches)["image"].shape == (2, 1, 96, 96, 96)
    start = time.perf_counter()
    return sum(len(batch["image"]) for batch in batches) / (time.perf_counter() - start)


def loading():
    forward.training_sample(mi, True)(forward.labelled((100,) * 3))
    ours = samples_per_second(mi, mi.DataLoader, True, 404)
    for name, lazy in (("MONAI eager", False), ("MONAI lazy", True)):
        theirs = samples_per_second(mt, monai.data.DataLoader, lazy, 44)
        yield Row("training samples, 2 workers", name, f"{ours:.0f} / {theirs:.1f} per s", ours / theirs, 5)


def run():
    yield from inverse_of_monais_pipeline()
    yield from loading()
