"""Comparing what a step did to an image with what its affine, its trace and its inverse say."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from monai.data import MetaTensor

from monai_inv.audit import items
from monai_inv.audit.labels import dice_by_class, is_whole
from monai_inv.audit.motion import Motion, Pair, by_affines, measure
from monai_inv.audit.report import Finding
from monai_inv.audit.steps import Inverse, Trial, describe
from monai_inv.errors import MonaiInvError
from monai_inv.geometry import Step, matrices
from monai_inv.resample.points import move_points
from monai_inv.trace import Trace
from monai_inv.trace.operations import Layout

BLENDS_LABELS = (
    "it interpolates labels, which makes values that are no class. Give this key mode='nearest' or mode='label'. "
    "If it holds no labels, say which keys do with `labels`."
)
_NO_TRACE = (
    "it moves voxels and leaves no trace, so an inverse leaves them where they are. Use a transform of monai_inv, "
    "or subclass SpatialTransform."
)
_ERASES_TRACE = (
    "it drops the affine or the trace, so nothing before it can be undone. Keep the MetaTensor: use monai_inv's "
    "EnsureType(d) or ToTensor(d), and in your own code compute on the image itself, not on its array."
)
_NO_CHANNEL_AXIS = (
    "the image has no channel axis, so its first spatial axis is taken for one. Load it with ensure_channel_first=True."
)
_BIASED = (
    "it picks voxels up to {:.2f} voxels from where its affine says, which is more than rounding explains. MONAI's "
    "Resize and Zoom do so with mode='nearest'; 'nearest-exact' and monai_inv's do not."
)


class Case:
    """One image `before` and `after` a step."""

    def __init__(self, trial: Trial, key: Hashable, before: Any, after: Any) -> None:
        self.trial, self.key, self.before, self.after = trial, key, before, after
        self.source, self.grid = items.grid_of(before), items.grid_of(after)
        self.finding = Finding(trial.name, key, items.spatial_shape(after))
        self.own = items.since(after, len(items.entries_in(before)))
        self.steps: tuple[Step, ...] | None = None  # what the step's entries say, if they can be read
        self.moves_channels = False
        with contextlib.suppress(MonaiInvError):
            trace = Trace.of(self.own)
            self.moves_channels = any(isinstance(operation, Layout) for operation in trace)
            self.steps = trace.steps if trace.source.shape == self.source.shape else None
        self.by_affine = functools.partial(matrices.map_points, by_affines(self.source, self.grid))
        self.is_deformed = any(step.warp and step.warp.values for step in self.steps or ())
        self.pair = Pair(before, after, self.by_trace if self.is_deformed else self.by_affine)

    def by_trace(self, points: np.ndarray) -> np.ndarray:
        return move_points(points, self.steps or (), to_input=True)

    @property
    def erases_trace(self) -> bool:
        if isinstance(self.before, MetaTensor) and not isinstance(self.after, MetaTensor) and self.source.is_placed:
            return True
        earlier, later = ([entry.get("class") for entry in items.entries_in(image)] for image in self.pair[:2])
        return later[: len(earlier)] != earlier

    @property
    def needs_measuring(self) -> bool:
        may_move = self.trial.may_move(self.key) or not items.same_grid(self.source, self.grid)
        return may_move and not (self.erases_trace or self.moves_channels)

    def judge(self, motion: Motion | None, is_label: bool) -> Finding:
        finding, is_label = self.finding, is_label and is_whole(items.voxels_of(self.before))
        if self.erases_trace:
            finding.moves, finding.inverts = True, False
            finding.faults.append(_ERASES_TRACE)
        elif self.moves_channels:
            finding.moves = True
            self._judge_inverse(None, is_label)
        elif self.needs_measuring:
            self._judge_motion(motion, is_label)
        if is_label and not is_whole(items.voxels_of(self.after)) and not finding.moves:
            finding.notes.append("it turns the labels into fractions, so they are not checked as labels from here on.")
        return finding

    def _judge_motion(self, motion: Motion | None, is_label: bool) -> None:
        finding = self.finding
        finding.moves = (
            not items.same_grid(self.source, self.grid)
            or self.steps is None
            or bool(self.steps)
            or (motion is not None and not motion.agrees_with(motion.outputs, np.ones(1)))
        )
        self._judge_inverse(motion, is_label)
        if not finding.moves:
            return
        if motion is None:
            if not finding.faults:
                finding.notes.append("where its voxels went could not be measured, since that depends on their values.")
        elif isinstance(self.after, MetaTensor):
            self._judge_affine(motion)
        if is_label and len(self.after) == 1 and self._blends_labels(motion):
            finding.faults.append(BLENDS_LABELS)
        if self.steps and items.lacks_channel_axis(self.before):
            finding.faults.append(_NO_CHANNEL_AXIS)

    def _judge_affine(self, motion: Motion) -> None:
        claimed, voxel = self.pair.claim(motion.outputs), self.pair.coarser_voxel()
        self.finding.affine_agrees = motion.agrees_with(claimed, voxel)
        if self.finding.affine_agrees:
            if motion.method == "picked" and (offset := motion.offset_from(claimed)) > 0.55:
                self.finding.notes.append(_BIASED.format(offset))
        elif not self.steps and not motion.agrees_with(motion.best_affine_fit(), voxel):
            self.finding.affine_agrees = None  # no affine describes a deformation
        elif not (_NO_TRACE in self.finding.faults and items.same_grid(self.source, self.grid)):  # one fault, not two
            self.finding.faults.append(
                f"its affine is wrong: the voxels are {self._distance(motion, claimed)} from where it puts them. "
                "Update the affine along with the voxels, as monai_inv's transforms and SpatialTransform do."
            )

    def _judge_inverse(self, motion: Motion | None, is_label: bool) -> None:
        finding, fault = self.finding, None
        try:
            inverse = Inverse([self.trial.transform], self.key, self.own)
            if finding.moves:
                fault = self._round_trip(inverse, motion, is_label)
        except Exception as error:  # a user's inverse may raise anything
            finding.moves, fault = True, f"it does not invert: {describe(error)}"
        if finding.moves:
            finding.inverts = fault is None
            finding.faults += [fault] if fault else []

    def _round_trip(self, inverse: Inverse, motion: Motion | None, is_label: bool) -> str | None:
        """Fill in the round trip's error and Dice, and give its fault if it has one."""
        back = inverse(self.after, "nearest")
        is_untraced = not (self.steps or inverse.calls_their_code or self.moves_channels)
        if is_untraced and self.grid.shape != self.source.shape:
            return _NO_TRACE
        if back.shape[1:] != self.source.shape:
            return f"its inverse gives shape {tuple(back.shape[1:])}, but its input had shape {self.source.shape}."
        if is_label and len(back) == len(self.before):
            self.finding.dice = dice_by_class(items.voxels_of(self.before), items.voxels_of(back))
        home: Callable[[np.ndarray], np.ndarray] = self.by_trace
        voxel = self.pair.coarser_voxel()
        if inverse.calls_their_code:
            home = np.asarray
            motion = measure(self._there_and_back, {self.key: Pair(self.before, back, home)})[self.key]
            # Two resamplings, of which either may round.
            motion = motion and motion._replace(method="markers" if motion.method == "markers" else "picked")
        if motion is not None:
            returned = home(motion.outputs)
            self.finding.error_voxels = motion.distance_from(returned, np.eye(self.source.ndim))
            self.finding.error_mm = motion.distance_from(returned, self.source.axes)
            if not motion.agrees_with(returned, voxel):
                missed = f"its inverse leaves the voxels {self._distance(motion, returned)} from where they were."
                return _NO_TRACE if is_untraced else missed
        if isinstance(self.after, MetaTensor) and not self.moves_channels:
            grid = items.grid_of(back)
            if not self.source.coincides_with(grid):
                return f"its inverse gives an affine that is {grid.distance_to(self.source):.3g} mm off its input's."
        return None

    def _there_and_back(self, replacements: Mapping[Hashable, np.ndarray]) -> dict[Hashable, Any]:
        with contextlib.suppress(Exception):  # as in `Trial.images`
            output = items.since(self.trial.images(replacements)[self.key], len(items.entries_in(self.before)))
            return {self.key: Inverse([self.trial.transform], self.key, output)(output, "recorded")}
        return {}

    def _blends_labels(self, motion: Motion | None) -> bool:
        after = items.voxels_of(self.after)
        if not is_whole(after):
            return True
        # It may have been cast to integers afterwards, which leaves new classes between the real ones.
        claimed = self.pair.claim(self.pair.points().astype(np.float64))
        resamples = np.abs(claimed - np.round(claimed)).max() > 0.01 and not (motion and motion.method == "picked")
        return bool(resamples) and len(np.unique(after)) > len(np.unique(items.voxels_of(self.before)))

    def _distance(self, motion: Motion, claimed: np.ndarray) -> str:
        voxels, mm = (motion.distance_from(claimed, units) for units in (np.eye(self.source.ndim), self.source.axes))
        return f"{voxels:.3g} voxels ({mm:.3g} mm)"
