"""Random displacement fields with the statistics of MONAI's, drawn on control points rather than on every voxel."""

import math
from collections.abc import Sequence

import numpy as np

from monai_inv.geometry.matrices import Shape
from monai_inv.geometry.warps import Warp, along_each_axis, bspline, control_count, control_positions, gaussian_weights

# Control points this many sigmas apart hold all but a trace of a Gaussian field's detail.
_SPACING_IN_SIGMAS = 1.25


def smoothed_noise(random: np.random.RandomState, shape: Shape, sigma: float, magnitude: float) -> Warp:
    """As uniform noise in [-1, 1] on every voxel, smoothed by a Gaussian with zeros outside, times `magnitude`."""
    spacing = max(1.0, _SPACING_IN_SIGMAS * sigma)
    # The spline itself smooths with a variance of spacing**2 / 3, and voxels have one of 1 / 12.
    remaining = max(sigma**2 + 1 / 12 - spacing**2 / 3, 1e-3)
    operators = []
    for length in shape:
        controls = control_positions(length, control_count(length, spacing), spacing)
        blocks = max(1, round(length / spacing))  # one normal number stands for the sum of each block's noise
        centres = (np.arange(blocks) + 0.5) * length / blocks - 0.5
        bell = np.exp(-((controls[:, None] - centres) ** 2) / (2 * remaining))
        # Scaled so that the variance along the axis adds up to that of the smoothed noise.
        voxels = np.arange(length)
        variance = ((bspline((voxels[:, None] - controls) / spacing) @ bell) ** 2).sum()
        operators.append(bell * math.sqrt(_smoothed_variance(length, sigma) / variance))
    noise = random.standard_normal((len(shape), *(operator.shape[1] for operator in operators)))
    return Warp.spline(along_each_axis(noise, operators) * (magnitude / math.sqrt(3)), [spacing] * len(shape))


def through_random_points(
    random: np.random.RandomState, shape: Shape, spacing: Sequence[float], magnitude: float
) -> Warp:
    """The spline through normal noise of deviation `magnitude` at points `spacing` apart."""
    operators = []
    for length, distance in zip(shape, spacing):
        points = np.arange(control_count(length, distance))
        operators.append(np.linalg.inv(bspline(points[:, None] - points)))
    noise = random.standard_normal((len(shape), *map(len, operators)))
    return Warp.spline(along_each_axis(noise, operators) * magnitude, spacing)


def _smoothed_variance(length: int, sigma: float) -> float:
    """The sum over an axis of the variance of unit noise after smoothing."""
    radius = min(math.ceil(3 * sigma), length - 1)
    return float((gaussian_weights(sigma, radius) ** 2 * (length - np.abs(np.arange(-radius, radius + 1)))).sum())
