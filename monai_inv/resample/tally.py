"""`Tally`: running statistics of the predictions that have been brought onto one grid, and how torch updates it."""

from typing import NamedTuple

import torch


class Tally(NamedTuple):
    """Contiguous tensors on one device that start as zeros, and change only where a prediction is seen.

    Attributes:
        count: (1, *shape) int32, the number of predictions that saw each voxel.
        mean: (channels, *shape) float32, updated as `mean += (value - mean) / count`, which keeps a constant exactly.
        squares: like `mean`, the sum of squared deviations: `squares += (value - old_mean) * (value - new_mean)`.
        entropy: the mean of the predictions' `entropy_of`, updated like `mean`.
        threshold: None if the channels are classes that exclude each other; then a voxel belongs to the first of the
            largest, and `entropy` has one channel. Otherwise it belongs to each channel that is at least this, and
            `entropy` has all the channels.
    """

    count: torch.Tensor  # type: ignore[assignment]
    mean: torch.Tensor
    squares: torch.Tensor | None = None
    entropy: torch.Tensor | None = None
    threshold: float | None = None


def entropy_of(probabilities: torch.Tensor, exclusive: bool) -> torch.Tensor:
    """In nats, of values clamped to [0, 1]: over the channels if they are `exclusive`, else of each one's yes or no."""
    result = probabilities.new_zeros((1 if exclusive else len(probabilities), *probabilities.shape[1:]))
    share, logarithm = probabilities.new_empty((2, *probabilities.shape[1:]))
    for channel, values in enumerate(probabilities):
        torch.clamp(values, 0, 1, out=share)
        for is_complement in (False,) if exclusive else (False, True):
            if is_complement:
                share.neg_().add_(1)
            torch.clamp(share, min=1e-37, out=logarithm).log_()
            result[0 if exclusive else channel].addcmul_(share, logarithm, value=-1)
    return result


def add_values(tally: Tally, values: torch.Tensor, seen: torch.Tensor, volumes: torch.Tensor | None = None) -> None:
    """Add float32 `values` that are already on the tally's grid, where the (1, *shape) bool `seen` is set."""
    tally.count.add_(seen)
    count = tally.count[0].clamp(min=1).float()

    def update(mean: torch.Tensor, new: torch.Tensor, squares: torch.Tensor | None = None) -> None:
        new = torch.where(seen[0], new, mean)
        deviation = new - mean
        mean.addcdiv_(deviation, count)
        if squares is not None:
            squares.addcmul_(deviation, new.sub_(mean))

    for channel, new in enumerate(values):
        update(tally.mean[channel], new, None if tally.squares is None else tally.squares[channel])
    if tally.entropy is not None:
        for mean, new in zip(tally.entropy, entropy_of(values, tally.threshold is None)):
            update(mean, new)
    if volumes is None:
        return
    if tally.threshold is None:
        volumes += values.max(dim=0).indices[seen[0]].bincount(minlength=len(values))
    else:
        volumes += ((values >= tally.threshold) & seen).flatten(1).sum(dim=1)
