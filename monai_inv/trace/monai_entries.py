"""The entries that MONAI's own transforms write. They say too little alone, so each is read given its output's grid."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from monai_inv.errors import TraceError
from monai_inv.geometry import Grid, Step, matrices, regridding
from monai_inv.geometry.matrices import Shape
from monai_inv.trace.fields import Fields
from monai_inv.trace.modes import MODE_NAMES, PAD_MODES, interpolation
from monai_inv.trace.operations import Foreign, Intensity, Note, Operation, Spatial

_STAY_IN_PLACE = {
    "Lambda",
    "RandLambda",
    "ToTensor",
    "FromMetaTensor",
    "ToMetaTensor",
    "OneOf",
    "SomeOf",
    "RandomOrder",
}
_WRAPPERS = {
    *("RandFlip", "RandAxisFlip", "RandRotate90", "RandRotate", "RandZoom", "RandAffine", "PadListDataCollate"),
    *("RandSpatialCropSamples", "RandWeightedCrop", "RandCropByPosNegLabel", "RandCropByLabelClasses"),
}

# The steps, and the source's grid where it is not simply what the steps imply.
Reading = tuple[list[Step], Grid | None]


def is_readable(name: str) -> bool:
    base = name.removesuffix("d") if name not in _READERS else name
    return (
        base in _READERS or base in _WRAPPERS or base in _STAY_IN_PLACE or base in ("NormalizeIntensity", "Transpose")
    )


def read_monai(fields: Fields, output: Grid) -> Operation:
    name = fields.text("class") if "class" in fields else "an unnamed step"
    shape = fields.ints("orig_size") if "orig_size" in fields else output.shape
    if not is_readable(name):
        return Foreign(name, "", shape)
    base = name if name in _READERS else name.removesuffix("d")
    extra = fields.child("extra_info") if "extra_info" in fields and fields.raw("extra_info") else Fields({})
    if base in _WRAPPERS and "class" in extra:
        return read_monai(extra, output)._replace(name=name)
    if base in _STAY_IN_PLACE or (base in _WRAPPERS and not extra.entry):
        return Note(name, "", shape)
    if base == "NormalizeIntensity":
        return _normalization(name, shape, extra)
    if base == "Transpose":
        return _transposition(name, extra.ints("indices"), output)
    if base in ("Affine", "RandAffine") and extra.flag("align_corners") and fields.flag("lazy"):
        advice = "Lazily and with align_corners=True, MONAI's result depends on its neighbours. Use monai_inv.Affine."
        return Foreign(name, "", shape, advice)
    steps, source = _READERS[base](shape, extra, output)
    if steps[-1].output_shape != output.shape:
        raise untraced_change(name, f"shape {steps[-1].output_shape}", f"shape {output.shape}")
    if source is None:
        source = output
        for step in reversed(steps):
            source = source.before(step)
    return Spatial(name, "", source, tuple(steps))


def untraced_change(name: str, expected: str, found: str) -> TraceError:
    return TraceError(
        f"{name} gave {expected}, but what follows it has {found}. Either a step changed the grid without leaving an "
        "entry (use monai_inv's version of it), or this is a prediction on another grid (pass the network's input as "
        "`like`, with rescale=True if it covers the same field of view)."
    )


def _interpolation(extra: Fields) -> dict[str, Any]:
    return interpolation(extra.label("mode"), extra.text("padding_mode"), extra.flag("align_corners"))


def _crop(shape: Shape, extra: Fields, output: Grid) -> Reading:
    margins = extra.ints("cropped")
    steps = [Step.window(shape, margins[::2], [n - a - b for n, a, b in zip(shape, margins[::2], margins[1::2])])]
    if "pad_info" in extra:
        steps += _pad(steps[0].output_shape, extra.child("pad_info").child("extra_info"), output)[0]
    return steps, None


def _pad(shape: Shape, extra: Fields, output: Grid) -> Reading:
    channels, *margins = extra.array("padded", 2).astype(int).tolist()
    if any(channels):
        raise TraceError("cannot undo padding of the channel axis. Pad the channels outside the inverted pipeline.")
    margins += [[0, 0]] * (len(shape) - len(margins))
    padding = PAD_MODES.get(extra.text("mode"), "constant") if "mode" in extra else "constant"
    size = [n + before + after for n, (before, after) in zip(shape, margins)]
    return [Step.window(shape, [-before for before, _ in margins], size, padding=padding)], None


def _crop_then_pad(shape: Shape, extra: Fields, output: Grid) -> Reading:
    (crop,), _ = _crop(shape, extra.child("crop_info").child("extra_info"), output)
    return [crop, *_pad(crop.output_shape, extra.child("pad_info").child("extra_info"), output)[0]], None


def _axes(extra: Fields, ndim: int) -> list[int]:
    value = extra.raw("axes")
    if value is None:
        return list(range(ndim))
    is_sequence = isinstance(value, (list, tuple, range)) or (extra.batch_size == 1 and getattr(value, "ndim", 0) > 0)
    axes = extra.array("axes", int(is_sequence))
    return [int(axis) % ndim for axis in np.ravel(axes)]


def _flip(shape: Shape, extra: Fields, output: Grid) -> Reading:
    return [Step.flip(shape, _axes(extra, len(shape)))], None


def _quarter_turns(shape: Shape, extra: Fields, output: Grid) -> Reading:
    first, second = extra.ints("axes")
    return [Step.quarter_turns(shape, int(extra.number("k")), first, second)], None


def _resize(shape: Shape, extra: Fields, output: Grid) -> Reading:
    zoomed, framing = output.shape, []
    if "do_padcrop" in extra and extra.flag("do_padcrop"):
        zoomed = extra.child("padcrop").ints("orig_size")
        framing = _crop_then_pad(zoomed, extra.child("padcrop").child("extra_info"), output)[0]
    mode, corners = extra.label("mode"), extra.flag("align_corners")
    step = Step.resize(shape, zoomed, corners, mode=MODE_NAMES.get(mode, "linear"))
    source = output
    for recorded in (*reversed(framing), Step.resize(shape, zoomed, corners)):
        source = source.before(recorded)
    return [step, *framing], source


def _rotate(shape: Shape, extra: Fields, output: Grid) -> Reading:
    return [Step.affine(shape, output.shape, extra.array("rot_mat", 2), **_interpolation(extra))], None


def _affine(shape: Shape, extra: Fields, output: Grid) -> Reading:
    motion = matrices.resized(extra.array("affine", 2), len(shape) + 1)
    # MONAI's affine ignores `align_corners`, and takes RandAffine's previous draw when that does not fire.
    recorded = Step.affine(shape, output.shape, matrices.about_centres(motion, shape, output.shape))
    step = Step.identity(shape)
    if extra.flag("do_resampling"):
        matrix = matrices.about_centres(motion, shape, output.shape, extra.flag("align_corners"))
        step = Step.affine(shape, output.shape, matrix, **_interpolation(extra))
    return [step], output.before(recorded)


def _orientation(shape: Shape, extra: Fields, output: Grid) -> Reading:
    source = Grid(shape, extra.array("original_affine", 2))
    return [_reorientation(source, output)], source


@functools.lru_cache(maxsize=64)
def _reorientation(source: Grid, output: Grid) -> Step:
    shape = source.shape
    linear = np.linalg.lstsq(source.axes, matrices.resized(output.affine, len(source.affine))[:-1, : len(shape)])[0]
    order = np.abs(linear).argmax(axis=0).tolist()
    step = Step.permute(shape, order, [axis for column, axis in enumerate(order) if linear[axis, column] < 0])
    if step.output_shape == output.shape and not source.after(step).coincides_with(output):
        raise untraced_change("Orientation", "one affine", "another")
    return step


def _resample(shape: Shape, extra: Fields, output: Grid) -> Reading:
    source = Grid(shape, extra.array("src_affine", 2))
    step = _regridding(source, output, extra.flag("align_corners"))._replace(**_interpolation(extra))
    return [step], source if len(source.affine) == len(output.affine) else None


@functools.lru_cache(maxsize=64)
def _regridding(source: Grid, output: Grid, align_corners: bool) -> Step:
    shape, bare = source.shape, matrices.resized(output.affine, source.ndim + 1)
    step = Step.affine(shape, output.shape, regridding.between(source, Grid(output.shape, bare)))
    step = step._replace(keeps_view=step.covers_input())
    # An affine that was lost is the identity, and `recompute_affine=True` leaves the bare matrix of a resize.
    resize = Step.resize(shape, output.shape, align_corners).output_to_input
    if source.is_placed and not step.keeps_view and (not output.is_placed or np.allclose(bare, resize)):
        raise TraceError(
            "cannot undo MONAI's Spacing or SpatialResample: its entry needs the output's true affine, which was lost "
            "or overwritten (as by recompute_affine=True). Keep the MetaTensor as `like`, or use monai_inv.Spacing."
        )
    return step


def _normalization(name: str, shape: Shape, extra: Fields) -> Intensity:
    if extra.batch_size == 1 and any(torch.as_tensor(v).numel() > 1 for key in ("div", "sub") for v in extra.raw(key)):
        return Intensity(name, "", shape, (1.0,), (0.0,), undoable=False)
    scale, offset = (tuple(float(torch.as_tensor(v).ravel()[extra.item]) for v in extra.raw(k)) for k in ("div", "sub"))
    return Intensity(name, "", shape, scale, offset, extra.flag("nonzero"))


def _transposition(name: str, indices: Shape, output: Grid) -> Operation:
    """Its `orig_size` is the output's, and it leaves the affine alone."""
    axes = tuple(axis % len(indices) for axis in indices)
    if axes[0]:
        advice = "It moved the channel axis without recording its length. Use monai_inv.Transposed."
        return Foreign(name, "", output.shape, advice)
    order = [axis - 1 for axis in axes[1:]]
    shape = tuple(output.shape[position] for position in np.argsort(order))
    return Spatial(name, "", Grid(shape, output.affine), (Step.permute(shape, order),))


_READERS: dict[str, Callable[[Shape, Fields, Grid], Reading]] = {
    **dict.fromkeys(("Crop", "SpatialCrop", "CenterSpatialCrop", "CenterScaleCrop", "CropForeground"), _crop),
    **dict.fromkeys(("RandSpatialCrop", "RandScaleCrop"), _crop),
    **dict.fromkeys(("Pad", "SpatialPad", "BorderPad", "DivisiblePad"), _pad),
    **dict.fromkeys(("SpatialResample", "ResampleToMatch"), _resample),
    **dict.fromkeys(("Resize", "Zoom"), _resize),
    **dict.fromkeys(("Affine", "RandAffine"), _affine),
    "ResizeWithPadOrCrop": _crop_then_pad,
    "Orientation": _orientation,
    "Flip": _flip,
    "Rotate90": _quarter_turns,
    "Rotate": _rotate,
}
