"""A trace as a table, for terminals and for notebooks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import nibabel
import numpy as np

from monai_inv.geometry import Grid
from monai_inv.resample.points import follow, spread_voxels
from monai_inv.text import Table, by, percent
from monai_inv.trace.operations import Foreign, Intensity, Layout, Operation, Spatial

# For each world axis, the letters of its negative and its positive end.
_LETTERS = {"RAS": ("LR", "PA", "IS"), "LPS": ("RL", "AP", "IS")}


def axis_letters(grid: Grid, meta: Mapping[str, Any]) -> list[str]:
    """For each axis of `grid`, the nearest anatomical letters of its first and its last voxel, such as "LR"."""
    letters = _LETTERS.get(str(meta.get("space")), _LETTERS["RAS"])
    directions = nibabel.io_orientation(np.pad(grid.axes[:3], ((0, 1), (0, 1))))
    return ["??" if np.isnan(world) else letters[int(world)][:: int(sign)] for world, sign in directions]


def trace_table(operations: Sequence[Operation], source: Grid, meta: Mapping[str, Any]) -> Table:
    header = ("step", "shape", "spacing", "orientation", "mode", "in view")
    return Table(header, [("source", *_grid_cells(source, meta), "", "100%"), *_rows(operations, source, meta)])


def _rows(operations: Sequence[Operation], source: Grid, meta: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    cells = _grid_cells(source, meta)
    points: np.ndarray | None = spread_voxels(source.shape).astype(np.float64)
    for operation in operations:
        if isinstance(operation, Spatial):
            cells = _grid_cells(operation.output(), meta)
            points = None if points is None else follow(points, operation.steps)
        elif isinstance(operation, (Layout, Foreign)):
            cells, points = ("?", "?", "?"), None
        share = "?" if points is None else percent(float(np.isfinite(points[:, 0]).mean()))
        yield (operation.name, *cells, _mode(operation), share)


def _grid_cells(grid: Grid, meta: Mapping[str, Any]) -> tuple[str, str, str]:
    return by(grid.shape), by(grid.spacing), "".join(ends[1] for ends in axis_letters(grid, meta))


def _mode(operation: Operation) -> str:
    if not isinstance(operation, Spatial):
        return {Intensity: "intensity", Layout: "channels moved", Foreign: "not on record"}.get(type(operation), "")
    first = operation.steps[0]
    if first.index_map is None:
        return f"{first.mode}, deformed" if first.warp and first.warp.values else first.mode
    return "no change" if all(step.is_identity for step in operation.steps) else "exact"
