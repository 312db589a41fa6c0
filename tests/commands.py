"""Running the command line in this process, on small files."""

import contextlib
import io
import json
import shlex
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np

from monai_inv.cli import main
from tests.images import AFFINES

SHAPE = (12, 14, 9)
PIPELINE = [
    {"_target_": "Orientation", "axcodes": "RAS"},
    {"_target_": "Spacing", "pixdim": [0.7, 0.9, 1.1]},
    {"_target_": "BorderPad", "spatial_border": [1, 2, 0, 3, 1, 0]},
]


class Finished(NamedTuple):
    code: int
    out: str
    err: str


def run(command):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main(shlex.split(command))
    return Finished(code, out.getvalue(), err.getvalue())


def succeed(command):
    finished = run(command)
    assert finished.code == 0, finished.err
    return finished.out


def fail(command, code=1):
    """The one line that `command` fails with."""
    finished = run(command)
    assert finished.code == code and finished.err.count("\n") == 1, finished
    return finished.err


def save(path, voxels=None, affine=AFFINES["LPS"], seed=0):
    voxels = np.random.default_rng(seed).random(SHAPE, dtype=np.float32) if voxels is None else voxels
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, affine), path)
    return voxels


def load(path):
    return np.asarray(nib.load(path).dataobj)


def blocks(shape=SHAPE):
    """A label map with no symmetry, and with values that an interpolation would blend into others."""
    return (np.tensordot([1, 2, 5][: len(shape)], np.indices(shape) // 4, 1) % 4 * 7).astype(np.uint8)


def configure(config=PIPELINE, path="pipeline.json"):
    Path(path).write_text(json.dumps(config))


def visible_files(folder):
    found = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in found if path.parts[0] != ".monai-inv")
