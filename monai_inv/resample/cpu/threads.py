"""The threads that run a shared kernel: torch's own where that is safe, and otherwise a pool of ours.

After each of its operations, torch's OpenMP threads spin for milliseconds. They take up work within microseconds,
while any other thread would wait for their cores. But OpenMP hangs in a forked process, and so does not serve there.
"""

import ctypes
import functools
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import torch

from monai_inv.resample.cpu.crews import FAILED

# In nanoseconds. Less work is not worth a thread; more in one piece would make Ctrl-C wait.
_WORTH_A_TEAM_THREAD = 25_000
_WORTH_A_POOL_THREAD = 200_000
_LONGEST_PIECE = 50_000_000
_HANDFULS_FOR_EACH_THREAD = 8
_IMPORTING_PROCESS = os.getpid()


@functools.lru_cache(maxsize=1)
def _team_starter(process_id: int) -> int:
    """The address of `GOMP_parallel` in torch's OpenMP library, or 0."""
    if sys.platform != "linux" or process_id != _IMPORTING_PROCESS or multiprocessing.parent_process():
        return 0
    library = ctypes.CDLL(torch._C.__file__)
    if not (hasattr(library, "GOMP_parallel") and hasattr(library, "omp_pause_resource_all")):
        return 0
    # Ending the team before a fork lets the child use torch's threads, which would otherwise hang.
    os.register_at_fork(before=lambda: os.getpid() == process_id and library.omp_pause_resource_all(1))
    return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0


@functools.lru_cache(maxsize=1)
def _pool(helpers: int, process_id: int) -> ThreadPoolExecutor:
    """Keyed by process, because threads do not survive a fork."""
    return ThreadPoolExecutor(helpers, thread_name_prefix="monai_inv")


def crew_size(tasks: int, nanoseconds: float) -> int:
    """How many threads to use for work that takes about `nanoseconds` on one."""
    if nanoseconds < 2 * _WORTH_A_TEAM_THREAD:
        return 1
    least = _WORTH_A_TEAM_THREAD if _team_starter(os.getpid()) else _WORTH_A_POOL_THREAD
    return max(1, min(torch.get_num_threads(), tasks, int(nanoseconds / least)))


def share_out(kernel: Callable, tasks: int, nanoseconds: float, members: int, arguments: tuple) -> None:
    """Run a `shared_kernel` on `range(tasks)`, on up to `members` threads."""
    pieces = max(1, min(tasks // members, int(nanoseconds / members / _LONGEST_PIECE) + 1))
    starter = _team_starter(os.getpid()) if members > 1 else 0
    for piece in range(pieces):
        first, stop = tasks * piece // pieces, tasks * (piece + 1) // pieces
        handful = stop - first if members == 1 else (stop - first) // (members * _HANDFULS_FOR_EACH_THREAD)
        # The team is always whole: OpenMP ends the threads that a smaller one leaves out.
        crew = np.array((first, stop, max(handful, 1), 0, members, 0, starter, torch.get_num_threads()), np.int64)
        if starter or members == 1:
            kernel(crew, arguments)
        else:
            _run_on_pool(functools.partial(kernel, crew, arguments), members)
        if crew[FAILED]:
            raise RuntimeError(f"{kernel.__qualname__} failed. Please report this, with the call that led to it.")


def _run_on_pool(work: Callable[[], None], members: int) -> None:
    pool = _pool(max(torch.get_num_threads() - 1, 1), os.getpid())
    helpers = [pool.submit(work) for _ in range(members - 1)]
    try:
        work()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
