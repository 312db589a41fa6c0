"""Test images with unequal sizes and spacings. In a ramp, channel c holds each voxel's index along axis c."""

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from scipy.spatial.transform import Rotation

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


class Elsewhere(torch.Tensor):
    """Takes the branches of a tensor that is not on the CPU."""

    is_cpu = False


def affine(spacing=(-1.0, 1.2, 2.0), degrees=(0, 0, 0), origin=(10, -20, 5)):
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() @ np.diag(spacing)
    matrix[:3, 3] = origin
    return matrix


AFFINES = {
    "RAS": affine((1.0, 1.2, 2.0)),
    "LAS": affine(),
    "LPS": affine((-0.8, -1.1, 1.7), origin=(3, 4, -5)),
    "sagittal": affine((0.9, -1.3, 1.6))[:, [1, 2, 0, 3]],
    "oblique": affine(degrees=(7, -11, 19)),
}


def image(voxels, matrix=None):
    return MetaTensor(torch.as_tensor(voxels), affine=torch.tensor(affine() if matrix is None else matrix))


def ramp(shape=(20, 23, 17), matrix=None):
    return image(np.indices(shape).astype(np.float32), matrix)


def noise(shape=(20, 23, 17), matrix=None, channels=2, seed=0):
    return image(np.random.default_rng(seed).random((channels, *shape), dtype=np.float32), matrix)


def values(data):
    return data.as_subclass(torch.Tensor).detach().cpu().numpy() if isinstance(data, torch.Tensor) else np.asarray(data)


def voxel_indices(shape):
    return np.indices(shape).reshape(len(shape), -1).T.astype(float)


def within(points, shape, margin):
    return ((points >= margin) & (points <= np.array(shape) - 1 - margin)).all(axis=1)


def mapped(points, source, target):
    """Voxel coordinates of image `source` as those of image `target`, by their affines alone."""
    old, new = values(source.affine), values(target.affine)
    world = points @ old[:-1, : points.shape[1]].T + old[:-1, -1]
    return np.linalg.lstsq(new[:-1, : target.ndim - 1], (world - new[:-1, -1]).T, rcond=None)[0].T


def assert_on_grid(result, source):
    assert result.shape[1:] == source.shape[1:]
    np.testing.assert_allclose(values(result.affine), values(source.affine), atol=1e-5)


def assert_restored(result, source, tolerance=1e-3):
    """On the source's grid, with the central block of its ramp back in place."""
    assert_on_grid(result, source)
    centre = (slice(None), *(slice(n // 2 - 1, n // 2 + 2) for n in source.shape[1:]))
    np.testing.assert_allclose(values(result)[centre], values(source)[centre], atol=tolerance)
