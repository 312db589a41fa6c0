"""What the headline suites hold fixed: size, channels, dtype, memory order and the grid's direction."""

import functools

import numpy as np
import torch
from monai.data import MetaTensor
from scipy.spatial.transform import Rotation

LPS = np.diag([-0.8, -0.8, 1.5, 1])
OBLIQUE = LPS.copy()
OBLIQUE[:3, :3] = Rotation.from_euler("xyz", (5, -8, 12), degrees=True).as_matrix() @ LPS[:3, :3]

USUAL, SMALL, FLAT, LARGEST = "128^3", "32^3", "2048^2 RGB uint8", "512x512x600 int16"
INPUTS = {
    USUAL: ((128, 120, 136),),
    SMALL: ((32, 32, 32),),
    FLAT: ((2048, 2048), 3, torch.uint8),
    "thick, int16, Fortran": ((320, 320, 14), 1, torch.int16, np.diag([-0.5, 0.5, 7.5, 1]), "F"),
    "oblique, float16": ((120, 130, 60), 3, torch.float16, OBLIQUE.astype(np.float32)),
    "sagittal, 105 channels": ((40, 44, 36), 105, torch.float32, LPS[:, [1, 2, 0, 3]]),
    LARGEST: ((512, 512, 600), 1, torch.int16),
}


def volume(shape, channels=1, dtype=torch.float32, affine=LPS, order="C"):
    """Noise, so that no region is uniform."""
    noise = np.random.default_rng(0).random((channels, *shape), np.float32)
    voxels = torch.from_numpy(noise if dtype.is_floating_point else noise * 100).to(dtype)
    return MetaTensor(torch.from_numpy(np.asarray(voxels.numpy(), order=order)), affine=torch.tensor(affine))


@functools.lru_cache(maxsize=1)
def image_of(label):
    return volume(*INPUTS[label])
