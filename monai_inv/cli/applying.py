"""The cases of `monai-inv apply`."""

import functools
import os
import zlib
from pathlib import Path

import numpy as np
from monai.data import MetaTensor

from monai_inv.audit.items import voxels_of
from monai_inv.audit.labels import is_whole
from monai_inv.cli.pipeline import Pipeline, complete_trace
from monai_inv.cli.results import Case
from monai_inv.errors import GeometryError, MissingFileError, MonaiInvError
from monai_inv.geometry import Grid, Step
from monai_inv.inversion import replay
from monai_inv.io.header import HEADER_KEY
from monai_inv.io.writing import gzipped_nifti
from monai_inv.trace import Trace
from monai_inv.trace.operations import Spatial
from monai_inv.transforms.files import LoadImage

TRACE_SUFFIX = ".trace.json"


def apply_cases(pipeline: Pipeline, scans: dict[str, Path], labels: dict[str, Path] | None, seed: int) -> list[Case]:
    """A case for each scan. If there are `labels`, each scan needs the one of its name."""

    def make(name: str, label: Path | None) -> list[bytes | memoryview]:
        if labels is not None and label is None:
            raise MissingFileError(f"--label holds no file named {name!r}. Name each label as its scan.")
        # Seeded by name, so that a draw depends on neither the order of the cases nor the number of workers.
        image, label_image = pipeline(scans[name], label, zlib.crc32(os.fsencode(f"{seed} {name}")))
        trace = complete_trace(image)
        contents: list[bytes | memoryview] = [_nifti(image, dtype=None), trace.to_json().encode() + b"\n"]
        if label is not None and label_image is not None:
            _check_label(label, label_image, trace.grid, pipeline)
            contents.append(_nifti(label_image, dtype="auto"))
        return contents

    cases = []
    for name, scan in scans.items():
        label = (labels or {}).get(name)
        outputs = [f"{name}.nii.gz", name + TRACE_SUFFIX, *([] if labels is None else [f"labels/{name}.nii.gz"])]
        inputs = [scan, label] if label else [scan]
        cases.append(Case(name, inputs, outputs, functools.partial(make, name, label)))
    return cases


def _check_label(path: Path, label: MetaTensor, scan_grid: Grid, pipeline: Pipeline) -> None:
    trace = complete_trace(label)
    if not scan_grid.coincides_with(trace.grid):
        raise GeometryError(
            f"its label, {path}, ends on {trace.grid}, not on {scan_grid}. Check that the two files belong together, "
            "and that each spatial transform has both keys."
        )
    blending = (each.name for each in trace if isinstance(each, Spatial) and _blends_values(each.steps[0]))
    if (name := next(blending, None)) and _is_blended(path, label, trace, pipeline.may_encode_label(before=name)):
        raise MonaiInvError(
            f"the pipeline interpolates its label, {path}, which makes values that are no class. "
            "Give the label's key the mode nearest, as in mode: [bilinear, nearest]."
        )


def _blends_values(step: Step) -> bool:
    return step.mode not in ("nearest", "label", "spline0") and not step.index_map


def _is_blended(path: Path, label: MetaTensor, trace: Trace, may_be_encoded: bool) -> bool:
    """Whether class ids were interpolated, also where a later cast has made the values integers again."""
    source, result = voxels_of(LoadImage(dtype=None, ensure_channel_first=True)(path)), voxels_of(label)
    if not is_whole(source) or (may_be_encoded and len(result) > 1):
        return False
    is_mask = len(np.unique(source)) <= 2
    if not is_whole(result):
        return not is_mask  # a blended mask is a soft mask, which may be meant
    source = source.reshape(-1, *trace.source.shape).astype(np.float32)
    blended = voxels_of(replay(source, trace, mode="recorded"))
    if is_whole(blended):
        return False
    # A mask may be rounded, but a cast truncates, and so erodes it.
    is_truncated, is_rounded = (np.array_equal(result, cast(blended)) for cast in (np.trunc, np.rint))
    return is_truncated and not is_rounded if is_mask else is_truncated or is_rounded or not may_be_encoded


def _nifti(image: MetaTensor, dtype: str | None) -> memoryview:
    return gzipped_nifti(image, image.affine, image.meta.get(HEADER_KEY), dtype)
