"""A plan's stages as arrays of numbers."""

import functools
from collections.abc import Sequence

import numpy as np

from monai_inv.geometry.warps import inverse_knots
from monai_inv.resample.cpu import fields
from monai_inv.resample.cpu.taps import PADDING_CODES
from monai_inv.resample.plan import Deformation, Stage

# The columns of a stage's row. The first 12 are its matrix.
LOW, HIGH, PADDING, KIND, START, LAYOUT = 12, 15, 18, 19, 20, 21
LAYOUT_SIZE = 10

RIGID, KNOTS, FIELD, INVERSE_FIELD = range(4)


def pack(stages: Sequence[Stage]) -> tuple[np.ndarray, np.ndarray | None]:
    """A row for each stage, and the deformations' float32 tables end to end (None if there are none)."""
    rows: list[list[float]] = []
    tables: list[np.ndarray] = []
    for stage in stages:
        kind, start, layout = RIGID, sum(map(len, tables)), [0] * LAYOUT_SIZE
        if stage.deformation:
            kind, layout, table = deformation_table(stage.deformation)
            tables.append(table)
        matrix = stage.matrix.ravel().tolist()[:12]
        rows.append([*matrix, *stage.low, *stage.high, PADDING_CODES[stage.padding], kind, start, *layout])
    return np.array(rows), np.concatenate(tables) if len(tables) > 1 else tables[0] if tables else None


@functools.lru_cache(maxsize=2)  # an image and its label share one
def deformation_table(deformation: Deformation) -> tuple[int, list[int], np.ndarray]:
    """A deformation's kind, its layout and its table.

    Knots: the layout is the number of knots on each axis, and the table is each axis's x and then its y.
    Fields: the layout is the lattice's nodes and strides, the grid's shape, and where `nearest_folds` starts (0 for
    none). The table is four numbers for each node (its displacement, and 0), and then those folds' bits.
    """
    warp, shape, inverse = deformation
    missing = 3 - len(shape)
    if warp.kind == "axes":
        tables = [np.zeros(1)] * missing + warp.tables()
        knots = [inverse_knots(table) if inverse else (np.arange(len(table)), table) for table in tables]
        layout = [len(x) for x, _ in knots] + [0] * (LAYOUT_SIZE - 3)
        return KNOTS, layout, np.concatenate([part for pair in knots for part in pair]).astype(np.float32)
    displacements, strides = warp.lattice(shape)
    lattice = np.zeros((1,) * missing + displacements.shape[:-1] + (4,), np.float32)
    for axis in range(len(shape)):
        lattice[..., missing + axis] = displacements[..., axis]
    layout = [*lattice.shape[:3], *(1,) * missing, *strides, *(1,) * missing, *shape, 0]
    table = lattice.ravel()
    if inverse and (folds := fields.nearest_folds(table, layout)) is not None:
        layout[-1] = len(table)
        table = np.concatenate([table, folds])
    return INVERSE_FIELD if inverse else FIELD, layout, table
