"""The rule for data that has an affine of its own: the same grid passes, another axis order is reordered."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_inv.errors import GeometryError
from monai_inv.geometry import Grid, Step
from monai_inv.resample.runs import apply_steps
from monai_inv.tensors import affine_of, unwrap
from monai_inv.trace import Trace
from monai_inv.trace.affines import has_affine
from monai_inv.trace.trace import is_spatial

# In the metadata of images that were stacked: the first one's affine, which says nothing about the others.
BORROWED_AFFINE_KEY = "borrowed_affine"


def find_reordering(actual: Grid, expected: Grid, rescale: bool, tolerance: float = 0.1) -> Step | None:
    """The flips and axis permutation that take `actual` to within `tolerance` voxels of `expected`, if there are any.

    With `rescale`, the two may cover their field of view at different resolutions.
    """
    row_count = min(len(actual.axes), len(expected.axes))
    directions = np.linalg.lstsq(actual.axes[:row_count], expected.axes[:row_count], rcond=None)[0]
    order = np.abs(directions).argmax(axis=0).tolist()
    if not len(set(order)) == actual.ndim == expected.ndim:
        return None
    step = Step.permute(actual.shape, order, [axis for own, axis in enumerate(order) if directions[axis, own] < 0])
    reordered = actual.after(step)
    is_close = reordered.distance_to(expected) <= tolerance * min(actual.spacing)
    return step if is_close and (rescale or reordered.shape == expected.shape) else None


def reorder_voxels(voxels: torch.Tensor, step: Step) -> torch.Tensor:
    return voxels if step.is_identity else apply_steps(voxels, (step,))


def align_prediction(data: Any, trace: Trace, rescale: bool) -> torch.Tensor:
    """The voxels of `data` in the axis order of `trace.grid`. An error if its affine puts it anywhere else."""
    voxels = unwrap(data)
    grid = _get_own_grid(data, voxels, trace.grid, trace.meta)
    if grid is None:
        return voxels
    entries = data.applied_operations
    # Two images without an affine still share coordinates if the trace of one continues that of the other.
    continues_trace = (
        len(entries) > len(trace) and any(map(is_spatial, entries[len(trace) :])) and _starts_alike(data, trace)
    )
    if not (continues_trace or has_affine(grid, data.meta, entries)):
        return voxels
    if step := find_reordering(grid, trace.grid, rescale):
        return reorder_voxels(voxels, step)
    if not (continues_trace or has_affine(trace.source, trace.meta)):
        return voxels
    raise create_grid_error(grid, trace, "ignore_affine=True", "rescale=True")


def align_to_source(data: Any, trace: Trace) -> torch.Tensor:
    """As `align_prediction`, for `trace.source`, and to half a voxel: annotations are often rounded that much."""
    voxels = unwrap(data)
    grid = _get_own_grid(data, voxels, trace.source, {})
    if grid is None or not has_affine(grid, data.meta, data.applied_operations):
        return voxels
    if step := find_reordering(grid, trace.source, rescale=False, tolerance=0.5):
        return reorder_voxels(voxels, step)
    if not has_affine(trace.source, trace.meta):
        return voxels
    raise GeometryError(
        f"`data` must be on the source grid, {trace.source}, got {grid}. Use ResampleToMatch first; or, if only its "
        "affine is wrong, pass ignore_affine=True."
    )


def _get_own_grid(data: Any, voxels: torch.Tensor, expected: Grid, meta: Mapping) -> Grid | None:
    """None where there is nothing to compare: no affine, the expected or an inherited one, or another rank."""
    affine = affine_of(data.meta) if isinstance(data, MetaTensor) else None
    if affine is None or affine.ndim != 2 or voxels.ndim != expected.ndim + 1 or not voxels.numel():
        return None
    if np.array_equal(affine, expected.affine) or np.array_equal(affine, affine_of(meta)):  # type: ignore[arg-type]
        return None
    borrowed = affine_of({"affine": data.meta.get(BORROWED_AFFINE_KEY)})
    if borrowed is not None and any(
        np.array_equal(affine, each) for each in borrowed.reshape(-1, *borrowed.shape[-2:])
    ):
        return None
    return Grid(voxels.shape[1:], affine)


def _starts_alike(data: MetaTensor, trace: Trace) -> bool:
    classes = [str(entry.get("class")) for entry in data.applied_operations[: len(trace)]]
    return bool(trace.operations) and classes == [operation.name for operation in trace]


def create_grid_error(actual: Grid, trace: Trace, ignore_option: str, rescale_option: str) -> GeometryError:
    """For a prediction on `actual`. The options are spelled as the caller's interface has them."""
    if trace.source.coincides_with(actual):
        problem = "it has the source's grid, not the preprocessed scan's, as after an earlier inverse"
    elif actual.shape != trace.grid.shape:
        problem = f"expected the preprocessed scan's grid, of shape {trace.grid.shape}, got {actual.shape}"
    else:
        expected, got = (grid.affine.round(4).tolist() for grid in (trace.grid, actual))
        problem = f"expected the preprocessed scan's affine, {expected}, got {got}"
    fix = f"If only its affine is wrong, pass {ignore_option}."
    if actual.shape != trace.grid.shape:
        fix = f"If it is the same field of view at another resolution, pass {rescale_option}. {fix}"
    return GeometryError(f"{problem}. Check that the trace is this prediction's. {fix}")
