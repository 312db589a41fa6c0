"""`Volume`: an image on its way through our transforms, whose steps wait until something needs the voxels."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from monai.data import MetaTensor, get_track_meta
from monai.data.utils import is_no_channel
from monai.transforms.lazy.functional import apply_pending

from monai_inv.errors import GeometryError, MonaiInvError
from monai_inv.geometry import Grid, Step
from monai_inv.io.metadata import loaded_shape
from monai_inv.resample.runs import apply_steps, output_dtype
from monai_inv.tensors import affine_of, unwrap, wrap
from monai_inv.trace.affines import has_affine
from monai_inv.trace.operations import Intensity, Layout, Note, Spatial
from monai_inv.transforms.meta_dicts import update_meta_dicts


class Volume:
    """`voxels` after the pending `steps` lie on `grid`. `entries` already lists those steps."""

    __slots__ = (
        "_grid",
        "dtype",
        "entries",
        "input_meta",
        "meta",
        "owned",
        "spatial_ndim",
        "steps",
        "voxels",
    )

    def __init__(self, image: Any) -> None:
        is_meta_tensor = isinstance(image, MetaTensor)
        if is_meta_tensor and image.pending_operations:
            image = apply_pending(image.clone())[0]
        self.voxels = unwrap(image, "image")
        self.dtype = self.voxels.dtype
        self.meta: dict = image.meta if is_meta_tensor else {}
        self.input_meta = self.meta
        self.entries: list = list(image.applied_operations) if is_meta_tensor else []
        self.spatial_ndim: int | None = image.spatial_ndim if is_meta_tensor else None
        self.steps: list[Step] = []
        self.owned = False  # whether nothing else holds these voxels
        self._grid: Grid | None = None

    @classmethod
    def of(cls, image: Any) -> "Volume":
        return image if type(image) is Volume else cls(image)

    @property
    def grid(self) -> Grid:
        if self._grid is None:
            self._grid = Grid(self.voxels.shape[1:], affine_of(self.meta))
        return self._grid

    @property
    def shape(self) -> tuple[int, ...]:
        """With the channel axis."""
        return (self.voxels.shape[0], *self.grid.shape) if self.steps else tuple(self.voxels.shape)

    @property
    def has_affine(self) -> bool:
        return has_affine(self.grid, self.meta, self.entries)

    def require_spatial_axes(self, argument: str, count: int) -> None:
        """Refuse `count` values of `argument` for a loaded volume whose first spatial axis would count as channels."""
        if count < 3 or self.grid.ndim != 2 or not is_no_channel(self.meta.get("original_channel_dim")):
            return
        shape = loaded_shape(self.meta)
        had_three_axes = any(len(entry.get("orig_size", ())) == 3 for entry in self.entries)
        if len(shape) == 3 and shape[0] == self.shape[0] and not had_three_axes:
            raise GeometryError(
                f"`{argument}` has {count} values, but the image was loaded as {shape} with no channel axis, so its "
                "first spatial axis would count as channels. Load it with ensure_channel_first=True."
            )

    def world_grid(self) -> Grid:
        """`grid`, for a transform whose result depends on the affine."""
        if not self.input_meta:
            warnings.warn("The image is no MetaTensor, so its voxels are taken as 1 mm, in RAS order.", stacklevel=2)
        return self.grid

    def add(self, steps: Sequence[Step], name: str, origin: str, lazy: bool, traced: bool = True) -> None:
        """Queue the steps of one transform, and write its entry."""
        source = grid = self.grid
        first = steps[0]
        if lazy and first.index_map is None and any(step.index_map is None for step in self.steps):
            first = first._replace(merges=True)
        steps = (first, *steps[1:])
        for step in steps:
            if step is not first and step.mode != "nearest":
                raise GeometryError(f"only a transform's first step may interpolate, but a later one is {step.mode}.")
            grid = grid.after(step)
        if traced:
            self.entries.append(Spatial(name, origin, source, steps, str(self.dtype)[len("torch.") :]).entry())
        self.steps += steps
        self._grid, self.dtype = grid, output_dtype(self.dtype, steps)

    def note(self, operation: Intensity | Layout | Note) -> None:
        """Write the entry of a transform that has no steps; in a batch, for each item."""
        if getattr(self.meta.get("affine"), "ndim", 2) < 3:
            self.entries.append(operation.entry())
            return
        if isinstance(operation, Intensity) and len(operation.scale) > 1:  # its channels were the items
            operation = operation._replace(undoable=False)
        self.entries = [[*([] if isinstance(own, str) else own), operation.entry()] for own in self.entries]

    def realize(self) -> torch.Tensor:
        """Execute the pending steps."""
        if self.steps:
            unchanged = self.owned and self.dtype == self.voxels.dtype and all(step.is_identity for step in self.steps)
            if not unchanged:
                self.voxels = apply_steps(self.voxels, tuple(self.steps))
            self.steps, self.owned = [], True
        return self.voxels

    def replace(self, voxels: torch.Tensor) -> None:
        """Take new `voxels` in place of those that `realize` gave. The affine stays."""
        if voxels.shape != self.voxels.shape:
            self.meta = self.meta if self._grid is None else {**self.meta, "affine": self._grid.affine}
            self._grid = self.spatial_ndim = None
        self.voxels, self.dtype, self.owned = voxels, voxels.dtype, True

    def fork(self) -> "Volume":
        """A volume that goes on separately from the same voxels."""
        self.owned = False
        twin = object.__new__(Volume)
        for name in self.__slots__:
            setattr(twin, name, getattr(self, name))
        twin.entries, twin.steps = list(self.entries), list(self.steps)
        return twin

    def finish(self) -> torch.Tensor:
        voxels = self.realize()
        if not get_track_meta():
            return voxels
        if self._grid is not None:
            return wrap(voxels, self._grid.affine, self.meta, self.entries)
        # It may be a batch, or have no channel axis yet, so its shape says nothing about its grid.
        return wrap(voxels, affine_of(self.meta), self.meta, self.entries, self.spatial_ndim)


def finished(data: Any) -> Any:
    """`data` with each volume in it executed and made a MetaTensor. Data that holds none is returned as it is."""
    if type(data) is Volume:
        return data.finish()
    if type(data) is list:
        return [finished(item) for item in data]
    if type(data) is dict and any(type(value) is Volume for value in data.values()):
        result = {key: _finished_value(key, value) for key, value in data.items()}
        if dict in map(type, data.values()):
            for key, value in data.items():
                if (
                    type(value) is Volume
                    and (affine := affine_of(value.meta) if value._grid is None else value._grid.affine) is not None
                ):
                    update_meta_dicts(result, key, value.input_meta, affine)
        return result
    return data


def _finished_value(key: Any, value: Any) -> Any:
    try:
        return value.finish() if type(value) is Volume else value
    except MonaiInvError as error:
        raise error.within(f"key {key!r}") from error.__cause__
