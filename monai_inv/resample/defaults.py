"""The defaults of an inverse that depend on the values of floating-point data."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from monai_inv.resample import values


class LabelMapTest:
    """Whether the floating-point `tensors` of one call are label maps. It is evaluated at most once, for all of them.

    They are if every value is an integer, and some value is small enough that it could have had a fraction.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = tensors
        self.device_results: dict[torch.device, Any] = {}  # for executors that evaluate it without the host

    @cached_property
    def is_label_map(self) -> bool:
        return all(map(values.all_whole, self.tensors)) and any(map(_has_small_value, self.tensors))


def get_fraction_limit(dtype: torch.dtype) -> float:
    """From this magnitude on, a 16-bit float holds only integers."""
    return 1 / torch.finfo(dtype).eps if dtype.itemsize == 2 else math.inf


def get_logit_margin(dtype: torch.dtype) -> float:
    """A magnitude at which the sigmoid, computed in `dtype`, differs from 0.5."""
    return 8 * torch.finfo(dtype).eps


def _has_small_value(voxels: torch.Tensor) -> bool:
    return voxels.itemsize > 2 or bool((voxels.abs() < get_fraction_limit(voxels.dtype)).any())


class ValueDefaults(NamedTuple):
    """What an executor decides from the source's values, so that a GPU can do it without the host waiting.

    Attributes:
        is_nearest_for_labels: sample a label map by nearest neighbour, whatever the plan's mode.
        fills_minimum: fill with the source's finite minimum, if that is negative.
        fills_zero_for_labels: but fill a label map with 0.
        fills_below_zero: fill with at most minus `get_logit_margin`, except for a label map or values in [0, 1].
    """

    test: LabelMapTest
    is_nearest_for_labels: bool = False
    fills_minimum: bool = False
    fills_zero_for_labels: bool = False
    fills_below_zero: bool = False

    def compute_fill(self, voxels: torch.Tensor) -> float:
        """On the host."""
        low, high = values.finite_range(voxels)
        margin = get_logit_margin(voxels.dtype)
        if self.fills_below_zero and low > -margin and (low < 0 or high > 1) and not self.test.is_label_map:
            return -margin
        return 0.0 if low >= 0 or (self.fills_zero_for_labels and self.test.is_label_map) else low
