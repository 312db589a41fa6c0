"""The most frequent whole number at each voxel, without keeping the predictions."""

import torch

# Each layer is searched for each vote, so without a limit the time for real-valued outputs would be quadratic.
MAX_LAYERS = 8


class Votes:
    """Only dissent from the `first` values is counted, so time and memory grow with disagreement alone.

    Layer `i` holds each voxel's `i`-th other value and its votes. Votes that find no layer wait in `overflow`, as flat
    indices and values. Values are (channels, *shape), cut to whole numbers.
    """

    def __init__(self, first: torch.Tensor) -> None:
        self.first = first.flatten(1).trunc()
        self.layers: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.overflow: list[tuple[torch.Tensor, torch.Tensor]] = []

    def add(self, values: torch.Tensor, seen: torch.Tensor) -> None:
        """Vote for `values` where the (1, *shape) `seen` is set."""
        for channel, scores in enumerate(values.flatten(1)):
            # Dividing rounds toward zero several times faster than `trunc` does.
            whole = scores.div(1, rounding_mode="trunc")
            dissents = whole.ne(self.first[channel]).logical_and_(seen.flatten())
            waiting, depth = dissents.nonzero()[:, 0], 0
            while len(waiting) and depth < MAX_LAYERS:
                if depth == len(self.layers):
                    self.layers.append(self._empty_layer())
                held, votes = (part[channel] for part in self.layers[depth])
                fits = (votes[waiting] == 0) | (held[waiting] == whole[waiting])
                placed = waiting[fits]
                held[placed] = whole[placed]
                votes[placed] += 1
                waiting, depth = waiting[~fits], depth + 1
            if len(waiting):
                self.overflow.append((waiting + channel * len(whole), whole[waiting]))

    def winners(self, count: torch.Tensor) -> torch.Tensor:
        """(channels, voxels): the lowest of the most frequent values, given each voxel's `count` of votes; else 0."""
        best, most = self.first, count.flatten(1) - sum(votes for _, votes in self.layers)
        rivals = self.layers
        if self.overflow:
            places, values = map(torch.cat, zip(*self.overflow))
            most = most - places.bincount(minlength=best.numel()).view_as(best)
            rivals = [*rivals, self._leaders(places, values)]
        for held, votes in rivals:
            wins = (votes > most) | ((votes == most) & (held < best))
            best, most = torch.where(wins, held, best), torch.maximum(votes, most)
        return torch.where(most > 0, best, 0)

    def _leaders(self, places: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer with the lowest of the most frequent `values` at each of the flat indices `places`."""
        distinct, ranks = values.unique(return_inverse=True)
        pairs, counts = (places * len(distinct) + ranks).unique(return_counts=True)
        places, values = pairs // len(distinct), distinct[pairs % len(distinct)]
        held, votes = self._empty_layer()
        leads = counts == votes.view(-1).scatter_reduce_(0, places, counts.int(), "amax")[places]
        held.view(-1).scatter_reduce_(0, places[leads], values[leads], "amin", include_self=False)
        return held, votes

    def _empty_layer(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.first.new_zeros(self.first.shape), self.first.new_zeros(self.first.shape, dtype=torch.int32)
