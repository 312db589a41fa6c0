"""Every feature on inputs of many kinds, beside the fastest peer. The rows come sorted, worst first."""

import re
import statistics

from benchmarks.breadth import batches, files, inverse, transforms
from benchmarks.harness import Row


def run(pattern=""):
    """`pattern` picks rows by their title, before any time is spent on them."""
    jobs = (job for suite in (transforms, inverse, batches, files) for job in suite.jobs(re.compile(pattern).search))
    rows = sorted((job.row() for job in jobs), key=lambda row: row.ratio / row.target)
    yield from rows
    for kind, target in (("interpolate", 2), ("do not interpolate", 1)):
        if own := [row for row in rows if row.target == target]:
            missed = f"{sum(not row.met for row in own)} below {target}"
            yield Row(f"median of {len(own)} rows that {kind}", "", missed, statistics.median(r.ratio for r in own))
