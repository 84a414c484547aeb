"""Runs many seeds on all cores, and goes on after one that fails."""

import argparse
import gc
import logging
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

MOST_CPU_SECONDS = 60
"""A seed that takes longer has found an endless loop."""
SEEDS_PER_REPORT = 1000


def main(simulate):
    parser = argparse.ArgumentParser(prog="python -m simulation.faults")
    parser.add_argument("seed", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1, help="with 1, a failure shows its whole traceback")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--log", action="store_true", help="show what the workers log")
    options = parser.parse_args()
    if options.log:
        logging.basicConfig(level=logging.INFO)
    else:
        logging.disable()
    if options.count == 1:
        _print_counts(simulate(options.seed))
        return

    counts, failures = sweep(simulate, range(options.seed, options.seed + options.count), options.processes)
    _print_counts(counts)
    print(f"{options.count - len(failures)} of {options.count} seeds have passed")
    if failures:
        sys.exit(f"These have failed: {' '.join(map(str, failures))}")


def sweep(simulate, seeds, processes):
    """Returns the sum of the counts of the seeds that pass, and by seed what went wrong in the others."""
    counts, failures = Counter(), {}
    began_at = time.monotonic()
    gc.freeze()  # Or each full collection would go through all that has been imported.
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        outcomes = pool.imap(partial(_outcome_of, simulate), seeds)
        for done, (seed, outcome) in enumerate(zip(seeds, outcomes, strict=True), start=1):
            if isinstance(outcome, str):
                failures[seed] = outcome
                print(f"Seed {seed}: {outcome}", flush=True)
            else:
                counts.update(outcome)
            if done % SEEDS_PER_REPORT == 0:
                print(f"{done} seeds in {time.monotonic() - began_at:.0f} s", flush=True)
    return counts, failures


def _outcome_of(simulate, seed):
    signal.signal(signal.SIGVTALRM, _give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, MOST_CPU_SECONDS)
    try:
        return simulate(seed)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"{error!r}, in {place.name} at {Path(place.filename).name}:{place.lineno}"
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _give_up(*_):
    raise TimeoutError(f"it has not ended in {MOST_CPU_SECONDS} s")


def _print_counts(counts):
    for name, count in sorted((+counts).items()):
        print(f"{count:>10}  {name}")
