"""`invert`, `coverage` and `replay`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_inv.compilation import exclude_from_compilation
from monai_inv.errors import GeometryError, MonaiInvError, TraceError
from monai_inv.geometry import Step
from monai_inv.inversion.alignment import align_prediction, align_to_source
from monai_inv.inversion.undoing import Options, shape_error, undo
from monai_inv.resample.defaults import LabelMapTest
from monai_inv.resample.executor import seen_mask
from monai_inv.resample.planner import plan_inverse
from monai_inv.resample.runs import apply_steps
from monai_inv.tensors import affine_of, attach, unwrap, wrap
from monai_inv.trace import Trace
from monai_inv.trace.modes import MODE_NAMES, choose
from monai_inv.trace.operations import Spatial
from monai_inv.trace.trace import is_batch


@exclude_from_compilation
def invert(
    data: Any,
    like: Any = None,
    *,
    mode: str | None = None,
    argmax: bool = False,
    threshold: float | None = None,
    fill: Any = None,
    intensity: bool = False,
    rescale: bool = False,
    ignore_affine: bool = False,
) -> Any:
    """Bring channel-first `data` back to the grid on which the trace of `like` began, in one pass.

    Args:
        data: a tensor, MetaTensor or array on the grid of `like`; or a batch or list of them.
        like: the transformed image, or its `Trace`; or a batch or list of them. By default `data` itself.
        mode: "nearest", "linear", "cubic" or "label" (the argmax of the linearly inverted one-hot map). By default
            linear with `argmax`, `threshold` or gradients; nearest for label maps, which are integers and
            integer-valued floats; the recorded mode for other floats along their own trace; and otherwise linear.
        argmax: give (1, *shape) labels of the smallest fitting integer dtype. Full-size scores never exist.
        threshold: give uint8 masks of where each channel is at least this. Likewise.
        fill: for source voxels that `like` does not show; one value, or one for each channel. By default 0, or the
            finite minimum of floating-point scores if that is lower and neither `argmax` nor `threshold` is given.
        intensity: also undo the intensity steps on record.
        rescale: accept `data` that covers the field of view of `like` at another resolution.
        ignore_affine: take the array as it is. By default, `data` with an affine of its own is reordered if that is
            the grid of `like` in another axis order, and refused if it is any other grid.

    Returns:
        A MetaTensor with the source's shape and affine, on the device of `data`. For a batch, a list of them.
    """
    own = like is None or like is data
    if own and not isinstance(data, (MetaTensor, list)):
        unwrap(data)  # which names what is wrong with anything but a tensor or an array
    traces = traces_of(data if own else like)
    options = Options(mode, argmax, threshold, fill, intensity, rescale, ignore_affine, "own" if own else "by value")
    if isinstance(traces, list):
        options = options._replace(label_test=_create_label_test(data))

    def one(item: Any, trace: Trace) -> MetaTensor:
        voxels = unwrap(item) if own or ignore_affine else align_prediction(item, trace, rescale)
        return wrap(undo(voxels, trace, options), trace.source.affine, trace.meta)

    return _each_item(one, data, traces)


def _create_label_test(data: Any) -> LabelMapTest:
    """One test for all the items of a call, so that they get one mode."""
    tensors = map(unwrap, data if isinstance(data, list) else [data])
    return LabelMapTest([tensor for tensor in tensors if tensor.is_floating_point()])


@exclude_from_compilation
def coverage(like: Any) -> Any:
    """A (1, *shape) bool MetaTensor on the source grid: the voxels that `like` shows. For a batch, a list of them."""
    device = like.device if isinstance(like, torch.Tensor) else torch.device("cpu")

    def one(trace: Trace) -> MetaTensor:
        seen = seen_mask(plan_inverse(trace.steps or (Step.identity(trace.grid.shape),), "nearest"), device)
        return wrap(seen.view(1, *trace.source.shape), trace.source.affine, trace.meta)

    traces = traces_of(like)
    return [one(trace) for trace in traces] if isinstance(traces, list) else one(traces)


@exclude_from_compilation
def replay(data: Any, like: Any, *, mode: str | None = None, ignore_affine: bool = False) -> Any:
    """Take `data` from the source grid of `like` through the same geometry. The result can be inverted in turn.

    Args:
        data: channel-first voxels on the source grid; or a batch or list of them.
        like: the transformed image, or its `Trace`; or a batch or list of them.
        mode: "recorded" for the recorded modes and padding values, or a mode that replaces every interpolating step's.
            By default, integers get nearest and floats are recorded. Integer-valued floats may be labels or an image,
            and need a `mode` where that matters. Label maps are padded with 0.
        ignore_affine: as in `invert`.
    """
    modes = {name: value for name, value in MODE_NAMES.items() if value != "area"} | {"recorded": "recorded"}
    name = None if mode is None else choose("mode", mode, modes)
    traces, label_test = traces_of(like), _create_label_test(data)

    def one(item: Any, trace: Trace) -> MetaTensor:
        voxels = unwrap(item) if ignore_affine else align_to_source(item, trace)
        if voxels.ndim != trace.source.ndim + 1:
            raise shape_error(tuple(voxels.shape), trace.source.shape)
        if voxels.shape[1:] != trace.source.shape:
            raise GeometryError(
                f"`data` must be on the source grid, {trace.source}, got shape {tuple(voxels.shape[1:])}. "
                "Use ResampleToMatch first."
            )
        steps = trace.steps or (Step.identity(trace.grid.shape),)
        own_mode, is_label_map = _choose_replay_mode(voxels, steps, name, label_test)
        operations = [
            _adapt_operation(each, voxels.dtype, own_mode, is_label_map) for each in trace if isinstance(each, Spatial)
        ]
        result = apply_steps(voxels, tuple(step for done in operations for step in done.steps) or steps)
        meta = item.meta if isinstance(item, MetaTensor) else {}
        return wrap(result, trace.grid.affine, meta or trace.meta, [done.entry() for done in operations])

    return _each_item(one, data, traces)


def traces_of(like: Any) -> Trace | list[Trace]:
    """The trace of one item, or those of a batch or list. An image that was never transformed is an error."""
    if isinstance(like, Trace):
        return like
    if isinstance(like, (list, tuple)):
        return [_require_entries(Trace.of(item)) for item in like]
    if is_batch(like):
        return [_require_entries(trace) for trace in Trace.of_batch(like)]
    return _require_entries(Trace.of(like))


def _require_entries(trace: Trace) -> Trace:
    if not trace.operations:
        raise TraceError(
            "`like` has no trace: its applied_operations is empty. Pass the image as the transforms returned it, as in "
            "invert(prediction, like=image). MONAI's ToTensor(d) erases the trace; monai_inv's keeps it."
        )
    return trace


def _each_item(function: Callable[[Any, Trace], MetaTensor], data: Any, traces: Trace | list[Trace]) -> Any:
    if isinstance(traces, Trace):
        return function(data, traces)
    items = data if isinstance(data, list) else unwrap(data)
    if not isinstance(items, list) and traces and items.ndim != traces[0].grid.ndim + 2:
        raise GeometryError(
            f"`like` is a batch, so `data` must have shape ({len(traces)}, channels, *spatial), got "
            f"{tuple(items.shape)}. For one item, pass like=batch[i]."
        )
    if len(items) != len(traces):
        raise GeometryError(f"`data` has {len(items)} items, but `like` has {len(traces)}. Pass the same batch.")
    if not isinstance(items, list) and isinstance(data, MetaTensor):
        items = _attach_own_affines(items, data, traces)
    results = []
    for index, (item, trace) in enumerate(zip(items, traces)):
        try:
            results.append(function(item, trace))
        except MonaiInvError as error:
            raise error.within(f"item {index}") from error.__cause__
    return results


def _attach_own_affines(voxels: torch.Tensor, batch: MetaTensor, like: list[Trace]) -> Any:
    """The items of a batch, each with what `align_prediction` reads. Plain voxels if it has no affine for each."""
    affines, traces = batch.meta.get("affine"), batch.applied_operations
    if isinstance(affines, torch.Tensor) and affines.ndim == 2:  # as after `image[None]`
        if any(np.array_equal(affine_of(batch.meta), affine_of(trace.meta)) for trace in like):  # type: ignore[arg-type]
            return voxels  # inherited from one of the network's inputs
        affines, traces = affines.expand(len(voxels), -1, -1), [traces] * len(voxels)
    if not (isinstance(affines, torch.Tensor) and affines.ndim == 3 and len(affines) == len(voxels)):
        return voxels
    if len(traces) != len(voxels) or not all(isinstance(entries, list) for entries in traces):
        traces = [[]] * len(voxels)
    return [
        attach(item, {**batch.meta, "affine": affine}, entries, batch.spatial_ndim, is_batch=False)
        for item, affine, entries in zip(voxels, affines, traces)
    ]


def _choose_replay_mode(
    voxels: torch.Tensor, steps: tuple[Step, ...], mode: str | None, label_test: LabelMapTest
) -> tuple[str, bool]:
    """The mode, and whether `voxels` are a label map."""
    if mode == "recorded" or voxels.is_complex():
        return mode or "nearest", False
    if not voxels.is_floating_point():
        return mode or "nearest", True
    if mode is not None:
        return mode, mode in ("nearest", "label") and label_test.is_label_map
    if any(map(_changes_labels, steps)) and label_test.is_label_map:
        raise MonaiInvError(
            f"`data` is integer-valued {voxels.dtype}, so it may be a label map or an image. For a label map pass "
            "mode='nearest' or mode='label'; for an image, mode='recorded'."
        )
    return "recorded", False


def _changes_labels(step: Step) -> bool:
    is_blending = step.index_map is None and (step.mode not in ("nearest", "label", "spline0") or any(step.blur or ()))
    return is_blending or step.fill != 0 or step.padding == "library"


def _adapt_operation(operation: Spatial, dtype: torch.dtype, mode: str, is_label_map: bool) -> Spatial:
    steps = []
    for step in operation.steps:
        if mode != "recorded" and (step.mode != "nearest" or step.index_map is None):
            step = step._replace(mode=mode, blur=step.blur and (0.0,) * len(step.blur), options="")
        if is_label_map and step.padding in ("constant", "library"):
            step = step._replace(padding="constant", fill=0.0, options="")
        steps.append(step)
    return operation._replace(steps=tuple(steps), dtype=str(dtype).removeprefix("torch."))
