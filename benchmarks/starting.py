"""The time that a server takes to start."""

import statistics
import time

from compat.trees import working_tree
from rig import FIRST_RELEASE, server
from support.checkpoints import SMOLLM, random_prompt
from support.servers import Service
from transom.services.models.loading.checkpoint import find_checkpoint

ROUNDS = 3


def start(setup):
    """Measure the time from `transom serve` to a first token, taking turns with the first release.

    Both run without the hub, and after one start that fills their caches.
    """
    find_checkpoint(SMOLLM, None).weight_files()
    trees = (working_tree(), setup.release)
    for tree in trees:
        start_seconds(tree)
    rounds = [[start_seconds(tree) for tree in trees] for _ in range(ROUNDS)]
    ours, released = map(statistics.median, zip(*rounds, strict=True))
    print(f"Warm start to the first token: {ours:.1f} s, and {released:.1f} s for {FIRST_RELEASE}")
    print(f"That is {ours / released:.2f}x; the goal is at most 0.67x")


def start_seconds(tree):
    started_at = time.perf_counter()
    with server("serve", SMOLLM, env=tree.environment) as url:
        Service(url).complete(random_prompt(32), 1)
        return time.perf_counter() - started_at
