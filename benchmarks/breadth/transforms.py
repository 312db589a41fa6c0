"""Every transform, forward and inverse."""

import copy
import itertools

import monai.transforms as mt
import numpy as np
import torch
import torch.nn.functional as F
from monai.data import MetaTensor

import monai_inv as mi
from benchmarks.breadth import peers
from benchmarks.breadth.inputs import FLAT, INPUTS, LARGEST, LPS, OBLIQUE, SMALL, USUAL, image_of, volume
from benchmarks.breadth.job import Job, same_centre, same_shape

# Every transform runs on the usual and the small input; these run on all.
ON_ALL = ("Spacing down", "Spacing up", "Resize area", "Rotate", "Orientation", "SpatialPad", "NormalizeIntensity")
ON_THE_LARGEST = ("Spacing down", "Orientation")


def arguments_for(shape):
    """Each title starts with the name of the transform; the flag says whether it interpolates."""
    ndim, half = len(shape), tuple(n // 2 for n in shape)
    linear = "trilinear" if ndim == 3 else "bilinear"
    patches = {"spatial_size": half, "num_samples": 4}
    return {
        "Orientation": (False, {"axcodes": "RAS"}),
        "Flip": (False, {"spatial_axis": -1}),
        "RandFlip": (False, {"prob": 1, "spatial_axis": 0}),
        "RandAxisFlip": (False, {"prob": 1}),
        "Rotate90": (False, {"spatial_axes": (0, ndim - 1)}),
        "RandRotate90": (False, {"prob": 1}),
        "Transpose": (False, {"indices": (0, *range(ndim, 0, -1))}),
        "SqueezeDim": (False, {"dim": -1}),
        "Spacing down": (True, {"pixdim": (1.5, 1.5, 2.0)}),
        "Spacing up": (True, {"pixdim": (0.6, 0.6, 1.2)}),
        "SpatialResample": (True, {"dst_keys": "target_affine"}),
        "ResampleToMatch": (True, {"key_dst": "target"}),
        "Resize area": (True, {"spatial_size": tuple(n * 2 // 5 for n in shape)}),
        "Resize nearest": (True, {"spatial_size": tuple(n * 7 // 5 for n in shape), "mode": "nearest-exact"}),
        "Resize anti-aliased": (True, {"spatial_size": half, "mode": linear, "anti_aliasing": True}),
        "Zoom": (True, {"zoom": 1.2, "mode": linear}),
        "RandZoom": (True, {"prob": 1}),
        "Rotate": (True, {"angle": (0.3, 0.1, -0.2) if ndim == 3 else 0.3}),
        "RandRotate": (True, {"range_x": 0.4, "prob": 1, "mode": "nearest"}),
        "Affine": (True, {"rotate_params": 0.2, "scale_params": (1.1, 0.9)}),
        "RandAffine": (True, {"prob": 1, "rotate_range": 0.3, "spatial_size": half}),
        "Rand3DElastic": (True, {"sigma_range": (5, 7), "magnitude_range": (50, 150), "prob": 1}),
        "Rand2DElastic": (True, {"spacing": (40, 40), "magnitude_range": (1, 3), "prob": 1}),
        "GridDistortion": (True, {"num_cells": 4, "distort_steps": [(1.1, 0.9, 1, 1.05, 1)] * ndim}),
        "RandGridDistortion": (True, {"num_cells": 4, "prob": 1}),
        "SpatialCrop": (False, {"roi_center": half, "roi_size": half}),
        "CenterSpatialCrop": (False, {"roi_size": half}),
        "CenterScaleCrop": (False, {"roi_scale": 0.8}),
        "RandSpatialCrop": (False, {"roi_size": half}),
        "RandScaleCrop": (False, {"roi_scale": 0.7}),
        "CropForeground": (False, {"source_key": "label"}),
        "SpatialPad": (False, {"spatial_size": tuple(n + 9 for n in shape)}),
        "BorderPad reflect": (False, {"spatial_border": 4, "mode": "reflect"}),
        "DivisiblePad": (False, {"k": 48}),
        "ResizeWithPadOrCrop": (False, {"spatial_size": (half[0], *(n + 9 for n in shape[1:]))}),
        "RandSpatialCropSamples": (False, {"roi_size": half, "num_samples": 4}),
        "RandWeightedCrop": (False, {"w_key": "image", **patches}),
        "RandCropByPosNegLabel": (False, {"label_key": "label", **patches}),
        "RandCropByLabelClasses": (False, {"label_key": "label", "num_classes": 2, **patches}),
        "ScaleIntensityRange": (False, {"a_min": 0.1, "a_max": 0.9, "b_min": 0, "b_max": 1, "clip": True}),
        "ScaleIntensity": (False, {}),
        "NormalizeIntensity": (False, {}),
    }


def runs_on(title, label):
    if "Elastic" in title:
        return label in ((FLAT,) if "2D" in title else (USUAL, SMALL))
    return label in (USUAL, SMALL) or title in (ON_THE_LARGEST if label == LARGEST else ON_ALL)


def own_trace(image, entries):
    """MONAI's transforms write into their input's trace."""
    twin = image.as_tensor().as_subclass(MetaTensor)
    twin.__dict__.update(image.__dict__, _meta=dict(image.meta), _applied_operations=entries)
    return twin


def image_in(result):
    return (result[0] if isinstance(result, list) else result)["image"]


def item_for(name, image, arguments):
    item = {"image": image}
    if name == "SqueezeDimd":
        item["image"] = MetaTensor(image.as_tensor().reshape(1, image.shape[1], -1, 1), image.affine)
    if "label" in arguments.values():
        box = F.pad(torch.ones(1, *(n - 8 for n in image.shape[1:])), [4] * 2 * (image.ndim - 1))
        item["label"] = MetaTensor(box, image.affine)
    if name in ("SpatialResampled", "ResampleToMatchd"):
        item |= {"target": MetaTensor(image.as_tensor(), OBLIQUE), "target_affine": torch.tensor(OBLIQUE)}
    return item


def checker(differs, mode):
    def check(name, ours, theirs):
        ours, theirs = image_in(ours), image_in(theirs) if name == "MONAI" else peers.as_arrays(name, theirs)
        if differs:  # other draws may give other shapes
            return len(ours) == len(theirs)
        if name == "F.interpolate" or (name == "MONAI" and mode == "area inverse"):
            return same_shape(name, ours, theirs)  # its geometry is only close; MONAI undoes area with area
        return same_centre(name, ours, theirs, 0.5 if mode == "nearest" else 0.99)  # ties follow rounding noise

    return check


def transform_jobs(label, title, interpolates, arguments):
    name = title.split()[0] + "d"
    item = item_for(name, image_of(label), arguments)
    ours, theirs = (getattr(library, name)("image", **arguments) for library in (mi, mt))

    def forward(transform):
        return lambda: transform(item | {"image": own_trace(item["image"], [])})

    our_image, their_image = image_in(forward(ours)()), image_in(forward(theirs)())
    step = next(iter(mi.Trace.of(our_image).steps), None)
    is_plain = interpolates and not (step.warp or step.blur)
    mode, others = step.mode if interpolates else None, {}
    if is_plain:
        others = peers.resamplers(item["image"].as_tensor(), step.output_to_input, step.output_shape, mode)
    # MONAI's grid distortion is listed among the differences.
    differs = name.startswith(("Rand", "GridDistortion"))
    check = checker(differs, mode)
    if len(mi.Trace.of(our_image).steps) > 1:  # the other peers would leave out a crop
        others, is_plain = {}, False
    yield Job(f"{title}, {label}", forward(ours), {"MONAI": forward(theirs), **others}, check, interpolates)

    others = {}
    if isinstance(theirs, mt.InvertibleTransform):
        entries = their_image.applied_operations
        others["MONAI"] = lambda: theirs.inverse({"image": own_trace(their_image, copy.deepcopy(entries))})
    if is_plain:
        back = (np.linalg.inv(step.output_to_input), step.input_shape, "linear" if mode == "area" else mode)
        others |= peers.resamplers(our_image.as_tensor(), *back)
    if others:
        check = checker(differs, "area inverse" if mode == "area" else mode)
        yield Job(
            f"{title} inverse, {label}", lambda: ours.inverse({"image": our_image}, True), others, check, interpolates
        )


def unseen_grid_jobs():
    """A cohort in which no two scans share a grid, so that no plan is reused."""
    scans = [volume((32, 32, 32), affine=LPS @ np.diag([1 + n / 4000] * 3 + [1])) for n in range(400)]
    scans_in_turn = itertools.cycle(scans)

    def round_trip(library):
        pipeline = library.Compose([library.Orientation("RAS"), library.Spacing((1.5, 1.5, 2.0))])
        return lambda: pipeline.inverse(pipeline(own_trace(next(scans_in_turn), [])))

    yield Job(
        f"Spacing and back on a new grid each time, {SMALL}", round_trip(mi), {"MONAI": round_trip(mt)}, same_shape
    )


def jobs(wanted):
    for label, (shape, *_) in INPUTS.items():
        for title, (interpolates, arguments) in arguments_for(shape).items():
            if runs_on(title, label) and (wanted(f"{title}, {label}") or wanted(f"{title} inverse, {label}")):
                yield from (job for job in transform_jobs(label, title, interpolates, arguments) if wanted(job.title))
    yield from (job for job in unseen_grid_jobs() if wanted(job.title))
