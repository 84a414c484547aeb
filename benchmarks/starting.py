"""The time that a server takes to start."""

import statistics
import time

from rig import server
from support.checkpoints import SMOLLM, random_prompt
from support.servers import Service


def start(setup):
    """Measure the time from `transom serve` to a first token, after one start that fills the caches."""
    start_seconds()
    times = [start_seconds() for _ in range(3)]
    print(f"Warm start to the first token: {statistics.median(times):.1f} s")


def start_seconds():
    started_at = time.perf_counter()
    with server("serve", SMOLLM) as url:
        Service(url).complete(random_prompt(32), 1)
        return time.perf_counter() - started_at
