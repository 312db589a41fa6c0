"""`check`: walking a pipeline step by step, and following each image through it."""

import contextlib
import copy
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import monai.transforms
import numpy as np
from monai.data import MetaTensor
from monai.utils import ensure_tuple

from monai_inv.audit import items
from monai_inv.audit.borrowing import WRITERS, Randomness, borrowed, is_from_library
from monai_inv.audit.judging import BLENDS_LABELS, Case
from monai_inv.audit.labels import dice_by_class, is_whole, looks_like_label
from monai_inv.audit.motion import measure
from monai_inv.audit.report import Finding, Report
from monai_inv.audit.steps import Inverse, Trial
from monai_inv.errors import MonaiInvError
from monai_inv.inversion import invert, replay
from monai_inv.transforms.compose import Compose
from monai_inv.transforms.foreign import name_of
from monai_inv.transforms.inverting import Invert, Invertd

# A user's random step cannot be made to fire, so it gets this many seeds, and this many of its outcomes are audited.
_SEEDS = 40
_OUTCOMES = 6
_NO_IMAGE = "what it gives is no (channels, *spatial) image, so it cannot be inverted. Do this outside the pipeline."
_STARTS_AFRESH = (
    *(monai.transforms.EnsureChannelFirst, monai.transforms.EnsureChannelFirstd),
    *(monai.transforms.Invert, monai.transforms.Invertd, Invert, Invertd),
)


def check(pipeline: Callable, sample: Any, *, labels: Hashable | Collection[Hashable] | None = None) -> Report:
    """Audit each step of `pipeline` on `sample`: whether it inverts, and whether its affine tells the truth.

    The pipeline may be ours, MONAI's or any callable. Every random step is made to fire, every branch of a container
    is run, and savers are skipped. The pipeline, its random state and `sample` are left as they were.

    Args:
        pipeline: a `Compose`, or one transform.
        sample: one input for it, such as `{"image": "ct.nii.gz", "label": "seg.nii.gz"}`, a path or an image.
        labels: the keys that hold label maps, or True if `sample` is one. By default they are told by their names
            and values.

    Returns:
        A report that prints as a table. Its `ok` is False if any step has a fault.
    """
    if not callable(pipeline) or isinstance(pipeline, type):
        raise MonaiInvError(
            f"`pipeline` must be a transform or a Compose, got {pipeline!r:.60}. Wrap a list in Compose, and pass the "
            "pipeline before the sample."
        )
    label_keys = None if labels is None else (None,) * labels if isinstance(labels, bool) else ensure_tuple(labels)
    with borrowed(pipeline) as randomness:
        audit = _Audit(randomness, label_keys)
        histories = {key: audit.begin(key, image) for key, image in items.images_in(sample).items()}
        end = audit.walk(pipeline, (), (), _State(sample, histories))
        if not audit.keys:
            raise MonaiInvError(
                f"`sample` gave no image to audit, got {sample!r:.80}. Expected 2D or 3D data as (channels, *spatial), "
                "or paths and a pipeline that loads them with ensure_channel_first=True."
            )
        if set(label_keys or ()) - audit.keys:
            raise MonaiInvError(f"`labels` must name images among {list(audit.keys)}, got {labels!r}.")
        return audit.report(end)


class _History(NamedTuple):
    """An image since it was `source`. `moved` is it after the last of `transforms`, the steps that moved it."""

    source: Any
    is_label: bool
    transforms: tuple = ()
    moved: Any = None
    in_view: float | None = 1.0  # None once a step has not inverted
    has_own_values: bool = True

    def inverse(self, key: Hashable) -> Inverse:
        return Inverse(self.transforms, key, items.since(self.moved, len(items.entries_in(self.source))))


class _State(NamedTuple):
    item: Any
    histories: Mapping[Hashable, _History]


class _Audit:
    def __init__(self, randomness: Randomness, label_keys: tuple | None) -> None:
        self.randomness, self.label_keys = randomness, label_keys
        self.findings: list[Finding] = []
        self.keys: set[Hashable] = set()

    def begin(self, key: Hashable, image: Any) -> _History:
        self.keys.add(key)
        voxels = items.voxels_of(image)
        is_label = looks_like_label(key, voxels) if self.label_keys is None else key in self.label_keys
        return _History(image, is_label and is_whole(voxels))

    def walk(self, transform: Any, containers: tuple, path: tuple[int, ...], state: _State) -> _State:
        if not (isinstance(transform, monai.transforms.Compose) and is_from_library(type(transform).__call__)):
            name = f"{'.'.join(map(str, path)) or 0} {name_of(transform)}"
            trial = Trial(name, transform, _alone(transform, containers), state.item, self.randomness)
            findings, state = self._worst_outcome(trial, state)
            self.findings += findings
            return state
        branches = isinstance(transform, (monai.transforms.OneOf, monai.transforms.SomeOf))
        ends = [state]
        for position, child in enumerate(transform.transforms):
            ends.append(self.walk(child, (*containers, transform), (*path, position), state if branches else ends[-1]))
        return ends[1] if branches and len(ends) > 1 else ends[-1]

    def report(self, end: _State) -> Report:
        histories = {key: history for key, history in end.histories.items() if history.in_view is not None}
        dice = {key: _round_trip_dice(key, history) for key, history in histories.items() if history.is_label}
        for finding in self.findings:
            if BLENDS_LABELS in finding.faults and _is_mask_again(finding.key, end):
                finding.faults.remove(BLENDS_LABELS)
                finding.notes.append("it interpolates a mask, which a later step makes binary again.")
        in_view = {key: history.in_view or 0.0 for key, history in histories.items()}
        return Report(self.findings, in_view, {key: scores for key, scores in dice.items() if scores})

    def _worst_outcome(self, trial: Trial, state: _State) -> tuple[list[Finding], _State]:
        if isinstance(trial.transform, WRITERS):
            return [Finding(trial.name, None, notes=["it writes output, so it was not run."])], state
        result = trial.real_result()
        is_random = trial.runs_users_code and self.randomness.was_used(trial.seed)
        outcomes = [self._outcome(trial, result, state)]
        for seed in range(1, _SEEDS if is_random else 0):
            if len(outcomes) == _OUTCOMES or any(finding.faults for finding in outcomes[-1][0]):
                break
            other = trial._replace(seed=seed)
            if _fires(other):
                outcomes.append(self._outcome(other, other.real_result(), state))
        return max(outcomes, key=lambda outcome: sum(len(each.faults) * 100 + each.moves for each in outcome[0]))

    def _outcome(self, trial: Trial, result: Any, state: _State) -> tuple[list[Finding], _State]:
        before, after = items.images_in(state.item), items.images_in(result)
        cases = {
            key: Case(trial, key, before[key], image)
            for key, image in after.items()
            if key in before and not _starts_afresh(trial, before[key], image, state.histories[key])
        }
        motions = measure(trial.images, {key: case.pair for key, case in cases.items() if case.needs_measuring})
        findings, histories = [], {}
        for key, image in after.items():
            if key in cases:
                findings.append(cases[key].judge(motions.get(key), state.histories[key].is_label))
                histories[key] = _continued(state.histories[key], cases[key])
            else:
                findings.append(Finding(trial.name, key, items.spatial_shape(image)))
                histories[key] = self.begin(key, image)
        for key in before.keys() & items.fields_of(result).keys() - after.keys():
            findings.append(Finding(trial.name, key, moves=True, inverts=False, faults=[_NO_IMAGE]))
        return findings or [Finding(trial.name, None)], _State(result, histories)


def _alone(transform: Any, containers: tuple) -> Callable:
    """`transform` inside empty twins of its containers, whose settings decide how it is called."""
    for container in reversed(containers):
        twin = copy.copy(container)
        twin.__class__ = Compose if isinstance(container, Compose) else monai.transforms.Compose
        twin.transforms, twin.log_stats = (transform,), False
        transform = twin
    return transform


def _fires(trial: Trial) -> bool:
    """Whether the step changes an image of noise, which no symmetry can hide a flip in."""
    random = np.random.default_rng(0).random
    noise = {key: random(image.shape, np.float32) for key, image in items.images_in(trial.item).items()}
    outputs = trial.images(noise)
    return any(key not in outputs or not np.array_equal(items.voxels_of(outputs[key]), noise[key]) for key in noise)


def _starts_afresh(trial: Trial, before: Any, after: Any, history: _History) -> bool:
    """Whether the step completes the loading of an image, by giving it its channel axis or its affine."""
    if isinstance(trial.transform, _STARTS_AFRESH):
        return True
    if history.transforms or (items.entries_in(after) and not trial.runs_users_code):
        return False
    gains_channels = after.shape[1:] == before.shape or (
        after.shape == (before.shape[-1], *before.shape[:-1]) and len(after) < len(before)
    )
    gains_affine = not isinstance(before, MetaTensor) and before.shape == after.shape and items.grid_of(after).is_placed
    return gains_channels or (gains_affine and not items.entries_in(after))


def _continued(history: _History, case: Case) -> _History:
    """`history` after the step of `case`, whose finding gets the share of the scan that was lost."""
    if not case.finding.moves:
        if not history.is_label or items.is_unchanged(case.before, case.after):
            return history
        is_label = is_whole(items.voxels_of(case.after))
        if history.transforms:
            return history._replace(is_label=is_label, has_own_values=False)
        return _History(case.after, is_label)
    history = history._replace(transforms=(*history.transforms, case.trial.transform), moved=case.after)
    if not case.finding.inverts or history.in_view is None:
        return history._replace(in_view=None)
    try:
        in_view = history.inverse(case.key).share_in_view()
    except Exception:  # a user's inverse may refuse anything but its own output
        return history._replace(in_view=None)
    case.finding.lost = max(0.0, history.in_view - in_view)
    return history._replace(in_view=in_view)


def _round_trip_dice(key: Hashable, history: _History) -> dict[int, float]:
    if not history.transforms:
        return {}
    truth, inverse = items.voxels_of(history.source), history.inverse(key)
    with contextlib.suppress(MonaiInvError):
        if history.has_own_values or inverse.calls_their_code:
            back = inverse(history.moved, "nearest")
        else:  # its classes were renamed on the way, so the source's take the same way afresh
            back = invert(replay(truth, like=inverse.like, mode="nearest"), mode="nearest", fill=0)
        if back.shape == truth.shape and (history.has_own_values or not inverse.calls_their_code):
            return dice_by_class(truth, items.voxels_of(back))
    return {}


def _is_mask_again(key: Hashable, end: _State) -> bool:
    if key not in end.histories:
        return False
    source, last = (items.voxels_of(image) for image in (end.histories[key].source, items.images_in(end.item)[key]))
    was_rounded = not end.histories[key].has_own_values
    return was_rounded and len(np.unique(source)) <= 2 and is_whole(last) and len(np.unique(last)) <= 2
