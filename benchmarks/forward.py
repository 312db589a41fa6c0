"""Preprocessing and augmentation, beside the faster of MONAI's eager and lazy modes and other libraries."""

import itertools

import monai.transforms as mt
import torch
import torchio as tio
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from monai.data import MetaTensor

import monai_inv as mi
from benchmarks import scans
from benchmarks.harness import Row, compare, duration, median_seconds

KEYS = ("image", "label")
MODES = ("bilinear", "nearest")
PATCH_BYTES = 2 * 4 * 96**3  # an image and its label


def labelled(shape):
    image = scans.smooth(1, shape)
    return {"image": MetaTensor(image), "label": MetaTensor((image * 2).round().clamp(0, 3))}


def seeded(pipeline):
    return pipeline.set_random_state(0)


def against_monai(build, item, target, lazy_too=True):
    """MONAI's peers for `build(library, lazy)`. They may write into their input's trace, so each gets a copy."""

    def peer(lazy):
        pipeline = seeded(build(mt, lazy))
        return lambda: pipeline({key: MetaTensor(x.as_tensor(), affine=x.affine) for key, x in item.items()})

    return {"MONAI eager": (peer(False), target)} | ({"MONAI lazy": (peer(True), target)} if lazy_too else {})


def check_alike(name, ours, theirs):
    """Draws differ, so random pipelines are held to the same shape and a like spread of values."""
    ours, theirs = (result[0] if isinstance(result, list) else result for result in (ours, theirs))
    mine, other = ours["image"], theirs["image"].data
    assert mine.shape == other.shape, name
    assert 0.5 < float(mine.std() / other.std()) < 2, name


def preprocessing():
    def build(t, lazy=False):
        scale = t.ScaleIntensityRanged("image", -175, 250, 0, 1, clip=True)
        spatial = [
            t.CropForegroundd("image", "image"),
            t.Orientationd("image", "RAS"),
            t.Spacingd("image", (1.5, 1.5, 2)),
        ]
        return t.Compose([scale, *spatial], lazy=lazy)

    def check(name, ours, theirs):
        # TorchIO's grid is half a voxel from MONAI's, and lazily MONAI brings back what its crop removed.
        if name == "MONAI eager":
            torch.testing.assert_close(ours["image"].as_tensor(), theirs["image"].as_tensor(), atol=1e-4, rtol=0)
        assert abs(ours["image"].mean() - theirs["image"].data.mean()) < 0.01

    item, ours = {"image": scans.ct()}, build(mi)
    scan = tio.ScalarImage(tensor=item["image"].as_tensor(), affine=scans.CT_AFFINE)
    rest = [tio.Clamp(-175, 250), tio.RescaleIntensity(in_min_max=(-175, 250)), tio.Crop((26, 26, 64, 64, 0, 0))]
    torchio = tio.Compose([*rest, tio.ToCanonical(), tio.Resample((1.5, 1.5, 2))])
    peers = against_monai(build, item, 10) | {"TorchIO": (lambda: torchio(tio.Subject(image=scan)), 2)}
    traffic = (item["image"].nbytes, ours(item)["image"].nbytes)
    yield from compare("CT preprocessing", lambda: ours(item), peers, check, traffic)


def training_sample(t, lazy):
    turn = t.RandRotated(KEYS, 0.3, 0.3, 0.3, prob=1, mode=MODES)
    zoom = t.RandZoomd(KEYS, 1, 0.9, 1.1, mode=("trilinear", "nearest"))
    return t.Compose([t.RandFlipd(KEYS, 0.5, 0), turn, zoom, t.RandSpatialCropd(KEYS, 96)], lazy=lazy)


def augmentation():
    item = labelled((160,) * 3)
    image, label = (item[key].as_tensor() for key in KEYS)
    subject = tio.Subject(image=tio.ScalarImage(tensor=image), label=tio.LabelMap(tensor=label))
    torchio = tio.Compose([tio.RandomFlip(0), tio.RandomAffine(0.1, 17, isotropic=True), tio.CropOrPad(96)])
    turns = {"p_rotation": 1, "rotation": (-0.3, 0.3), "p_scaling": 1, "scaling": (0.9, 1.1)}
    spatial = SpatialTransform((96,) * 3, 48, True, mode_seg="nearest", bg_style_seg_sampling=False, **turns)
    mirror = MirrorTransform((0,))
    peers = against_monai(training_sample, item, 10) | {
        "TorchIO": (lambda: torchio(subject), 3),
        "batchgeneratorsv2": (lambda: mirror(**spatial(image=image, segmentation=label)), 3),
    }
    lazy, default = seeded(training_sample(mi, True)), seeded(training_sample(mi, False))
    yield from compare("training sample, lazy", lambda: lazy(item), peers, check_alike, (PATCH_BYTES,) * 2)
    peers = against_monai(training_sample, item, 5, lazy_too=False)
    yield from compare("training sample, default", lambda: default(item), peers, check_alike)


def patches():
    def build(t, lazy=False):
        flips = [t.RandFlipd(KEYS, 0.5, axis) for axis in range(3)]
        crop = t.RandCropByPosNegLabeld(KEYS, "label", (96,) * 3, num_samples=4)
        return t.Compose([crop, *flips, t.RandRotate90d(KEYS, 0.5)], lazy=lazy)

    item, ours = labelled((160,) * 3), seeded(build(mi))
    traffic = (item["label"].nbytes + 4 * PATCH_BYTES, 4 * PATCH_BYTES)
    yield from compare(
        "4 patches, flips, turn", lambda: ours(item), against_monai(build, item, 4), check_alike, traffic
    )


def elastic():
    def build(t, lazy=False):
        return t.Compose([t.Rand3DElasticd(KEYS, (5, 7), (50, 150), prob=1, mode=MODES)])

    item, ours = labelled((128,) * 3), seeded(build(mi))
    image, label = (item[key].as_tensor() for key in KEYS)
    subject = tio.Subject(image=tio.ScalarImage(tensor=image), label=tio.LabelMap(tensor=label))
    torchio = tio.RandomElasticDeformation(max_displacement=3)
    bends = {"p_elastic_deform": 1, "elastic_deform_scale": (0.1, 0.2), "elastic_deform_magnitude": (1, 3)}
    spatial = SpatialTransform((128,) * 3, 0, False, mode_seg="nearest", bg_style_seg_sampling=False, **bends)
    peers = against_monai(build, item, 8, lazy_too=False) | {
        "TorchIO": (lambda: torchio(subject), 2),
        "batchgeneratorsv2": (lambda: spatial(image=image, segmentation=label), 2),
    }
    yield from compare("elastic, 128^3", lambda: ours(item), peers, check_alike)
    results = [ours(item) for _ in range(12)]
    ours.inverse(results.pop())
    forward, inverse = median_seconds(lambda: ours(item)), median_seconds(lambda: ours.inverse(results.pop()), 0, 11)
    figure = f"{duration(inverse)} / {duration(forward)}"
    yield Row("elastic, 128^3, inverse", "our forward time", figure, inverse / forward, 4, at_most=True)


def five_small_steps(t, lazy=False):
    steps = [t.Spacingd("image", (1.1, 0.9)), t.RandAxisFlipd("image", 1), t.RandRotated("image", 0.3, prob=1)]
    return t.Compose([*steps, t.RandSpatialCropd("image", 48), t.SpatialPadd("image", 56)], lazy=lazy)


def small_images():
    item, ours, theirs = {"image": MetaTensor(scans.smooth(1, (64, 64)))}, five_small_steps(mi), five_small_steps(mt)
    yield from compare("five steps, 64x64", lambda: ours(item), against_monai(five_small_steps, item, 8), check_alike)

    def inverses(pipeline):
        """A new draw each time, so that no plan is reused."""
        results = itertools.cycle([pipeline({"image": item["image"].clone()}) for _ in range(500)])

        def undo():
            result = next(results)["image"]
            entries = result.applied_operations  # MONAI's inverse empties this list
            result.applied_operations = list(entries)
            back = pipeline.inverse({"image": result})
            result.applied_operations = entries
            return back

        return undo

    def check(name, ours, theirs):
        """Outside what was seen, the two fill differently."""
        assert (ours["image"] - theirs["image"].as_tensor())[:, 24:40, 24:40].abs().max() < 0.1, name

    yield from compare("five steps, 64x64, inverse", inverses(ours), {"MONAI": (inverses(theirs), 8)}, check)


def run():
    for work in (preprocessing, augmentation, patches, elastic, small_images):
        yield from work()
