"""Running many cases: on several threads, shared out among the ranks of torchrun, with a report at the end."""

import contextlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from datetime import timedelta
from typing import NamedTuple

import click
import torch
import torch.distributed
from tqdm import tqdm

from monai_inv.cli.messages import one_line
from monai_inv.cli.results import Case, Results
from monai_inv.errors import MonaiInvError

_LONGEST_COHORT = timedelta(days=14)


class Outcome(NamedTuple):
    """`status` is "done", "up to date" or "failed"."""

    name: str
    status: str
    error: str = ""


def run_cohort(cases: Sequence[Case], results: Results, workers: int) -> None:
    """Bring `results` up to date. A case that fails does not stop the others; it makes an error at the end."""
    if not (torch.distributed.is_available() and torch.distributed.is_torchelastic_launched()):
        with results.lock_directory():
            return _report(cases, _run(cases, results, workers, show_progress=True), results)
    # A store, not a process group: the ranks swap a few lines of text, and need no other connection.
    store, rank, ranks = next(torch.distributed.rendezvous("env://"))
    store.set_timeout(_LONGEST_COHORT)
    prefix = f"monai-inv/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    with results.lock_directory() if rank == 0 else contextlib.nullcontext():  # rank 0 holds it for the whole job
        if rank == 0:
            store.set(f"{prefix}/locked", "")
        store.wait([f"{prefix}/locked"])
        outcomes = _run(cases[rank::ranks], results, workers, show_progress=rank == 0)
        store.set(f"{prefix}/{rank}", json.dumps(outcomes))
        if rank == 0:  # torchrun kills every rank when one fails, so only this one fails, and last
            shares = [json.loads(store.get(f"{prefix}/{other}")) for other in range(ranks)]
            _report(cases, [Outcome(*outcome) for share in shares for outcome in share], results)
    return None


def _run(cases: Sequence[Case], results: Results, workers: int, show_progress: bool) -> list[Outcome]:
    def attempt(case: Case) -> Outcome:
        try:
            return Outcome(case.name, "done" if results.update(case) else "up to date")
        except Exception as error:  # a pipeline is code, so it can raise anything
            return Outcome(case.name, "failed", f"{case.inputs[0]}: {one_line(error)}")

    # Threads, because gzip and the kernels release the GIL, and a new process spends seconds on imports.
    threads, pool = torch.get_num_threads(), ThreadPoolExecutor(workers)
    torch.set_num_threads(max(1, threads // max(1, min(workers, len(cases)))))
    try:
        finished = as_completed([pool.submit(attempt, case) for case in cases])
        progress = tqdm(finished, total=len(cases), unit="scan", leave=False, disable=None if show_progress else True)
        return [future.result() for future in progress]
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def _report(cases: Sequence[Case], outcomes: list[Outcome], results: Results) -> None:
    if sorted(outcome.name for outcome in outcomes) != sorted(case.name for case in cases):
        raise MonaiInvError("the ranks did not find the same inputs. Give every machine the same files and arguments.")
    statuses = [outcome.status for outcome in outcomes]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("done", "up to date", "failed"))
    click.echo(f"{results.folder}: {counts}")
    for outcome in sorted(outcomes):
        if outcome.error:
            click.echo(f"failed: {outcome.error}", err=True)
    if "failed" in statuses:
        raise click.exceptions.Exit(1)
