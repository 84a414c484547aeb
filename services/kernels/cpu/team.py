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

Since a posted call is just a function's address and a few words of arguments, it can also be kept on a tape, and made
again without Python.
"""

import heapq
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from transom.services.kernels.cpu.cores import Cores
from transom.services.kernels.cpu.jit import Array, helper, kernel
from transom.services.kernels.cpu.threading_intrinsics import (
    MOST_ARGUMENT_WORDS,
    call_part,
    fetch_add,
    load,
    now_ns,
    store,
    word_at,
    yield_core,
)

UNSPLIT = -1
# This is longer than the gap between two decode steps.
_SLEEP_AFTER_NS = 4_000_000
# A caller that yields may lose its core for milliseconds, so it first gives the last parts a moment to finish.
_YIELD_AFTER_NS = 50_000
# A replay asks this often how many cores it may use.
_RECLAIM_AFTER_NS = 2_000_000

# The words of a team's state.
_THREADS = 0  # how many may work, counting the caller
_FUNCTION = 1  # the posted call
_ARGUMENTS = 2
_PARTS = 3
_UNTAKEN = 4  # below zero if threads have raced for the last part
_UNFINISHED = 5
_IS_RECORDING = 6
_RECORDED = 7  # from here on, the last call as a tape has it
# A call on a tape is its function and then its arguments. The team's array takes seven words, and `threads` follows.
_CALL_WORDS = 1 + MOST_ARGUMENT_WORDS
_THREADS_IN_A_CALL = 1 + 7
_WORDS = _RECORDED + _CALL_WORDS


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
def run_parts(team: Array, call: tuple[int, int, int], parts: int) -> None:
    """Run a call for each part from 0 up to `parts`, and return when all have finished."""
    team[_FUNCTION], team[_ARGUMENTS], words = call
    if team[_IS_RECORDING]:
        # A kernel that begins with another one posts its own call last.
        team[_RECORDED] = team[_FUNCTION]
        for word in range(words):
            team[_RECORDED + 1 + word] = word_at(team[_ARGUMENTS], word)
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


@kernel
def _repeat(_: int, team: Array, threads: int, calls: Array, done: Array) -> None:
    """Make a tape's calls from number `done[0]` on, for a while."""
    stop_at = now_ns() + _RECLAIM_AFTER_NS
    while done[0] < len(calls) and now_ns() < stop_at:
        call = calls[done[0]]
        call[_THREADS_IN_A_CALL] = threads
        call_part(call[0], call[1:].ctypes.data, UNSPLIT)
        done[0] += 1


@dataclass
class Tape:
    """Launches that can be repeated, on the same arrays."""

    calls: Array = field(default_factory=lambda: np.empty((0, _CALL_WORDS), np.int64))
    arguments: list[tuple[Any, ...]] = field(default_factory=list)
    """The calls have only the arrays' addresses, so this keeps them alive."""
    is_complete: bool = True
    """False if some of the work was not a kernel's."""


class Team:
    """Launches kernels for one thread at a time. That is thread 0, and the helpers are numbered from 1."""

    def __init__(self, cores: Cores) -> None:
        self.most_threads = cores.most
        self._cores = cores
        self._state = np.zeros(_WORDS, np.int64)
        self._words = self._state.data  # which Python indexes faster
        self._helpers = ThreadPoolExecutor(cores.most, "kernels")
        self._sleepers = list(range(1, cores.most))  # a heap
        self._tape: Tape | None = None
        self._recorded: list[Array] = []

    def launch(self, function: Callable[..., None], *arguments: Any) -> None:
        """Run all parts of a kernel. `arguments` are those that follow its `part`, `team` and `threads`."""
        threads = self._cores.claim()
        self._words[_THREADS] = threads
        while self._sleepers and self._sleepers[0] < threads:
            self._helpers.submit(self._help, heapq.heappop(self._sleepers))
        function(UNSPLIT, self._state, threads, *arguments)
        self._cores.release()
        if self._tape is not None:
            self._recorded.append(self._state[_RECORDED:].copy())
            self._tape.arguments.append(arguments)

    @contextmanager
    def recording(self) -> Iterator[Tape]:
        """Launches run as ever, and are also put on a tape."""
        tape = self._tape = Tape()
        self._words[_IS_RECORDING] = 1
        try:
            yield tape
            tape.calls = np.stack(self._recorded)
        finally:
            self._recorded = []
            self._tape = None
            self._words[_IS_RECORDING] = 0

    def note_work_outside_kernels(self) -> None:
        """Say that NumPy or torch is about to compute something, which a replay would leave out."""
        if self._tape is not None:
            self._tape.is_complete = False

    def replay(self, tape: Tape) -> None:
        done = np.zeros(1, np.int64)
        self.launch(_repeat, tape.calls, done)
        while done[0] < len(tape.calls):
            self.launch(_repeat, tape.calls, done)

    def _help(self, thread: int) -> None:
        _poll(self._state, thread)
        heapq.heappush(self._sleepers, thread)
