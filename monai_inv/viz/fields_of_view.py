"""`plot_trace`: the source, and what each step of a trace kept of it."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from monai_inv.errors import GeometryError, MonaiInvError, import_extra
from monai_inv.geometry import Grid, Step, matrices
from monai_inv.inversion import invert
from monai_inv.resample.points import follow, move_points, spread_voxels
from monai_inv.tensors import unwrap, wrap
from monai_inv.text import by, printable
from monai_inv.trace import Trace
from monai_inv.trace.operations import Spatial
from monai_inv.transforms.files import LoadImage
from monai_inv.viz.panels import Panel, Scan, add_legend, checked_voxel, draw_scan

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = ("#00b4ff", "#ff9500", "#2ecc40", "#ff4fd8", "#e6c800", "#a78bfa", "#ff5247")
_DASHES = ("solid", "dashed", "dashdot", "dotted")
_PLANE_SAMPLES = 240


class _View(NamedTuple):
    """The field of view after `steps`, which is that of each of the transforms in `names`."""

    names: list[str]
    steps: tuple[Step, ...]
    shape: tuple[int, ...]

    def corners(self) -> np.ndarray:
        """On the source grid."""
        corners = matrices.corners([-0.5] * len(self.shape), np.array(self.shape) - 0.5)
        return move_points(corners, self.steps, to_input=True)

    def depth(self, points: np.ndarray) -> np.ndarray:
        """How far inside the view `points` of the source are, in its voxels; negative outside."""
        moved, half = move_points(points, self.steps, to_input=False), np.array(self.shape) / 2
        depth = (half - np.abs(moved + 0.5 - half)).min(axis=1)
        if len(self.shape) < points.shape[1]:  # an axis was dropped, so the view is one voxel thick
            depth = np.minimum(depth, 0.5 - np.abs(move_points(moved, self.steps, to_input=True) - points).max(axis=1))
        return depth


def plot_trace(
    image: Any, source: Any = None, *, at: Sequence[float] | None = None, channel: int = 0, title: str | None = None
) -> "Figure":
    """The source of `image`, with the field of view of each step drawn on it. What is out of view is tinted red.

    Args:
        image: a transformed MetaTensor, or its `Trace`.
        source: the image before the transforms. By default the file that it was loaded from; without that, `image`
            is inverted, which leaves blank what it does not show.
        at: the voxel of the source that the slices pass through. By default the middle of what is still in view.
        channel: the channel to show.
        title: plain text for the top of the figure.

    Returns:
        A Matplotlib figure, as from `plot`.
    """
    trace = Trace.of(image)
    steps, views = trace.steps, _views(trace)
    scan = _source_scan(image, source, trace)
    if at is None:
        voxels = spread_voxels(trace.source.shape)
        kept = voxels[np.isfinite(follow(voxels.astype(np.float64), steps)[:, 0])]
        centre = move_points((np.array([trace.grid.shape]) - 1) / 2, steps, to_input=True)[0]
        at = np.clip(np.median(kept, axis=0) if len(kept) else centre, 0, np.array(trace.source.shape) - 1).tolist()
    corners = np.concatenate([view.corners() for view in views])
    margin = 0.02 * (np.ptp(corners, axis=0) * trace.source.spacing).max() / np.array(trace.source.spacing)
    bounds = np.array([corners.min(axis=0) - margin, corners.max(axis=0) + margin])
    figure, panels = draw_scan(scan, channel, checked_voxel(at, trace.source.shape), title, bounds)
    styles = [(_COLOURS[i % len(_COLOURS)], _DASHES[i % len(_DASHES)]) for i in range(len(views))]
    for panel in panels:
        _tint_lost(panel, trace.source, steps)
        across, up = np.linspace(bounds[0], bounds[1], _PLANE_SAMPLES).T[[panel.across, panel.up]]
        points = _plane_points(panel, across, up)
        for view, (colour, dashes) in zip(views, styles):
            depth = view.depth(points).reshape(len(up), len(across))
            if (depth > 0).any() and (depth < 0).any():
                panel.axes.contour(across, up, depth, [0], colors=colour, linestyles=dashes, linewidths=1.5)
    line = import_extra("matplotlib.lines", "plot").Line2D
    handles = [line([], [], color=colour, linestyle=dashes) for colour, dashes in styles]
    names = [textwrap.fill(printable(f"{', '.join(view.names)}: {by(view.shape)}"), 55) for view in views]
    columns = 2 if len(panels) > 1 else 1
    figure.set_figheight(figure.get_figheight() + 0.22 * sum(name.count("\n") + 1 for name in names) / columns)
    add_legend(figure, handles, names, loc="outside lower center", ncols=columns)
    return figure


def _views(trace: Trace) -> list[_View]:
    """Consecutive transforms that keep the field of view, as flips and new spacings do, share one."""
    views = [_View(["source"], (), trace.source.shape)]
    for operation in trace:
        if isinstance(operation, Spatial):
            view = _View([operation.name], views[-1].steps + operation.steps, operation.steps[-1].output_shape)
            if all(map(_keeps_outline, operation.steps)):
                view.names[:0] = views.pop().names
            views.append(view)
    return views


def _keeps_outline(step: Step) -> bool:
    if step.index_map is None:
        return step.keeps_view and not step.warp and np.count_nonzero(step.output_to_input, axis=1).max() <= 2
    ends = matrices.corners([0] * len(step.output_shape), np.array(step.output_shape) - 1)
    reached = move_points(ends, [step], to_input=True)
    return bool((reached.min(axis=0) == 0).all() and (reached.max(axis=0) + 1 == step.input_shape).all())


def _source_scan(image: Any, source: Any, trace: Trace) -> Scan:
    if source is not None:
        scan = Scan.of(source, "source")
        if not scan.grid.overlays(trace.source):
            raise GeometryError(
                f"`source` must be on the grid where the trace began, {trace.source}, got {scan.grid}. "
                "Pass the image as it was before the transforms."
            )
        voxels = torch.from_numpy(scan.voxels)
    elif (loaded := _loaded_again(trace)) is not None:
        voxels = loaded
    elif isinstance(image, Trace):
        voxels = torch.zeros(()).expand(1, *trace.source.shape)
    else:
        voxels = unwrap(image).detach().float()
        voxels = unwrap(invert(voxels, like=trace, fill=np.nan))
    return Scan.of(wrap(voxels, trace.source.affine, {"space": trace.meta.get("space", "RAS")}), "image")


def _loaded_again(trace: Trace) -> torch.Tensor | None:
    if "filename_or_obj" not in trace.meta:
        return None
    try:
        image = LoadImage(ensure_channel_first=True)(trace.meta["filename_or_obj"])
        return unwrap(image) if Trace.of(image).grid.overlays(trace.source) else None
    except MonaiInvError:  # the file has gone, or needs a reader of its own
        return None


def _plane_points(panel: Panel, across: np.ndarray, up: np.ndarray) -> np.ndarray:
    points = np.tile(np.array(panel.at, dtype=np.float64), (len(up), len(across), 1))
    points[..., panel.across], points[..., panel.up] = across, up[:, None]
    return points.reshape(-1, len(panel.at))


def _tint_lost(panel: Panel, source: Grid, steps: Sequence[Step]) -> None:
    across, up = np.arange(source.shape[panel.across]), np.arange(source.shape[panel.up])
    lost = np.isnan(follow(_plane_points(panel, across, up), steps)[:, 0]).reshape(len(up), len(across), 1)
    panel.draw(lost * np.array([0.75, 0.1, 0.1, 0.3]))
