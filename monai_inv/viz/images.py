"""`plot`: an image, with labels, probabilities or a heat map over it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from monai.data import MetaTensor

from monai_inv.errors import GeometryError, import_extra
from monai_inv.io.casting import is_whole
from monai_inv.tensors import affine_of, unwrap, wrap
from monai_inv.viz.panels import Panel, Scan, add_legend, checked_voxel, draw_scan

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OPACITY = 0.55
_LEGEND_ROWS = 12


def plot(
    image: Any, overlay: Any = None, *, at: Sequence[float] | None = None, channel: int = 0, title: str | None = None
) -> "Figure":
    """Three orthogonal slices of `image` (one if it is 2D), with true aspect and anatomical letters.

    Args:
        image: one channel-first MetaTensor, tensor or array.
        overlay: on the same grid. Whole numbers are drawn as labels; channels of class probabilities or logits as the
            likeliest class, fainter where it is less sure; anything else, such as uncertainty, as a heat map.
        at: the voxel that the slices pass through. By default the centre, or the slices with the most overlay.
        channel: the channel of `image` to show.
        title: plain text for the top of the figure.

    Returns:
        A Matplotlib figure. A notebook shows it as a cell's value; elsewhere call `savefig` or `show`.
    """
    scan = Scan.of(image, "image")
    if overlay is None:
        centre = [length // 2 for length in scan.grid.shape]
        return draw_scan(scan, channel, checked_voxel(centre if at is None else at, scan.grid.shape), title)[0]
    voxels = _on_grid(overlay, scan)
    labels, strength = _interpreted(voxels)
    weights = np.abs(np.where(np.isfinite(strength), strength, 0)) if labels is None else labels != 0
    voxel = checked_voxel(_fullest_slices(weights) if at is None else at, scan.grid.shape)
    figure, panels = draw_scan(scan, channel, voxel, title)
    if labels is None:
        _draw_heat(figure, panels, strength, "highest of the channels" if len(voxels) > 1 else "")
    else:
        _draw_labels(figure, panels, labels, strength)
    return figure


def _on_grid(overlay: Any, scan: Scan) -> np.ndarray:
    voxels = unwrap(overlay, "overlay")
    if voxels.shape == scan.grid.shape:
        overlay = wrap(voxels[None], affine_of(overlay.meta) if isinstance(overlay, MetaTensor) else None, {})
    own = Scan.of(overlay, "overlay")
    grid, expected = own.grid, scan.grid
    if not grid.overlays(expected):
        raise GeometryError(
            f"`overlay` must be on the grid of `image`, {expected}, got {grid}. Bring it there first, with invert, "
            "replay or ResampleToMatch."
        )
    return own.voxels


def _interpreted(voxels: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
    """Labels, and how sure each is from 0 to 1; or None, and the values of a heat map."""
    sure = np.broadcast_to(np.float32(1), voxels.shape[1:])
    if len(voxels) == 1:
        are_labels = is_whole(voxels) and np.isfinite(voxels).all()
        return (voxels[0].astype(np.int64), sure) if are_labels else (None, voxels[0])
    highest, total = voxels.max(axis=0).astype(np.float32), voxels.sum(axis=0, dtype=np.float32)
    if voxels.min() < 0:
        return voxels.argmax(axis=0), np.reciprocal(sum(np.exp(logits - highest) for logits in voxels))
    is_unseen = total == 0  # as after an inverse
    if (is_unseen | (np.abs(total - 1) < 0.02)).all() and (voxels[0].any() or is_unseen.all()):
        return voxels.argmax(axis=0), highest
    return None, highest


def _fullest_slices(weights: np.ndarray) -> list[int]:
    """Along each axis, the slice with the most weight; among equals, the one nearest the centre."""
    slices = []
    for axis, length in enumerate(weights.shape):
        totals = np.moveaxis(weights, axis, 0).sum(axis=tuple(range(1, weights.ndim)))
        fullest = np.flatnonzero(totals == totals.max())
        slices.append(int(fullest[np.abs(fullest - length // 2).argmin()]))
    return slices


def _draw_labels(figure: "Figure", panels: list[Panel], labels: np.ndarray, sureness: np.ndarray) -> None:
    colormaps = import_extra("matplotlib", "plot").colormaps
    colours = np.array(colormaps["tab20"].colors)
    colours = np.concatenate([colours[::2], colours[1::2]])
    colours = colours[np.ptp(colours, axis=1) > 0]  # grey would vanish on the scan

    def colour(label: Any) -> np.ndarray:
        return colours[(label - 1) % len(colours)]

    for panel in panels:
        plane = panel.cut(labels)
        panel.draw(np.dstack([colour(plane), _OPACITY * (plane != 0) * np.clip(panel.cut(sureness), 0, 1)]))
    shown = np.setdiff1d(np.concatenate([panel.cut(labels).ravel() for panel in panels]), [0])
    if 0 < len(shown) <= len(colours):
        patches = [import_extra("matplotlib.patches", "plot").Patch(color=colour(label)) for label in shown]
        columns = 1 + len(shown) // _LEGEND_ROWS
        figure.set_figwidth(figure.get_figwidth() + 0.6 * columns)
        add_legend(figure, patches, list(map(str, shown)), loc="outside right center", ncols=columns, handlelength=1)


def _draw_heat(figure: "Figure", panels: list[Panel], heat: np.ndarray, caption: str) -> None:
    shown = np.concatenate([panel.cut(heat).ravel() for panel in panels]).astype(np.float32)
    shown = shown[np.isfinite(shown) & (shown != 0)]
    reach = float(np.percentile(np.abs(shown), 99.5)) if shown.size else 1.0  # a few outliers would hide the rest
    is_signed = shown.min(initial=0) < -reach / 100
    style = {"cmap": "coolwarm", "vmin": -reach} if is_signed else {"cmap": "plasma", "vmin": 0}
    for panel in panels:
        plane = panel.cut(heat).astype(np.float32)
        opacity = np.clip(2 * np.abs(np.nan_to_num(plane, posinf=0, neginf=0)) / reach, 0, 0.85)
        drawn = panel.draw(plane, alpha=opacity, vmax=reach, **style)
    scale = import_extra("matplotlib.cm", "plot").ScalarMappable(drawn.norm, drawn.cmap)
    figure.set_figwidth(figure.get_figwidth() + 0.8)
    ends = "both" if is_signed else "max"
    figure.colorbar(scale, ax=[panel.axes for panel in panels], label=caption, shrink=0.8, pad=0.02, extend=ends)
