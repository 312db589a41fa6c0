"""`python -m benchmarks [SUITE...]` prints the rows that each suite's `run()` yields."""

import argparse
import importlib
import os
import warnings

import torch

from benchmarks.harness import HEADER

HEADLINE_SUITES = ("inverse", "forward", "interop", "tta", "files")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=HEADLINE_SUITES, help=f"default: {' '.join(HEADLINE_SUITES)}")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rows", help="a regular expression that picks rows of the breadth suite")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    # For affine-rs, and for the processes that a suite starts.
    os.environ["RAYON_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    warnings.simplefilter("ignore")  # the peers' own
    for suite in arguments.suites:
        print(f"\n### {suite}, {torch.get_num_threads()} threads\n\n{HEADER}")
        for row in importlib.import_module(f"benchmarks.{suite}").run(*filter(None, [arguments.rows])):
            print(row, flush=True)


if __name__ == "__main__":
    main()
