"""Resampling in plain float64, one step at a time and with no planning: what every executor must agree with."""

import itertools

import numpy as np

from tests.images import voxel_indices

NUMPY_PADDING = {"border": "edge", "reflection": "symmetric", "mirror": "reflect", "wrap": "wrap"}


def _taps(position, mode, width):
    """Pairs of (indices, weights) along one axis."""
    base = np.floor(position)
    if mode == "nearest":
        return [(np.rint(np.where(np.abs(position - base - 0.5) <= 1e-6, base + 0.5, position)), np.ones(len(base)))]
    if mode == "area":
        first, stop = np.floor(position + (1 - width) / 2 + 1e-6), np.ceil(position + (1 + width) / 2 - 1e-6)
        return [(first + k, (first + k < stop) / (stop - first)) for k in range(int(width) + 2)]
    position = np.where(np.abs(position - np.rint(position)) < 1e-7, np.rint(position), position)
    if mode in ("linear", "label"):
        return [(base + k, 1 - np.abs(base + k - position)) for k in (0, 1)]
    a, taps = -0.5 if mode == "cubic" else -0.75, []
    for k in (-1, 0, 1, 2):
        t = np.abs(base + k - position)
        weight = np.where(t <= 1, (a + 2) * t**3 - (a + 3) * t**2 + 1, a * (t**3 - 5 * t**2 + 8 * t - 4))
        taps.append((base + k, weight))
    return taps


def sample(array, points, mode, padding, fill=0.0, widths=(1, 1, 1)):
    """(channels, N) values of `array` at (N, d) `points`."""
    if mode == "label":
        labels = np.unique(array)
        weights = np.stack([sample((array == label) * 1.0, points, "linear", padding) for label in labels])
        return labels[(weights >= weights.max(axis=0) - 1e-6).argmax(axis=0)]
    shape, total = array.shape[1:], 0.0
    if padding == "border" and mode == "cubic":
        points = np.clip(points, 0, np.array(shape) - 1)
    for taps in itertools.product(*(_taps(p, mode, width) for p, width in zip(points.T, widths))):
        weight, inside, where = np.prod([w for _, w in taps], axis=0), True, []
        for (indices, _), length in zip(taps, shape):
            reach = int(np.abs(indices).max()) + 1
            where.append(
                np.pad(np.arange(length), reach, NUMPY_PADDING.get(padding, "edge"))[indices.astype(int) + reach]
            )
            inside = inside & (padding in NUMPY_PADDING or (indices >= 0) & (indices < length))
        found = np.where(inside, array[(slice(None), *where)], fill)
        total = total + np.where(weight != 0, found, 0) * weight
    return total


def _moved(matrix, points):
    matrix = np.array(matrix)
    return points @ matrix[:-1, :-1].T + matrix[:-1, -1]


def forward(array, steps):
    for step in steps:
        points = _moved(step.output_to_input, voxel_indices(step.output_shape))
        widths = np.abs(step.output_to_input)[:-1, :-1].max(axis=1)
        array = sample(array, points, step.mode, step.padding, step.fill, widths).reshape(-1, *step.output_shape)
    return array


def inverse(array, steps, mode, fill):
    """The values on the source grid, and the mask of those that were seen. `mode` is not "nearest" on ties."""
    points, seen = voxel_indices(steps[0].input_shape), True
    for step in steps:
        points, last = _moved(np.linalg.inv(step.output_to_input), points), np.array(step.output_shape) - 1
        seen = seen & (step.keeps_view | ((points >= -0.5 - 1e-6) & (points <= last + 0.5 + 1e-6)).all(axis=1))
        points = np.clip(points, 0, last)
    values = np.where(seen, sample(array, points, mode, "border"), fill)
    return values.reshape(-1, *steps[0].input_shape), seen.reshape(steps[0].input_shape)
