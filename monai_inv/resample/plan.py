"""`Plan`: one pass of resampling, as every executor reads it. Plans are always 3D: 2D data has a first axis of 1."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from monai_inv.geometry.matrices import Shape
from monai_inv.geometry.warps import Warp
from monai_inv.resample.defaults import ValueDefaults

Triple = tuple[float, ...]


class Deformation(NamedTuple):
    """A `warp` of a grid of `shape` (not lifted to 3D), or its inverse."""

    warp: Warp
    shape: Shape
    inverse: bool


class Stage(NamedTuple):
    """A coordinate goes through `matrix` (4x4), then `deformation`; then `padding` brings it into [`low`, `high`].

    "constant" makes a voxel unseen if it is more than half a voxel outside, and "strict" if it is outside at all.
    "none" leaves the coordinate alone.
    """

    matrix: np.ndarray
    deformation: Deformation | None = None
    padding: str = "none"
    low: Triple = (0, 0, 0)
    high: Triple = (0, 0, 0)


class AxisView(NamedTuple):
    """Index `i` of this axis of the view is index `start + i * direction` along `axis` of the source."""

    axis: int
    start: int
    direction: int
    length: int


@dataclass(frozen=True, eq=False)
class Plan:
    """Each output voxel's coordinate passes through `stages`, into `view`, which is sampled there by `mode`.

    Attributes:
        view: the source, cropped, flipped and permuted. It may be empty, and then nothing is seen.
        edge: the padding rule for taps outside the view.
        parity: 1 along the view's axes on which a tie rounds to an odd index, because the view starts at an odd one.
        reach: the lowest and highest coordinates in the view that the stages can give.
        widths: for "area", the size of an output voxel along each axis of the view.
        blur: the width of a Gaussian along each axis of the view.
    """

    source_shape: Shape
    shape: Shape
    view: tuple[AxisView, ...]
    stages: tuple[Stage, ...]
    mode: str
    edge: str
    parity: Shape
    reach: tuple[Triple, Triple]
    widths: Triple = (1.0, 1.0, 1.0)
    blur: Triple = (0.0, 0.0, 0.0)

    @property
    def is_empty(self) -> bool:
        return not (self.view[0].length and self.view[1].length and self.view[2].length)

    @property
    def may_fill(self) -> bool:
        """False if every output voxel is sure to be seen."""
        return self.is_empty or any(stage.padding == "constant" or stage.deformation for stage in self.stages)

    @cached_property
    def view_axes(self) -> Shape | None:
        """For an axis-aligned plan, the axis of the view that each output axis runs along. Otherwise None."""
        axes = [0, 1, 2]
        for stage in self.stages:
            first, second, third, _ = stage.matrix.tolist()
            if (first[:3] + second[:3] + third[:3]).count(0.0) != 6:
                return None
            if stage.deformation and stage.deformation.warp.kind != "axes":
                return None
            axes = [0 if first[axis] else 1 if second[axis] else 2 for axis in axes]
        return tuple(axes)

    @cached_property
    def nearest(self) -> "Plan":
        """The same geometry with nearest-neighbour sampling. It sees the same voxels."""
        return replace(self, mode="nearest")

    @property
    def is_deformed(self) -> bool:
        return any(stage.deformation for stage in self.stages)

    def picks(self, dtype: torch.dtype, output: "Output") -> bool:
        """Whether each output voxel is a source voxel of `dtype`, bit for bit."""
        return self.mode in ("nearest", "label") and output.dtype == dtype and not (output.reduces or any(self.blur))

    def strided(self, strides: Shape) -> tuple[int, Shape]:
        """The offset of the view's first voxel and the view's signed strides, in a source with spatial `strides`."""
        offset = sum([axis.start * strides[axis.axis] for axis in self.view])
        return offset, tuple([axis.direction * strides[axis.axis] for axis in self.view])


class Output(NamedTuple):
    """What becomes of the sampled values.

    Attributes:
        fill: one value for each channel, for unseen voxels; None is 0.
        defaults: the mode and fill that depend on the values of a floating-point source.
    """

    dtype: torch.dtype
    fill: torch.Tensor | None = None
    argmax: bool = False
    threshold: float | None = None
    defaults: ValueDefaults | None = None

    @property
    def reduces(self) -> bool:
        return self.argmax or self.threshold is not None
