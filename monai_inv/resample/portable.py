"""The torch executor: any device, any dtype, and autograd. It works in slabs, so that its memory stays bounded."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch

from monai_inv.resample.cpu.tables import axis_tables
from monai_inv.resample.cpu.taps import TOLERANCE
from monai_inv.resample.plan import Output, Plan
from monai_inv.resample.portable_taps import AxisTaps, compute_taps

SLAB_ELEMENTS = 2**21

# torch can index few unsigned types, so their bits travel as signed ones.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def execute(plan: Plan, voxels: torch.Tensor, output: Output) -> torch.Tensor:
    picks = plan.picks(voxels.dtype, output)
    if picks and voxels.dtype in _SIGNED:
        signed = _SIGNED[voxels.dtype]
        fill = None if output.fill is None else output.fill.view(signed)
        return execute(plan, voxels.view(signed), Output(signed, fill)).view(output.dtype)
    if voxels.dtype in _SIGNED:
        voxels = voxels.float()
    voxels = voxels.detach() if output.reduces else voxels
    wide = voxels.dtype == torch.float64 and output.dtype != torch.float32
    working = voxels.dtype if picks else torch.float64 if wide else torch.float32
    shape = (1 if output.argmax else len(voxels), *plan.shape)
    fill = torch.zeros(shape[0], dtype=output.dtype) if output.fill is None else output.fill
    fill = fill.to(voxels.device).view(-1, 1, 1, 1)
    if plan.is_empty:
        return fill.expand(shape).clone()

    def slab(first: tuple[int, ...], size: tuple[int, ...]) -> torch.Tensor:
        sample = _by_axis if plan.view_axes is not None and plan.mode != "label" else _by_voxel
        values, seen = sample(plan, voxels, first, size, working)
        if output.argmax:
            values = values.max(dim=0, keepdim=True).indices
        elif output.threshold is not None:
            values = values >= output.threshold
        return torch.where(seen.to(voxels.device), values.to(output.dtype), fill)

    slabs = list(_slabs(plan, len(voxels)))
    if voxels.requires_grad:
        # Slabs follow each other in memory. Written into one tensor, each would copy the whole gradient.
        return torch.cat([slab(*box).flatten(1) for box in slabs], dim=1).view(shape)
    result = torch.empty(shape, dtype=output.dtype, device=voxels.device)
    for first, size in slabs:
        result[(slice(None), *(slice(start, start + n) for start, n in zip(first, size)))] = slab(first, size)
    return result


def _slabs(plan: Plan, channels: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Boxes of whole planes, or of whole rows of one plane, in C order."""
    shrinkage = max(1.0, math.prod(axis.length for axis in plan.view) / math.prod(plan.shape))
    per_voxel = channels * shrinkage if plan.view_axes is not None and plan.mode != "label" else 8 * channels
    rows = max(1, int(SLAB_ELEMENTS / per_voxel / plan.shape[2]))
    size = (max(1, rows // plan.shape[1]), min(rows, plan.shape[1]), plan.shape[2])
    for first in itertools.product(*map(range, (0, 0, 0), plan.shape, size)):
        yield first, tuple(min(n, length - start) for n, length, start in zip(size, plan.shape, first))


def _by_axis(
    plan: Plan, voxels: torch.Tensor, first: tuple[int, ...], size: tuple[int, ...], working: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    table = axis_tables(plan, np.float64 if working == torch.float64 else np.float32)
    views = [plan.view[axis] for axis in plan.view_axes or ()]
    values = voxels.permute(0, *(view.axis + 1 for view in views))
    seen = torch.ones((), dtype=torch.bool)
    for axis, view in enumerate(views):
        indices, weights, counts = (part[axis, first[axis] : first[axis] + size[axis]] for part in table)
        along = [-1 if other == axis else 1 for other in range(3)]
        seen = seen & torch.from_numpy(counts > 0).view(along)
        positions = torch.from_numpy(view.start + view.direction * indices).to(voxels.device)
        terms = (values.index_select(axis + 1, positions[:, tap]).to(working) for tap in range(max(counts.max(), 1)))
        if plan.mode == "nearest" and not any(plan.blur):
            values = next(terms)
        else:
            shares = torch.from_numpy(weights).to(voxels.device)
            values = _weighted_sum((term, shares[:, tap].view(along)) for tap, term in enumerate(terms))
    return values, seen


def _by_voxel(
    plan: Plan, voxels: torch.Tensor, first: tuple[int, ...], size: tuple[int, ...], working: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    taps = compute_taps(plan, first, size, torch.float64 if working == torch.float64 else torch.float32, voxels.device)
    terms = ((values.to(working), weights) for values, weights in _gather_taps(plan, voxels, taps))
    seen = torch.stack([(each.weights != 0).any(dim=0) for each in taps]).all(dim=0)
    if plan.mode == "nearest":
        values = next(terms)[0]
    elif plan.mode == "label":
        values = _heaviest_label(list(terms))
        seen &= torch.stack([each.weights.sum(dim=0) for each in taps]).prod(dim=0) >= 0.5
    else:
        values = _weighted_sum(terms)
    return values.reshape(-1, *size), seen.view(size)


def _gather_taps(plan: Plan, voxels: torch.Tensor, taps: list[AxisTaps]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The values (channels, voxels) and the weights of each combination of one tap from each axis."""
    source = voxels.permute(0, *(view.axis + 1 for view in plan.view))
    axes = [zip(view.start + view.direction * each.indices, each.weights) for view, each in zip(plan.view, taps)]
    for (i, weights0), (j, weights1), (k, weights2) in itertools.product(*axes):
        yield source[:, i, j, k], weights0 * weights1 * weights2


def _weighted_sum(terms: Iterator[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
    """Values of weight 0 do not count, even if they are NaN."""
    total = None
    for values, weights in terms:
        values = torch.where(weights != 0, values, 0)
        total = values * weights if total is None else torch.addcmul(total, values, weights)
    assert total is not None
    return total


def _heaviest_label(corners: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
    winner, most = corners[0][0], torch.tensor(-1.0)
    for label, _ in corners:
        total = torch.stack([(other == label) * weights for other, weights in corners]).sum(dim=0)
        wins = (total > most + TOLERANCE) | ((total >= most - TOLERANCE) & (label < winner))
        winner, most = torch.where(wins, label, winner), torch.where(wins, total, most)
    return winner
