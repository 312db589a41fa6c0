"""`TTAResult`: the statistics of a finished run, each worked out when it is first read."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from monai_inv.errors import MonaiInvError
from monai_inv.geometry import Grid
from monai_inv.inversion.undoing import Options, undo
from monai_inv.resample import values
from monai_inv.resample.cpu.elements import allocate
from monai_inv.resample.planner import lifted
from monai_inv.resample.tally import Tally, entropy_of
from monai_inv.tensors import wrap
from monai_inv.trace import Trace
from monai_inv.transforms.volume import Volume
from monai_inv.tta.routes import Route

# Probabilities that were rounded to bfloat16 miss a sum of 1 by less than this.
_SLACK = 0.02
_FIX_FOR_NAN = (
    "A prediction was infinite or NaN: check the image, run the model in float32, or make masked logits finite with "
    'activation="softmax".'
)


def empty_tally(
    shape: Sequence[int], device: torch.device, std: bool, entropy: bool = False, threshold: float | None = None
) -> Tally:
    """For predictions of `shape`, with the channels first."""

    def zeros(channels: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        size = (channels, *lifted(shape[1:]))
        if device.type == "cpu":
            return allocate(size, dtype, zeroed=True)
        return torch.zeros(size, dtype=dtype, device=device)

    squares = zeros(shape[0]) if std else None
    entropies = zeros(1 if threshold is None else shape[0]) if entropy else None
    return Tally(zeros(1, torch.int32), zeros(shape[0]), squares, entropies, threshold)


class TTAResult:
    """What `TTA` returns. Maps are MetaTensors on the input's grid, with its trace; a classifier's are plain tensors.

    Each voxel's statistics are over the predictions that saw it. Where `count` is 0 they are all 0, except that `mean`
    takes its lowest value if that is negative, so that logits read as background.
    """

    def __init__(
        self,
        tally: Tally,
        place: Volume | None,
        volumes: Sequence[tuple[Route, torch.Tensor]] | None = None,
        threshold_is_assumed: bool = False,
    ) -> None:
        self._tally, self._volumes, self._threshold_is_assumed = tally, volumes, threshold_is_assumed
        self._place = None if place is None else (place.grid, dict(place.meta), place.entries)
        self._seen = tally.count > 0

    @cached_property
    def mean(self) -> Any:
        """(channels, *shape) float32."""
        mean = self._tally.mean
        if not self._seen.all() and (lowest := values.finite_range(mean)[0]) < 0:
            with torch.inference_mode(mean.is_inference()):  # the run's mode may have ended
                mean.masked_fill_(~self._seen, lowest)
        return self._placed(mean)

    @cached_property
    def count(self) -> Any:
        """(1, *shape) int32: how many predictions saw each voxel. Each model of an ensemble counts."""
        return self._placed(self._tally.count)

    @cached_property
    def std(self) -> Any:
        """(channels, *shape): the sample standard deviation, as `torch.std` gives; 0 where `count` is 1."""
        squares = _kept("std", self._tally.squares)
        return self._placed((squares / (self._tally.count - 1).clamp_(min=1).float()).sqrt_())

    @cached_property
    def labels(self) -> Any:
        """(1, *shape): the argmax of `mean`. With a threshold, a uint8 mask of `mean >= threshold` per channel."""
        return self._placed(self._labels)

    @cached_property
    def entropy(self) -> Any:
        """(1, *shape): the entropy of `mean`, in nats. With a threshold, the binary entropy of each channel."""
        return self._placed(self._entropy)

    @cached_property
    def mutual_information(self) -> Any:
        """`entropy` less the predictions' mean entropy: the uncertainty that comes from their disagreeing."""
        expected = _kept("mutual_information", self._tally.entropy)
        return self._placed((self._entropy - expected).clamp_(min=0))

    @cached_property
    def volumes(self) -> torch.Tensor:
        """(predictions, channels) int64: each structure's size in voxels. `labels` stands in for what a view missed."""
        if self._place is None:
            raise MonaiInvError("`vvc` and `volumes` need a prediction for each voxel, but the model is a classifier.")
        routes, counted = zip(*_kept("vvc", self._volumes))
        volumes, count = torch.stack(counted), self._tally.count.flatten()
        patchy = ((count > 0) & (count < len(routes))).nonzero()[:, 0]
        labels, exclusive = self._labels.flatten(1).index_select(1, patchy), self._tally.threshold is None
        first = int(exclusive)  # the background is what the other classes leave
        places = [patchy[labels[0] == c if exclusive else labels[c] > 0] for c in range(first, volumes.shape[1])]
        for row, route in zip(volumes, routes if any(map(len, places)) else ()):
            seen = route.seen(count.device).flatten()
            row[first:] += torch.tensor([_count_false(seen, place) for place in places], device=row.device)
        if exclusive:
            volumes[:, 0] = self._seen.count_nonzero() - volumes[:, 1:].sum(dim=1)
        return volumes

    @cached_property
    def vvc(self) -> torch.Tensor:
        """(channels,): the standard deviation of `volumes` over their mean; 0 for a structure that is never found."""
        volumes = self.volumes.cpu().double()
        deviation = volumes.std(dim=0, correction=int(len(volumes) > 1))
        return (deviation / volumes.mean(dim=0)).nan_to_num(0).float().to(self._seen.device)

    def __repr__(self) -> str:
        return f"TTAResult(shape={tuple(self.mean.shape)}, count up to {int(self._tally.count.max())})"

    @cached_property
    def _labels(self) -> torch.Tensor:
        mean, threshold = self._tally.mean, self._tally.threshold
        if threshold is None:
            _require_comparable(mean)
            grid = Grid(mean.shape[1:])
            return undo(mean, Trace((), grid, grid, {}), Options(argmax=True))
        if self._threshold_is_assumed:
            self._require_probabilities("labels", "or a `threshold` for these values")
        return ((mean >= threshold) & self._seen).to(torch.uint8)

    @cached_property
    def _entropy(self) -> torch.Tensor:
        self._require_probabilities("entropy", "and `threshold=0.5` if the classes may overlap")
        return entropy_of(self._tally.mean, exclusive=self._tally.threshold is None)

    def _require_probabilities(self, name: str, other_fix: str) -> None:
        low, high = values.value_range(self._tally.mean)
        if math.isnan(low):
            raise MonaiInvError(f"`{name}` needs probabilities, but the mean scores hold NaN. {_FIX_FOR_NAN}")
        if not -_SLACK <= low <= high <= 1 + _SLACK:
            found = f"run from {low:.3g} to {high:.3g}"
        elif self._tally.threshold is None and self._worst_sum_error() > _SLACK:
            found = "do not add up to 1 over the channels"
        else:
            return
        raise MonaiInvError(
            f"`{name}` needs probabilities, but the mean scores {found}. "
            f'Give TTA activation="softmax" or "sigmoid", {other_fix}.'
        )

    def _worst_sum_error(self) -> float:
        return float(self._tally.mean.sum(dim=0).sub_(1).abs_().masked_fill_(~self._seen[0], 0).max())

    def _placed(self, voxels: torch.Tensor) -> torch.Tensor:
        if self._place is None:
            return voxels.flatten()
        grid, meta, entries = self._place
        return wrap(voxels.view(len(voxels), *grid.shape), grid.affine, meta, entries)


def _require_comparable(mean: torch.Tensor) -> None:
    """A running mean makes NaN of an infinite score, and an argmax would pick that class."""
    if math.isnan(values.value_range(mean)[0]):
        missing = mean.isnan()
        if (missing.any(dim=0) != missing.all(dim=0)).any():
            raise MonaiInvError(f"`labels` cannot compare classes of which some have a mean of NaN. {_FIX_FOR_NAN}")


def _count_false(mask: torch.Tensor, indices: torch.Tensor) -> int:
    found = np.count_nonzero(mask.numpy().take(indices.numpy())) if mask.is_cpu else mask[indices].count_nonzero()
    return len(indices) - int(found)


def _kept(name: str, state: Any) -> Any:
    if state is None:
        raise MonaiInvError(f"`{name}` was not kept during the run. Add {name!r} to TTA's `statistics`.")
    return state
