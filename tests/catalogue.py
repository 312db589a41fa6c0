"""Every transform that writes an entry. Listing one here enrols it in the contract suite."""

from dataclasses import dataclass, field

import numpy as np

import monai_inv as mi
from monai_inv.geometry.matrices import resized
from tests.images import AFFINES, affine, ramp

SHAPES = {3: (20, 23, 17), 2: (31, 26)}


@dataclass
class Case:
    """`arguments` serve both forms, and `keyed` and `called` only the dictionary's constructor and the array's call."""

    name: str
    arguments: dict = field(default_factory=dict)
    keyed: dict = field(default_factory=dict)
    called: dict = field(default_factory=dict)
    dimensions: tuple = (3, 2)
    exact: bool = False  # it only moves whole voxels
    bends: bool = False  # its affine cannot say where each voxel came from
    intensity: bool = False
    flat: bool = False  # it needs a last axis of length 1

    def __str__(self):
        return self.name

    def source(self, ndim=3, grid="LAS", growth=0):
        shape = tuple(n + growth for n in SHAPES[ndim])
        matrix = AFFINES[grid] if ndim == 3 or grid not in ("sagittal", "oblique") else affine(degrees=(0, 0, 19))
        return ramp((*shape[:-1], 1) if self.flat else shape, matrix)

    def item(self, image):
        """The image, and what some transforms read beside it."""
        target = ramp(
            tuple(max(n - 3, 1) for n in image.shape[1:]),
            image.affine.numpy() @ resized(affine((1.1, 0.9, 1.2), (0, 0, 5), (1, 0, 0)), len(image.affine)),
        )
        return {"image": image, "guide": (image[:1] > 8).float(), "target": target, "dst_affine": target.affine}

    def _arguments(self, ndim, changes):
        given = {name: value[:ndim] if isinstance(value, PerAxis) else value for name, value in self.arguments.items()}
        return given | changes

    def dictionary(self, ndim=3, library=mi, **changes):
        transform = getattr(library, self.name + "d")("image", **self._arguments(ndim, changes), **self.keyed)
        return transform.set_random_state(0) if self.name.startswith("Rand") else transform

    def array(self, ndim=3, library=mi, **changes):
        only = {"image_only": True} if self.name == "Affine" else {}
        transform = getattr(library, self.name)(**self._arguments(ndim, changes), **only)
        return transform.set_random_state(0) if self.name.startswith("Rand") else transform

    def call(self, transform, image):
        """The array form's result; its first sample if there are several."""
        item = self.item(image) if self.called else {}
        return first(transform(image, **{name: item[key] for name, key in self.called.items()}))


class PerAxis(tuple):
    """An argument that is cut to the number of spatial axes."""


def first(result):
    return result[0] if isinstance(result, list) else result


SIZE = PerAxis((12, 15, 10))
LINEAR = {"mode": "bilinear"}
GUIDED = {"keyed": {"label_key": "guide"}, "called": {"label": "guide"}, "exact": True}

CASES = [
    Case("Orientation", {"axcodes": "PRI"}, exact=True),
    Case("Flip", {"spatial_axis": (0, -1)}, exact=True),
    Case("RandFlip", {"prob": 1.0, "spatial_axis": 1}, exact=True),
    Case("RandAxisFlip", {"prob": 1.0}, exact=True),
    Case("Rotate90", {"k": 3, "spatial_axes": (0, -1)}, exact=True),
    Case("RandRotate90", {"prob": 1.0}, exact=True),
    Case("Transpose", {"indices": (0, 3, 1, 2)}, dimensions=(3,), exact=True),
    Case("SqueezeDim", {"dim": -1}, dimensions=(3,), exact=True, flat=True),
    Case("Spacing", {"pixdim": (1.5, 0.9, 1.3)}),
    Case("SpatialResample", called={"dst_affine": "dst_affine"}),
    Case("ResampleToMatch", keyed={"key_dst": "target"}, called={"img_dst": "target"}),
    Case("Resize", {"spatial_size": PerAxis((15, 30, 12)), **LINEAR}),
    Case("Zoom", {"zoom": PerAxis((1.3, 0.8, 1.1)), **LINEAR}),
    Case("RandZoom", {"prob": 1.0, "min_zoom": 0.7, "max_zoom": 1.3, **LINEAR}),
    Case("Rotate", {"angle": (0.3, -0.2, 0.1), "keep_size": False}, dimensions=(3,)),
    Case("Rotate", {"angle": 0.4}, dimensions=(2,)),
    Case("RandRotate", {"range_x": 0.4, "range_z": (0.1, 0.2), "prob": 1.0}),
    Case(
        "Affine",
        {"rotate_params": (0.2, 0.1), "shear_params": (0.1, -0.1), "translate_params": (1.5, -1), "scale_params": 1.1},
    ),
    Case(
        "RandAffine",
        {"prob": 1.0, "rotate_range": (0.3, 0.2), "translate_range": 2, "scale_range": 0.1, "spatial_size": SIZE},
    ),
    Case("Rand2DElastic", {"spacing": (10, 12), "magnitude_range": (0.5, 1), "prob": 1.0}, dimensions=(2,), bends=True),
    Case(
        "Rand3DElastic", {"sigma_range": (4, 5), "magnitude_range": (30, 50), "prob": 1.0}, dimensions=(3,), bends=True
    ),
    Case("GridDistortion", {"num_cells": 3, "distort_steps": PerAxis([(1.1, 0.9, 1.0, 1.0)] * 3)}, bends=True),
    Case("RandGridDistortion", {"num_cells": 3, "prob": 1.0, "distort_limit": 0.1}, bends=True),
    Case("SpatialCrop", {"roi_start": PerAxis((2, 3, 1)), "roi_end": PerAxis((17, 40, 14))}, exact=True),
    Case("CenterSpatialCrop", {"roi_size": SIZE}, exact=True),
    Case("CenterScaleCrop", {"roi_scale": 0.7}, exact=True),
    Case("RandSpatialCrop", {"roi_size": SIZE}, exact=True),
    Case("RandScaleCrop", {"roi_scale": 0.6, "random_size": True}, exact=True),
    Case(
        "CropForeground",
        {"channel_indices": 0, "margin": 2, "k_divisible": 4},
        keyed={"source_key": "image"},
        exact=True,
    ),
    Case("SpatialPad", {"spatial_size": PerAxis((35, 10, 20)), "value": 5}, exact=True),
    Case("BorderPad", {"spatial_border": PerAxis((1, 2, 3)), "mode": "reflect"}, exact=True),
    Case("DivisiblePad", {"k": 8, "mode": "mean"}, exact=True),
    Case("ResizeWithPadOrCrop", {"spatial_size": PerAxis((12, 29, 16)), "mode": "edge"}, exact=True),
    Case("RandSpatialCropSamples", {"roi_size": SIZE, "num_samples": 2}, exact=True),
    Case(
        "RandWeightedCrop", {"spatial_size": SIZE}, keyed={"w_key": "guide"}, called={"weight_map": "guide"}, exact=True
    ),
    Case("RandCropByPosNegLabel", {"spatial_size": SIZE, "num_samples": 2}, **GUIDED),
    Case("RandCropByLabelClasses", {"spatial_size": SIZE, "num_classes": 2, "num_samples": 2}, **GUIDED),
    Case("ScaleIntensityRange", {"a_min": -5, "a_max": 50, "b_min": -1, "b_max": 1, "clip": True}, intensity=True),
    Case("ScaleIntensity", {"minv": 2.0, "maxv": 3.0, "channel_wise": True}, intensity=True),
    Case("NormalizeIntensity", {"nonzero": True, "dtype": np.float32}, intensity=True),
]
