"""Running a plan on CPU tensors: allocate the output, choose the kernel, fill what it leaves."""

import math

import numpy as np
import torch

from monai_inv.resample.cpu import oblique, tiles
from monai_inv.resample.cpu.copying import copy
from monai_inv.resample.cpu.elements import BITS, allocate, flat
from monai_inv.resample.cpu.labelling import choose_labels
from monai_inv.resample.cpu.layout import Layout, lay_out
from monai_inv.resample.cpu.separable import interpolate
from monai_inv.resample.cpu.tallying import Ledgers
from monai_inv.resample.plan import Output, Plan
from monai_inv.resample.tally import Tally

# From this size on, memory comes straight from the system, and so is zeroed at no cost.
_FRESH_BYTES = 2**25


def execute(plan: Plan, voxels: torch.Tensor, output: Output) -> torch.Tensor:
    channels, picks = voxels.shape[0], plan.picks(voxels.dtype, output)
    moves_bits = picks and plan.mode == "nearest"
    dtype = np.float64 if voxels.dtype == torch.float64 and output.dtype != torch.float32 else np.float32
    reduction = tiles.ARGMAX if output.argmax else tiles.VALUES if output.threshold is None else tiles.THRESHOLD
    how = (channels, reduction, dtype(output.threshold or 0))
    shape = (1 if output.argmax else channels, *plan.shape)
    source, strides = _source(plan, voxels, moves_bits)

    # How much of a label's cell lies outside the image is a product over the axes, which their tables do not hold.
    if not plan.is_empty and (plan.view_axes is None or (plan.mode == "label" and plan.edge == "zeros")):
        result = allocate(shape, output.dtype)
        out = flat(result, moves_bits)
        if output.fill is not None:
            fill = flat(output.fill, moves_bits) if picks else output.fill.double().numpy().astype(dtype)
        else:  # NaN passes no threshold
            fill = np.full(channels, np.nan if reduction == tiles.THRESHOLD else 0, out.dtype if picks else dtype)
        oblique.resample(plan, source, strides, (out, *_whole(plan), *how), fill, picks)
        return result

    layout = lay_out(plan, strides, dtype)
    has_margins = layout is None or math.prod(layout.shape) < math.prod(plan.shape)
    zeroed = has_margins and output.fill is None and math.prod(shape) * output.dtype.itemsize >= _FRESH_BYTES
    result = allocate(shape, output.dtype, zeroed)
    out = flat(result, moves_bits)
    bits = out if moves_bits else out.view(BITS[out.itemsize])
    fill = np.zeros(shape[0], bits.dtype) if output.fill is None else flat(output.fill, as_bits=True)
    if layout is not None:
        margins = (bits, fill[:0] if zeroed else fill, *layout.margins)
        run = copy if moves_bits else choose_labels if picks else interpolate
        run(layout, source, (out, *layout.place, *how), margins)
    if layout.has_holes if layout else not zeroed:
        _fill_holes(bits.reshape(shape), layout, fill)
    return result


def accumulate(
    plan: Plan, scores: torch.Tensor, tally: Tally, order: tuple[int, ...], volumes: torch.Tensor | None
) -> None:
    if plan.is_empty:
        return
    (source, strides), mean = _source(plan, scores, False), flat(tally.mean)
    ledgers = Ledgers(tally, order, volumes is not None)
    # Whatever interpolates goes the oblique way, whose steps from corner to corner keep a constant exactly.
    layout = lay_out(plan, strides, np.float32) if plan.mode == "nearest" and plan.view_axes is not None else None
    if layout is not None and not layout.has_holes:
        no_fill = np.empty(0, np.uint32)
        margins = (no_fill, no_fill, *layout.margins)
        interpolate(layout, source, (mean, *layout.place, *ledgers.how), margins, ledgers)
    else:
        sink, fill = (mean, *_whole(plan), *ledgers.how), np.zeros(len(scores), np.float32)
        oblique.resample(plan, source, strides, sink, fill, False, ledgers)
    if volumes is not None:
        volumes += torch.from_numpy(np.sum(ledgers.volumes, axis=0))


def _source(plan: Plan, voxels: torch.Tensor, as_bits: bool) -> tuple[tuple, tuple[int, ...]]:
    """The elements, the offset of the view's first and the channel stride; and the view's strides."""
    strides = voxels.stride()
    start, view_strides = plan.strided(strides[1:])
    return (flat(voxels, as_bits), start, strides[0]), view_strides


def _whole(plan: Plan) -> tuple:
    """As `Layout.place`, for the whole output."""
    return 0, math.prod(plan.shape), (plan.shape[1] * plan.shape[2], plan.shape[2], 1)


def _fill_holes(bits: np.ndarray, layout: Layout | None, fill: np.ndarray) -> None:
    """What no tile's margins cover: unseen planes between seen ones, or everything."""
    for axis, indices in enumerate(layout.holes if layout else [slice(None)]):
        if indices is not None:
            bits[:, *[slice(None)] * axis, indices] = fill.reshape(-1, 1, 1, 1)
