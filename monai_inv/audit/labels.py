"""Telling label maps from images, and comparing them."""

import re
from collections.abc import Hashable

import numpy as np

_LABEL_NAME = re.compile("label|lbl|seg|mask|truth|annot|(?<![a-z])gt(?![a-z])", re.IGNORECASE)
_IMAGE_NAME = re.compile("im(age|g)|weight", re.IGNORECASE)
_MOST_UNNAMED_CLASSES = 64


def is_whole(voxels: np.ndarray) -> bool:
    # Some of MONAI's nearest modes leave rounding noise on whole numbers.
    return voxels.dtype.kind != "f" or bool((np.abs(voxels - np.round(voxels)) < 1e-3).all())


def looks_like_label(key: Hashable, voxels: np.ndarray) -> bool:
    if _LABEL_NAME.search(str(key)):
        return is_whole(voxels)
    if _IMAGE_NAME.search(str(key)) or voxels.dtype.kind == "f":
        return False
    return 1 < len(np.unique(voxels)) <= _MOST_UNNAMED_CLASSES


def dice_by_class(truth: np.ndarray, result: np.ndarray) -> dict[int, float]:
    """For each class in `truth` but the background. With several channels, each channel is a class."""
    if len(truth) > 1:
        masks = enumerate(zip(truth > 0.5, result > 0.5))
        return {index: float(2 * (a & b).sum() / (a.sum() + b.sum())) for index, (a, b) in masks if a.any()}
    truth, result = (np.round(voxels) if voxels.dtype.kind == "f" else voxels for voxels in (truth, result))
    sizes, found, shared = (_counts(voxels) for voxels in (truth, result, truth[truth == result]))
    return {label: 2 * shared.get(label, 0) / (size + found.get(label, 0)) for label, size in sizes.items()}


def _counts(labels: np.ndarray) -> dict[int, int]:
    classes, counts = np.unique(labels[(labels != 0) & np.isfinite(labels)], return_counts=True)
    return dict(zip(map(int, classes), counts.tolist()))
