"""The fixed lists of views that only move whole voxels."""

import itertools
from collections.abc import Callable, Sequence
from numbers import Integral

from monai_inv.errors import GeometryError
from monai_inv.transforms import Compose, Flip, Rotate90
from monai_inv.transforms.arguments import as_tuple


class OptionalFlip(Flip):
    """A mirror that is left out for an image that lacks one of its axes."""


def mirror_views(axes: Sequence[int] | int | None = None) -> list[Callable]:
    """A view for each subset of the spatial `axes`, the plain image first. By default all: 8 in 3D, and 4 in 2D."""
    mirror, chosen = (OptionalFlip, (0, 1, 2)) if axes is None else (Flip, _checked(axes, fewest=1))
    return [mirror(subset) for size in range(len(chosen) + 1) for subset in itertools.combinations(chosen, size)]


def rotation_views(axes: Sequence[int] = (0, 1)) -> list[Callable]:
    """The 4 right-angle turns in the plane of two spatial `axes`, or all 24 for three; the plain image first."""
    first, second, *third = _checked(axes, fewest=2)
    spins: list[Callable] = [Rotate90(turns, (first, second)) for turns in range(4)]
    if not third:
        return spins
    # Each of the six faces of the volume takes the top once.
    tilts = [Rotate90(turns, (first, third[0])) for turns in range(4)]
    tilts += [Rotate90(turns, (second, third[0])) for turns in (1, 3)]
    return [Compose([tilt, spin]) for tilt in tilts for spin in spins]


def applies_to(view: Callable, ndim: int) -> bool:
    return not isinstance(view, OptionalFlip) or all(axis < ndim for axis in as_tuple(view.spatial_axis))


def _checked(axes: Sequence[int] | int, fewest: int) -> tuple[int, ...]:
    given = as_tuple(axes)
    if not all(isinstance(axis, Integral) and -3 <= int(axis) < 3 for axis in given) or not (
        fewest <= len({axis % 3 for axis in given}) == len(given)
    ):
        raise GeometryError(
            f"`axes` must name {fewest} to 3 different spatial axes, as in (0, 1), got {axes!r}. "
            "The channel axis does not count."
        )
    return given
