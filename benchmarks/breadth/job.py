"""One row of the breadth suite, before it is timed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.harness import Row, Work, duration, median_seconds


@dataclass
class Job:
    """`check(name, our_result, their_result)` says whether a peer did the same work."""

    title: str
    ours: Work
    peers: dict[str, Work]
    check: Callable[[str, Any, Any], bool]
    interpolates: bool = True

    def row(self) -> Row:
        our_result = self.ours()
        for name, peer in self.peers.items():
            assert self.check(name, our_result, peer()), f"{self.title}: {name} gives another result"
        del our_result
        our_time = median_seconds(self.ours, budget=0.1, at_least=5)
        their_time, name = min((median_seconds(peer, 0.1, 1), name) for name, peer in self.peers.items())
        figure = f"{duration(our_time)} / {duration(their_time)}"
        return Row(self.title, name, figure, their_time / our_time, 2 if self.interpolates else 1)


def same_shape(name, ours, theirs):
    return len(ours) == len(theirs) and tuple(ours[0].shape) == tuple(theirs[0].shape)


def same_centre(name, ours, theirs, share=0.99):
    """Away from the edges and from padding with 0, in which libraries differ, `share` of the voxels agree."""
    if not same_shape(name, ours, theirs):
        return False
    centre = tuple(slice(n // 4, n - n // 4) for n in ours.shape[1:])
    mine, other = (np.asarray(each[-1])[centre].astype(np.float64) for each in (ours, theirs))
    inside = (mine != 0) & (other != 0)
    agree = np.isclose(mine, other, rtol=0, atol=2e-3 * np.abs(other).max())
    return agree.mean() >= share or (inside.mean() > 0.1 and agree[inside].mean() >= share)
