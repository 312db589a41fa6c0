"""Wall time, device time and peak memory of work on a CUDA device."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness import Row, Work, duration, median_seconds

TIME_BUDGET_SECONDS = 0.3


class Measurement(NamedTuple):
    """Wall time runs from an idle device until it is idle again. Device time is the sum of its kernels and copies."""

    wall_seconds: float
    device_seconds: float
    peak_bytes: int


def measure(work: Work) -> Measurement:
    def run_and_wait() -> Any:
        result = work()
        torch.cuda.synchronize()
        return result

    run_and_wait()
    torch.cuda.reset_peak_memory_stats()
    allocated_bytes = torch.cuda.memory_allocated()
    wall_seconds = median_seconds(run_and_wait, TIME_BUDGET_SECONDS)
    peak_bytes = torch.cuda.max_memory_allocated() - allocated_bytes
    return Measurement(wall_seconds, measure_device_seconds(run_and_wait), peak_bytes)


def measure_device_seconds(work: Work, repeat_count: int = 3) -> float:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeat_count):
            work()
    return sum(event.self_device_time_total for event in profiler.key_averages()) / repeat_count / 1e6


def format_measurements(ours: Measurement, theirs: Measurement) -> str:
    wall, device = (f"{duration(ours[index])} / {duration(theirs[index])}" for index in range(2))
    return f"wall {wall}; device {device}; peak {ours.peak_bytes / 1e6:.0f} / {theirs.peak_bytes / 1e6:.0f} MB"


def compare_on_device(
    title: str, ours: Work, peers: dict[str, tuple[Work, float | None]], check: Callable[[str, Any, Any], None]
) -> Iterator[Row]:
    """As `harness.compare`. The ratio is that of wall times."""
    measured = measure(ours)
    for name, (peer, target) in peers.items():
        try:
            check(name, ours(), peer())
            theirs = measure(peer)
        except torch.OutOfMemoryError:
            yield Row(title, name, "does not fit in this card's memory", float("nan"))
        else:
            yield Row(title, name, format_measurements(measured, theirs), theirs[0] / measured[0], target)
