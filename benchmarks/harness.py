"""Timing side by side, and the table of results."""

import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Work = Callable[[], Any]


@dataclass
class Row:
    """One measured figure. `ratio` is the peer's time over ours, unless `figure` says otherwise."""

    work: str
    against: str
    figure: str
    ratio: float
    target: float | None = None
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.target is None or (self.ratio <= self.target if self.at_most else self.ratio >= self.target)

    def __str__(self) -> str:
        goal = (
            "" if self.target is None else f"{'at most ' * self.at_most}{self.target:g}{'' if self.met else ' MISSED'}"
        )
        return f"| {self.work} | {self.against} | {self.figure} | {self.ratio:.3g} | {goal} |"


HEADER = "| Work | Against | Ours / theirs | Ratio | Target |\n|---|---|---|---|---|"


def median_seconds(work: Work, budget: float = 1.5, at_least: int = 3) -> float:
    """The median over at least `at_least` runs and `budget` seconds. The caller has warmed `work` up."""
    times: list[float] = []
    while len(times) < at_least or sum(times) < budget:
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
        del result
    return statistics.median(times)


def interleaved_medians(works: list[Work], rounds: int) -> list[float]:
    """For times that are close: taking turns, the works share whatever else the machine is doing."""
    times = [[median_seconds(work, 0, 1) for work in works] for _ in range(rounds)]
    return [statistics.median(own) for own in zip(*times)]


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def memory_floor(read: int, written: int) -> Work:
    """No arithmetic: read that many bytes once, and write that many to new memory once, on all threads."""
    source = torch.from_numpy(np.ones(read // 4, np.float32))
    return lambda: (source.amax(), torch.from_numpy(np.empty(written // 4, np.float32)).fill_(1))


def compare(
    work: str,
    ours: Work,
    peers: dict[str, tuple[Work, float | None]],
    check: Callable[[str, Any, Any], None],
    traffic: tuple[int, int] | None = None,
) -> Iterator[Row]:
    """Time `ours` and each `name: (peer, target)`. `check(name, our_result, their_result)` asserts that they agree.

    `traffic` is the least bytes that the work must read and write, which adds a row against `memory_floor`.
    """
    our_result = ours()
    our_time = median_seconds(ours, budget=3)

    def row(name: str, their_time: float, target: float | None = None) -> Row:
        return Row(work, name, f"{duration(our_time)} / {duration(their_time)}", their_time / our_time, target)

    floor = traffic and row("the memory floor", median_seconds(memory_floor(*traffic)))
    for name, (peer, target) in peers.items():
        check(name, our_result, peer())
        yield row(name, median_seconds(peer), target)
    if floor:
        yield floor


def extra_memory(work: Work) -> tuple[int, Any]:
    """The peak of what `work` allocates through Python and NumPy, which hold our outputs; and its result."""
    tracemalloc.start()
    result = work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, result
