"""`Route`: the way from a view back to the grid that it was made from."""

from collections.abc import Hashable

import torch
from monai.data import MetaTensor

from monai_inv.errors import GeometryError, TraceError
from monai_inv.geometry import Grid, Step
from monai_inv.inversion.undoing import Options, undo
from monai_inv.resample.accumulate import accumulate
from monai_inv.resample.executor import seen_mask
from monai_inv.resample.planner import lifted, plan_inverse
from monai_inv.resample.runs import apply_steps
from monai_inv.resample.tally import Tally, add_values
from monai_inv.tensors import unwrap, wrap
from monai_inv.trace import Trace
from monai_inv.trace.operations import Layout
from monai_inv.trace.trace import entries_of
from monai_inv.transforms.foreign import is_opaque, leaves
from monai_inv.transforms.matching import find_run
from monai_inv.transforms.pipelines import side_values, undo_pipeline
from monai_inv.tta.drawing import View


class Route:
    """For predictions of `shape` (with channels) on the grid of `view.sample[key]`. It keeps no voxels.

    `steps` is None where geometry alone cannot undo the view, so that a transform's own `inverse` is called.
    """

    def __init__(self, view: View, key: Hashable, shape: tuple[int, ...], rescale: bool = False) -> None:
        image = view.sample[key]
        self.transform, self.key, self.shape = view.transform, key if view.keyed else None, shape
        self.trace = Trace.of(image)
        grid = self.trace.grid
        if shape[1:] != grid.shape and not (rescale and len(shape) == grid.ndim + 1):
            raise GeometryError(
                f"the model must give (batch, channels, {str(grid.shape)[1:]} for a view of that shape, or (batch, "
                f"classes), got (batch, {str(shape)[1:]}. Keep the channel axis; if the output covers the same field "
                "of view at another resolution, give TTA rescale=True."
            )
        self.steps: tuple[Step, ...] | None = None
        self._like = wrap(torch.zeros(()).expand(1, *grid.shape), grid.affine, image.meta, image.applied_operations)
        _, calls = find_run(view.transform, self.key, entries_of(image))
        self._sides = side_values(view.sample) if calls else {}
        if not calls and not any(isinstance(operation, Layout) for operation in self.trace):
            self.steps = (*self.trace.steps, Step.resize(grid.shape, shape[1:]))
            if any(map(is_opaque, leaves(view.transform))):
                _require_no_hidden_motion(view.data.get(key), image, self.trace)

    def back(self, scores: torch.Tensor, options: Options) -> MetaTensor:
        options = options._replace(rescale=True)
        if self.steps is not None:
            return wrap(undo(scores, self.trace, options), self.trace.source.affine, self.trace.meta)
        image = undo_pipeline(self.transform, self.key, scores, self._like, options, self._sides)
        if image.applied_operations:  # written by transforms that a function called
            trace = Trace.of(image)
            return wrap(undo(unwrap(image), trace, options), trace.source.affine, trace.meta)
        return image

    def seen(self, device: torch.device) -> torch.Tensor:
        """(1, *shape) bool, with the shape lifted to 3D: the voxels that the view shows."""
        if self.steps is not None:
            return seen_mask(plan_inverse(self.steps, "nearest"), device)
        # Where ones do not come back as ones, an inverse has padded, or has blended with padding.
        ones = unwrap(self.back(torch.ones(self.shape, device=device), Options("linear", fill=0)))
        seen = ((ones - 1).abs() < 1e-5).all(dim=0)
        if not seen.any():
            raise TraceError(
                f"cannot undo the view {self.trace}: the inverse of one of its transforms changes the values of a "
                "prediction. Give no inverse to a transform that only changes intensities."
            )
        return seen.view(1, *lifted(seen.shape))

    def add(self, scores: torch.Tensor, tally: Tally, order: tuple[int, ...], volumes: torch.Tensor | None) -> None:
        """Undo the view on `scores` and add them to `tally`; see `accumulate`."""
        if self.steps is None:
            values = unwrap(self.back(scores.float(), Options("linear")))[list(order)]
            add_values(tally, values.view(tally.mean.shape), self.seen(scores.device), volumes)
        else:
            mode = "linear" if any(step.index_map is None for step in self.steps) else "nearest"
            scores = scores.view(len(scores), *lifted(scores.shape[1:]))
            accumulate(plan_inverse(self.steps, mode), scores, tally, order, volumes)

    def require_source(self, grid: Grid) -> None:
        source = self.trace.source
        moved = self.steps is not None and source != grid and not grid.coincides_with(source)
        if source.shape != grid.shape or moved:
            raise TraceError(
                f"cannot undo the view: its trace leads back to {source}, not to {grid}, so a step changed the grid "
                "without leaving an entry. Use monai_inv's transform for that step, or subclass SpatialTransform."
            )


def _require_no_hidden_motion(original: object, image: MetaTensor, trace: Trace) -> None:
    """Catch a function such as `torch.flip`: the view has the values that its trace implies, but in other places."""
    if not isinstance(original, torch.Tensor) or original.shape[1:] != trace.source.shape:
        return
    found = unwrap(image)
    expected = apply_steps(unwrap(original), trace.steps or (Step.identity(trace.grid.shape),)).to(found)
    if expected.shape != found.shape or torch.equal(expected, found):
        return
    sums_agree = torch.isclose(expected.sum(dtype=torch.float32), found.sum(dtype=torch.float32), rtol=1e-3)
    if sums_agree and torch.equal(expected.flatten().sort().values, found.flatten().sort().values):
        raise TraceError(
            "cannot undo the view: a function in it moved voxels without leaving an entry. Use a transform for that, "
            "such as Flip or Rotate90, or subclass SpatialTransform."
        )
