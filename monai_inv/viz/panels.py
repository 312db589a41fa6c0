"""Slices of a scan, side by side. A panel's data coordinates are voxel indices, and its aspect is true."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor

from monai_inv.errors import GeometryError, MonaiInvError, import_extra
from monai_inv.geometry import Grid
from monai_inv.io.metadata import loaded_shape
from monai_inv.tensors import affine_of, unwrap
from monai_inv.text import printable
from monai_inv.trace.table import axis_letters
from monai_inv.trace.trace import Trace, is_batch

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Each plane, by the directions that point right and up in it.
_PLANES = {"axial": "RA", "coronal": "RS", "sagittal": "AS"}
# Names come from users, so a dollar sign or an underscore in one is no markup.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


class Scan(NamedTuple):
    """Channel-first `voxels` on `grid`. `letters` are those of `axis_letters`, or None if the data has no anatomy."""

    voxels: np.ndarray
    grid: Grid
    letters: list[str] | None

    @classmethod
    def of(cls, image: Any, name: str) -> "Scan":
        voxels = unwrap(image, name).detach().cpu()
        meta = image.meta if isinstance(image, MetaTensor) else {}
        if is_batch(image) or voxels.ndim > 4:
            raise GeometryError(
                f"`{name}` must be one item, got a batch of shape {tuple(voxels.shape)}. Pass {name}[0]."
            )
        if voxels.ndim == 2 or loaded_shape(meta) == voxels.shape:
            voxels = voxels[None]  # it was loaded without a channel axis
        if voxels.ndim < 3 or voxels.is_complex() or not voxels.numel():
            raise GeometryError(
                f"`{name}` must hold real numbers as (channels, *spatial) with 2 or 3 spatial axes, got "
                f"{voxels.dtype} of shape {tuple(voxels.shape)}."
            )
        grid = Grid(voxels.shape[1:], affine_of(meta))
        has_anatomy = bool(meta) and (grid.ndim == 3 or _first_grid(image, grid).is_placed)
        array = (voxels.float() if voxels.dtype in (torch.bfloat16, torch.float16) else voxels).numpy()
        return cls(array, grid, axis_letters(grid, meta) if has_anatomy else None)

    def channel(self, index: int) -> np.ndarray:
        if not isinstance(index, (int, np.integer)) or not 0 <= index < len(self.voxels):
            raise MonaiInvError(f"`channel` must be an index from 0 to {len(self.voxels) - 1}, got {index!r}.")
        return self.voxels[index]


class Panel(NamedTuple):
    """The plane through voxel `at` in which axis `across` is horizontal and axis `up` is vertical."""

    axes: "Axes"
    across: int
    up: int
    at: tuple[int, ...]

    def cut(self, voxels: np.ndarray) -> np.ndarray:
        """The plane as (..., rows, columns), from voxels whose last axes are spatial."""
        plane = voxels[(..., *(slice(None) if axis in (self.across, self.up) else i for axis, i in enumerate(self.at)))]
        return plane.swapaxes(-1, -2) if self.across < self.up else plane

    def draw(self, plane: np.ndarray, **style: Any) -> Any:
        """Draw what `cut` gave, or colours for it, and leave the panel's limits and aspect as they are."""
        extent = (-0.5, plane.shape[1] - 0.5, -0.5, plane.shape[0] - 0.5)
        aspect = self.axes.get_aspect()
        return self.axes.imshow(plane, origin="lower", extent=extent, aspect=aspect, interpolation="nearest", **style)


def checked_voxel(at: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    try:
        voxel = tuple(round(float(index)) for index in at)
    except (TypeError, ValueError, OverflowError):
        voxel = ()
    if len(voxel) != len(shape) or not all(0 <= index < length for index, length in zip(voxel, shape)):
        raise MonaiInvError(f"`at` must be the {len(shape)} indices of a voxel inside the shape {shape}, got {at!r}.")
    return voxel


def draw_scan(
    scan: Scan, channel: int, at: tuple[int, ...], title: str | None, bounds: np.ndarray | None = None
) -> tuple["Figure", list[Panel]]:
    """A figure with the scan in grey. `bounds` holds the lowest and the highest coordinate to show along each axis."""
    import_extra("matplotlib", "plot")
    from monai_inv.viz.figure import Picture

    grid, voxels = scan.grid, scan.channel(channel)
    bounds = np.array([[0] * grid.ndim, grid.shape]) - 0.5 if bounds is None else bounds
    lengths = (bounds[1] - bounds[0]) * grid.spacing
    planes = _planes(scan)
    widths = [max(lengths[across], lengths.max() / 4) for _, across, _ in planes]
    height = max(lengths[up] for _, _, up in planes)
    inches = min(3.2 / height, 8.4 / sum(widths))  # for each mm, so that all panels have one scale
    size = (max(sum(widths) * inches + 0.5 * len(planes), 3.5), max(height * inches, 1.2) + 1.1)
    figure = Picture(figsize=size, dpi=90, layout="constrained")
    panels = []
    for axes, (name, across, up) in zip(figure.subplots(1, len(planes), width_ratios=widths, squeeze=False)[0], planes):
        axes.set(xlim=bounds[:, across], ylim=bounds[:, up], aspect=grid.spacing[up] / grid.spacing[across])
        axes.set(xticks=[], yticks=[], facecolor="black")
        place = [f"{'ijk'[axis]} = {at[axis]}" for axis in range(grid.ndim) if axis not in (across, up)]
        axes.set_title(", ".join(filter(None, [name, *place])), fontsize=10, pad=16 if scan.letters else 6)
        panels.append(Panel(axes, across, up, at))
        _orient(panels[-1], scan, name)
    low, high = _display_range([panel.cut(voxels) for panel in panels])
    for panel in panels:
        panel.draw(panel.cut(voxels).astype(np.float32), cmap="gray", vmin=low, vmax=high)
    remarks = [] if title is None else [printable(str(title))]
    remarks += [f"channel {channel} of {len(scan.voxels)}"] * (len(scan.voxels) > 1)
    if remarks:
        figure.set_figheight(size[1] + 0.25)
        figure.suptitle(", ".join(remarks), fontsize=11, **PLAIN_TEXT)
    return figure, panels


def _display_range(planes: Sequence[np.ndarray]) -> tuple[float, float]:
    """The range of the values, less a few outliers such as metal."""
    numbers = np.concatenate([plane[np.isfinite(plane)] for plane in planes]).astype(np.float64)
    for tail in (0.5, 0) if numbers.size else ():
        low, high = np.percentile(numbers, [tail, 100 - tail])
        if low < high:
            return float(low), float(high)
    return min(0.0, numbers.min(initial=0)), max(1.0, numbers.max(initial=0))


def add_legend(figure: "Figure", handles: list, names: Sequence[str], **options: Any) -> None:
    # Matplotlib leaves out names that start with an underscore, so the names go in afterwards.
    legend = figure.legend(handles, ["name"] * len(names), frameon=False, fontsize=9, **options)
    for text, name in zip(legend.get_texts(), names):
        text.set(text=name, **PLAIN_TEXT)


def _first_grid(image: MetaTensor, grid: Grid) -> Grid:
    """Resizing gives a photograph an affine, but no anatomical directions."""
    try:
        return Trace.of(image).source
    except MonaiInvError:  # a prediction may carry the trace of an image on another grid
        return grid


def _planes(scan: Scan) -> list[tuple[str, int, int]]:
    """The name of each plane, and the axes that run across and up it."""
    if scan.letters is None:
        return [("", 0, 1), ("", 0, 2), ("", 1, 2)] if scan.grid.ndim == 3 else [("", 0, 1)]
    axis_of = {letter: axis for axis, ends in enumerate(scan.letters) for letter in ends}
    return [(name, axis_of[ends[0]], axis_of[ends[1]]) for name, ends in _PLANES.items() if set(ends) <= set(axis_of)]


def _orient(panel: Panel, scan: Scan, plane: str) -> None:
    axes = panel.axes
    if scan.letters is None:
        axes.set(xlabel="ijk"[panel.across], ylabel="ijk"[panel.up])
        axes.yaxis.set_inverted(scan.grid.ndim == 2)  # a photograph's rows run down
        return
    sides: tuple = (
        (axes.xaxis, panel.across, [((0, 0.5), (-7, 0)), ((1, 0.5), (7, 0))]),
        (axes.yaxis, panel.up, [((0.5, 0), (0, -8)), ((0.5, 1), (0, 7))]),
    )
    for (screen_axis, axis, places), wanted in zip(sides, _PLANES[plane]):
        ends = scan.letters[axis]
        screen_axis.set_inverted(ends[1] != wanted)
        for letter, (side, offset) in zip(ends if ends[1] == wanted else ends[::-1], places):
            axes.annotate(letter, side, offset, "axes fraction", "offset points", ha="center", va="center", size=9)
