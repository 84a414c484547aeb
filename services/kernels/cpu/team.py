"""The threads that share a kernel's work.

Theory of operation. A decode step launches hundreds of kernels that each last microseconds, so handing one out must
cost next to nothing, and must never wait for a thread that is asleep or has lost its core. A kernel therefore begins:

    if part == UNSPLIT:
        return run_parts(team, this_call(), parts)

Python calls it with UNSPLIT. `run_parts` posts that very call, and then the calling thread and any helpers that are
around take its parts, first come, first served. Each part is a call of the same kernel with the same arguments, but
for `part`. The caller takes whatever nobody else does, so it waits only for parts that have been begun.

A helper polls for parts without the GIL, and offers its core to any other thread between polls. It goes to sleep once
there has been no work for a few milliseconds, or as soon as the team has fewer cores. The next launch that has a core
for it wakes it.
"""

import heapq
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from transom.services.kernels.cpu.cores import Cores
from transom.services.kernels.cpu.jit import Array, helper, kernel
from transom.services.kernels.cpu.threading_intrinsics import call_part, fetch_add, load, now_ns, store, yield_core

UNSPLIT = -1
# This is longer than the gap between two decode steps.
_SLEEP_AFTER_NS = 4_000_000
# A caller that yields may lose its core for milliseconds, so it first gives the last parts a moment to finish.
_YIELD_AFTER_NS = 50_000

# The words of a team's state.
_THREADS = 0  # how many may work, counting the caller
_FUNCTION = 1  # the posted call
_ARGUMENTS = 2
_PARTS = 3
_UNTAKEN = 4  # below zero if threads have raced for the last part
_UNFINISHED = 5
_WORDS = 6


@helper
def _run_a_part(team: Array) -> bool:
    """Take and run a part of the posted call, if there is one left."""
    if load(team, _UNTAKEN) <= 0:
        return False
    untaken = fetch_add(team, _UNTAKEN, -1)
    if untaken <= 0:
        return False
    # The call is read only now: until this part has finished, no other can be posted.
    call_part(team[_FUNCTION], team[_ARGUMENTS], team[_PARTS] - untaken)
    fetch_add(team, _UNFINISHED, -1)
    return True


@helper
def run_parts(team: Array, call: tuple[int, int], parts: int) -> None:
    """Run a call for each part from 0 up to `parts`, and return when all have finished."""
    team[_FUNCTION], team[_ARGUMENTS] = call
    team[_PARTS] = parts
    team[_UNFINISHED] = parts
    if parts == 1:
        call_part(team[_FUNCTION], team[_ARGUMENTS], 0)
        return
    store(team, _UNTAKEN, parts)
    while _run_a_part(team):
        pass
    yield_at = now_ns() + _YIELD_AFTER_NS
    while load(team, _UNFINISHED):
        if now_ns() > yield_at:
            yield_core()


@kernel
def _poll(team: Array, thread: int) -> None:
    worked_at = now_ns()
    while thread < load(team, _THREADS) and now_ns() < worked_at + _SLEEP_AFTER_NS:
        if _run_a_part(team):
            worked_at = now_ns()
        else:
            yield_core()


class Team:
    """Launches kernels for one thread at a time. That is thread 0, and the helpers are numbered from 1."""

    def __init__(self, cores: Cores) -> None:
        self._cores = cores
        self._state = np.zeros(_WORDS, np.int64)
        self._words = self._state.data  # which Python indexes faster
        self._helpers = ThreadPoolExecutor(cores.most, "kernels")
        self._sleepers = list(range(1, cores.most))  # a heap

    def launch(self, function: Callable[..., None], *arguments: Any) -> None:
        """Run all parts of a kernel. `arguments` are those that follow its `part`, `team` and `threads`."""
        threads = self._cores.claim()
        self._words[_THREADS] = threads
        while self._sleepers and self._sleepers[0] < threads:
            self._helpers.submit(self._help, heapq.heappop(self._sleepers))
        function(UNSPLIT, self._state, threads, *arguments)
        self._cores.release()

    def _help(self, thread: int) -> None:
        _poll(self._state, thread)
        heapq.heappush(self._sleepers, thread)
