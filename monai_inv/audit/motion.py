"""Measuring where a step sends voxels, by running it on test patterns. Nothing that the step records is trusted.

Each method gives a result only on positive evidence, so a step that changes values never seems to move them.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from monai_inv.audit.items import grid_of, same_grid, voxels_of
from monai_inv.geometry import Grid, matrices
from monai_inv.resample.points import spread_voxels

# Runs the step, with the same draws each time, on other voxels for some keys. It gives no images if the step fails.
Run = Callable[[Mapping[Hashable, np.ndarray]], Mapping[Hashable, Any]]

_MARKERS = 10
_FILTER_REACH = 3
_FEWEST_POINTS = 3
# In voxels of the coarser grid: interpolation is nearly exact, whereas picking voxels or finding markers is not.
_TOLERANCES = {"interpolated": 0.2, "picked": 0.999, "averaged": 0.999, "markers": 0.9}


class Motion(NamedTuple):
    """The voxels at `outputs` came from `inputs`; both are (N, d) voxel coordinates."""

    outputs: np.ndarray
    inputs: np.ndarray
    method: str

    def distance_from(self, claimed: np.ndarray, input_to_units: np.ndarray) -> float:
        """How far `inputs` lie from `claimed`, leaving out the few that an edge or a stray response disturbs."""
        return self._typical(np.linalg.norm((self.inputs - claimed) @ input_to_units.T, axis=1))

    def offset_from(self, claimed: np.ndarray, voxel: np.ndarray | float = 1.0) -> float:
        """Likewise, but along the worst axis, in units of `voxel`."""
        return self._typical((np.abs(self.inputs - claimed) / voxel).max(axis=1))

    def agrees_with(self, claimed: np.ndarray, coarser_voxel: np.ndarray) -> bool:
        drift = np.abs((self.inputs - claimed).mean(axis=0) / coarser_voxel).max()
        if self.method == "averaged" and drift > _TOLERANCES["interpolated"]:
            return False  # windows of whole voxels fall short as often as they overshoot
        return self.offset_from(claimed, coarser_voxel) <= _TOLERANCES[self.method]

    def best_affine_fit(self) -> np.ndarray:
        homogeneous = np.column_stack([self.outputs, np.ones(len(self.outputs))])
        return homogeneous @ np.linalg.lstsq(homogeneous, self.inputs, rcond=None)[0]

    def _typical(self, distances: np.ndarray) -> float:
        return float(np.percentile(distances, 50 if self.method == "markers" else 95))


class Pair(NamedTuple):
    """An image `before` and `after` a step. `claim` gives the input coordinates that output voxels should come from."""

    before: Any
    after: Any
    claim: Callable[[np.ndarray], np.ndarray]

    def points(self) -> np.ndarray:
        """Output voxels to measure at: those that should not be padding, nor feel the edge of the input."""
        points, last = spread_voxels(self.after.shape[1:]), np.array(self.before.shape[1:]) - 1
        claimed, margin = self.claim(points.astype(np.float64)), np.minimum(1, last // 4) - 1e-3
        inside = ((claimed >= margin) & (claimed <= last - margin)).all(axis=1)
        return points[inside] if inside.sum() >= _FEWEST_POINTS else points

    def coarser_voxel(self) -> np.ndarray:
        """Along each input axis, the length of an input or an output voxel, whichever is longer, in input voxels."""
        linear = by_affines(grid_of(self.before), grid_of(self.after))[:-1, :-1]
        return np.maximum(1, np.linalg.norm(linear, axis=1))

    def comparable(self, output: Any) -> np.ndarray | None:
        """The voxels of a test run's `output`, unless the step chose another grid for it than for the real image."""
        fits = output is not None and output.shape == self.after.shape
        return voxels_of(output) if fits and same_grid(grid_of(output), grid_of(self.after)) else None


def by_affines(before: Grid, after: Grid) -> np.ndarray:
    """The homogeneous matrix from voxel coordinates of `after` to those of `before`."""
    size = max(len(before.affine), len(after.affine))
    before_to_world, after_to_world = (
        matrices.resized(grid.affine, size)[:, [*range(grid.ndim), -1]] for grid in (before, after)
    )
    linear = np.linalg.pinv(before_to_world[:-1, :-1])
    world_to_before = np.block([[linear, -linear @ before_to_world[:-1, -1:]], [np.zeros(size - 1), 1]])
    return world_to_before @ after_to_world


def measure(run: Run, pairs: Mapping[Hashable, Pair]) -> dict[Hashable, Motion | None]:
    by_ramps = _by_ramps(run, pairs)
    return {key: by_ramps.get(key) or _by_values(pair) or _by_markers(run, key, pair) for key, pair in pairs.items()}


def _by_ramps(run: Run, pairs: Mapping[Hashable, Pair]) -> dict[Hashable, Motion | None]:
    """For a step that is linear in the voxels: an image of coordinates comes out as where each voxel came from."""
    points = {key: pair.points() for key, pair in pairs.items()}
    readings: dict[Hashable, list[np.ndarray]] = {key: [] for key in pairs}
    for index in range(max((pair.before.ndim + 2 for pair in pairs.values()), default=0)):
        outputs = run({key: _pattern(index, pairs[key]) for key in readings}) if readings else {}
        for key in list(readings):
            voxels = pairs[key].comparable(outputs.get(key))
            if voxels is None:
                del readings[key]
            else:
                readings[key].append(voxels[0][tuple(points[key].T)].astype(np.float64))
    return {key: _from_readings(np.array(values), points[key], pairs[key]) for key, values in readings.items()}


def _pattern(index: int, pair: Pair) -> np.ndarray:
    """Zeros, ones, waves, and then a ramp along each axis; all from 0 to 1."""
    shape = pair.before.shape[1:]
    axes = np.indices(shape, dtype=np.float32, sparse=True)
    if index == 2:
        return _waves(axes, pair)
    return axes[index - 3] / shape[index - 3] if 3 <= index < 3 + len(shape) else np.array(index == 1, np.float32)


def _waves(axes: Any, pair: Pair) -> np.ndarray:
    """Long enough to survive interpolation, but not a blur."""
    shrinkage = max(pair.before.shape[1:]) / max(pair.after.shape[1:])
    lengths = (10 * np.maximum(pair.coarser_voxel(), min(shrinkage, 4))).tolist()
    waves: Any = sum(np.sin(1 + 2 * np.pi * axis / length) for axis, length in zip(axes, lengths))
    return 0.5 + waves / (2 * len(lengths))


def _from_readings(readings: np.ndarray, points: np.ndarray, pair: Pair) -> Motion | None:
    shape = pair.before.shape[1:]
    # Zeros and ones show what the step adds and multiplies by, such as noise, a bias field or a fade into padding.
    gain = readings[1] - readings[0]
    usable = np.isfinite(readings).all(axis=0) & (np.abs(gain) > np.abs(np.nan_to_num(gain)).max() / 2)
    if usable.sum() < _FEWEST_POINTS:
        return None
    waves, *ramps = (readings[2 : 3 + len(shape), usable] - readings[0, usable]) / gain[usable]
    inputs = np.transpose(ramps) * shape
    # The coordinates count only if they also explain an unrelated pattern.
    if not np.percentile(np.abs(waves - _waves(inputs.T, pair)), 80) < 0.025:
        return None
    on_voxels, on_halves = (np.percentile(np.abs(x - np.round(x)), 99) < 0.01 for x in (inputs, 2 * inputs))
    method = "picked" if on_voxels else "averaged" if on_halves else "interpolated"
    return Motion(points[usable].astype(np.float64), inputs, method)


def _by_values(pair: Pair) -> Motion | None:
    """For a crop that depends on the voxels: the real ones lie exactly where they are claimed to."""
    points = pair.points()
    claimed = pair.claim(points.astype(np.float64))
    sources = np.round(claimed)
    if len(pair.before) != len(pair.after) or not ((sources >= 0) & (sources < pair.before.shape[1:])).all():
        return None
    found = voxels_of(pair.after)[(slice(None), *points.T)]
    expected = voxels_of(pair.before)[(slice(None), *sources.astype(np.int64).T)]
    is_evidence = np.array_equal(found, expected, equal_nan=True) and (found != found[:, :1]).any()
    return Motion(points.astype(np.float64), sources, "picked") if is_evidence else None


def _by_markers(run: Run, key: Hashable, pair: Pair) -> Motion | None:
    """For any other step: change a small block of the real image, and see where the output changes."""
    voxels, plain = voxels_of(pair.before), voxels_of(pair.after).astype(np.float32)
    finite, last = voxels[np.isfinite(voxels)], np.array(voxels.shape[1:]) - 1
    low, high = (finite.min(), finite.max()) if finite.size and finite.min() < finite.max() else (0, 1)
    places = np.nan_to_num(pair.claim(np.random.default_rng(0).permutation(pair.points()).astype(np.float64)))
    places = np.clip(np.round(places), 0, last).astype(np.int64)
    # A change inside the foreground leaves a crop around it as it is.
    places = places[np.argsort(voxels[0][tuple(places.T)] == low, kind="stable")[:_MARKERS]]
    largest = 5 * max(1, max(plain.shape[1:]) / max(voxels.shape[1:]))
    keeps_grid = same_grid(grid_of(pair.before), grid_of(pair.after))
    outputs, inputs = [], []
    for place in places:
        start, end = np.maximum(place - 1, 0), np.minimum(place + 1, last)
        marked, block = voxels.copy(), (slice(None), *map(slice, start, end + 1))
        marked[block] = np.where(voxels[block] > (float(low) + float(high)) / 2, low, high)
        output = pair.comparable(run({key: marked}).get(key))
        change = np.zeros(1) if output is None else np.nan_to_num(np.abs(output - plain)).max(axis=0)
        changed = np.argwhere(change > change.max() / 10)
        if not len(changed) or np.ptp(changed, axis=0).max() >= largest:
            continue
        found, centre = (changed.min(axis=0) + changed.max(axis=0)) / 2, (start + end) / 2
        is_whole_block = len(changed) == np.prod(end - start + 1) and (
            np.ptp(changed, axis=0).sum() == (end - start).sum()
        )
        # A filter such as a dilation answers on one side of a marker, which is no move.
        if not keeps_grid or is_whole_block or np.abs(found - centre).max() > _FILTER_REACH:
            outputs.append(found)
            inputs.append(centre)
    return Motion(np.array(outputs), np.array(inputs), "markers") if len(outputs) > _FEWEST_POINTS else None
