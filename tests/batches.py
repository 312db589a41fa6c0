"""Scans, a pipeline and a deep comparison, for the tests of batches, caches and engines."""

import nibabel as nib
import numpy as np
import torch
from monai.data import MetaTensor

import monai_inv as mi
from tests.images import AFFINES, assert_on_grid, ramp, values


def scan(index=0, shape=None):
    """One of two ramps, which differ in shape and affine."""
    own_shape, name = [((15, 17, 13), "LAS"), ((18, 20, 16), "LPS")][index]
    return ramp(shape or own_shape, AFFINES[name])


def write_scan(path, image):
    nib.save(nib.Nifti1Image(np.moveaxis(image.numpy(), 0, -1), image.affine.numpy()), path)
    return str(path)


def pipeline(*more, pixdim=1.5):
    return mi.Compose([mi.Orientationd("image", "RAS"), mi.Spacingd("image", (pixdim,) * 3), *more])


def assert_restored(image, source):
    """On the source's grid, with the ramp back in place wherever interpolation does not meet the edge."""
    assert_on_grid(image, source)
    inside = (slice(None), *(slice(3, -3),) * 3)
    np.testing.assert_allclose(values(image)[inside], values(source)[inside], atol=1e-4)


def assert_same(actual, expected):
    """Equal in type and value at every depth, metadata and traces included."""
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair)
    elif isinstance(expected, (torch.Tensor, np.ndarray, np.generic, float)):
        np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)
        if isinstance(expected, MetaTensor):
            assert_same(dict(actual.meta), dict(expected.meta))
            assert_same(actual.applied_operations, expected.applied_operations)
    else:
        assert actual == expected
