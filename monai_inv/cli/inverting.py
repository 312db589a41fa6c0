"""The cases of `monai-inv invert`, and the test of whether a prediction's file lies on its trace's grid."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_inv.cli.applying import TRACE_SUFFIX
from monai_inv.cli.pipeline import require_ras
from monai_inv.cli.results import Case
from monai_inv.errors import GeometryError, MissingFileError
from monai_inv.geometry import Grid
from monai_inv.inversion import invert
from monai_inv.inversion.alignment import create_grid_error, find_reordering, reorder_voxels
from monai_inv.io.header import HEADER_KEY
from monai_inv.io.paths import naming
from monai_inv.io.writing import gzipped_nifti
from monai_inv.tensors import affine_of, unwrap
from monai_inv.trace import Trace, storage
from monai_inv.trace.affines import has_affine
from monai_inv.transforms.files import LoadImage

_OPTION_NAMES = ("--ignore-affine", "--rescale")
_ITK_IDENTITY = np.diag([-1.0, -1.0, 1.0, 1.0])  # ITK works in LPS


def read_trace(path: Path) -> Trace:
    with naming(path, "read"), path.open("rb") as file:
        return Trace.from_json(file.read(storage.MAX_CHARACTERS + 1))


def invert_cases(predictions: dict[str, Path], traces: Path, suffix: str, **options: Any) -> list[Case]:
    """A case for each prediction. `options` are those of `_inverted`."""

    def make(prediction: Path, trace: Path) -> list[memoryview]:
        if not trace.is_file():
            raise MissingFileError(
                f"there is no trace {trace}. Name the prediction as its scan, or pass --suffix or --root."
            )
        return [_inverted(prediction, read_trace(trace), **options)]

    cases = []
    for name, prediction in predictions.items():
        trace = traces / (name.removesuffix(suffix) + TRACE_SUFFIX) if traces.is_dir() else traces
        inputs = [prediction, trace] if trace.is_file() else [prediction]
        cases.append(Case(name, inputs, [f"{name}.nii.gz"], functools.partial(make, prediction, trace)))
    return cases


def _inverted(prediction: Path, trace: Trace, rescale: bool, ignore_affine: bool, **options: Any) -> memoryview:
    """`prediction` as a file on the source grid of `trace`, with its header. `options` are those of `invert`."""
    require_ras(trace)
    image = LoadImage(dtype=None, ensure_channel_first=True)(prediction)
    voxels = _with_axes_of(trace.grid, unwrap(image))
    found = Grid(voxels.shape[1:], affine_of(image.meta))
    if not ignore_affine:
        voxels = _align_file(voxels, found, trace, rescale, _is_blank(found, image.meta))
    if voxels.shape[1:] != trace.grid.shape and not rescale:
        raise create_grid_error(found, trace, *_OPTION_NAMES)
    result = invert(voxels, like=trace, rescale=rescale, **options)
    return gzipped_nifti(result, trace.source.affine, trace.meta.get(HEADER_KEY))


def _with_axes_of(grid: Grid, voxels: torch.Tensor) -> torch.Tensor:
    """Channel-first `voxels` with as many spatial axes as `grid`. Files add and drop trailing axes of size 1."""
    while voxels.ndim > grid.ndim + 1 and voxels.shape[-1] == 1:
        voxels = voxels[..., 0]
    if grid.ndim == 2 and voxels.shape[:-1] == (1, *grid.shape):  # the scores of a slice, along the third axis
        return voxels[0].movedim(-1, 0)
    if voxels.ndim > grid.ndim + 1:
        raise GeometryError(
            f"expected the shape {grid.shape} and at most one more axis, for classes; got {tuple(voxels.shape[1:])} "
            f"and {len(voxels)} channels. Check that the trace is this prediction's."
        )
    return voxels.reshape(*voxels.shape, *[1] * (grid.ndim + 1 - voxels.ndim))


def _align_file(voxels: torch.Tensor, grid: Grid, trace: Trace, rescale: bool, is_blank: bool) -> torch.Tensor:
    """As `align_prediction`; but a file cannot lack an affine, so a blank one stands for none."""
    step = find_reordering(grid, trace.grid, rescale)
    if step is None:
        if not is_blank or (trace.source.coincides_with(grid) and has_affine(trace.source, trace.meta)):
            raise create_grid_error(grid, trace, *_OPTION_NAMES)
        return voxels
    if is_blank and not step.is_identity:
        raise GeometryError(
            "its affine is blank, but also fits the trace's grid in another axis order. If its array is in the order "
            "of the preprocessed scan, pass --ignore-affine; otherwise reorder it so."
        )
    return reorder_voxels(voxels, step)


def _is_blank(found: Grid, meta: dict) -> bool:
    """Whether a file has what NumPy users, nibabel or ITK write for an array without a position."""
    has_no_form = meta.get("sform_code") == 0 == meta.get("qform_code") and set(found.spacing) == {1}
    return bool(has_no_form) or not found.is_placed or np.array_equal(found.affine, _ITK_IDENTITY)
