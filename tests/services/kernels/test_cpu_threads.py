"""How the cpu backend's threads share kernels, and how ranks lend each other cores."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import numba
import numpy as np
import pytest
import torch

from support.checkpoints import random_prompt
from support.servers import served
from support.waiting import eventually
from transom.services.engine.options import Share
from transom.services.engine.startup.devices import choose_cores
from transom.services.kernels.cpu.backend import CpuBackend
from transom.services.kernels.cpu.cores import LEND_AFTER_SECONDS, FixedCores, SharedCores, create_board
from transom.services.kernels.cpu.team import UNSPLIT, Team, run_parts
from transom.services.kernels.cpu.threading_intrinsics import fetch_add, load, now_ns, this_call, yield_core
from transom.services.models.ranks import Ranks

PATIENCE_NS = 10**9


@numba.njit(nogil=True, _nrt=False)
def meet(part, team, threads, arrivals, runs):
    """Count each part's runs. A part waits until `arrivals[1]` have begun, or gives up and adds to `arrivals[2]`."""
    if part == UNSPLIT:
        return run_parts(team, this_call(), len(runs))
    fetch_add(runs, part, 1)
    fetch_add(arrivals, 0, 1)
    deadline = now_ns() + PATIENCE_NS
    while now_ns() < deadline:
        if load(arrivals, 0) >= arrivals[1]:
            return None
        yield_core()
    fetch_add(arrivals, 2, 1)
    return None


def assert_threads_meet(team, count):
    """A helper may miss a launch: it goes back to sleep if the caller loses its core before posting the call."""

    def have_met():
        arrivals = np.array([0, count, 0])
        team.launch(meet, arrivals, np.zeros(count, np.int64))
        return arrivals[2] == 0

    eventually(have_met, f"{count} threads are in one kernel at once")


def test_each_part_runs_once_and_before_the_launch_returns():
    team = Team(FixedCores(4))
    for launch in range(3000):
        runs = np.zeros(launch % 7, np.int64)
        team.launch(meet, np.zeros(3, np.int64), runs)
        assert (runs == 1).all()


def test_helpers_sleep_without_work_and_come_back():
    team = Team(FixedCores(3))
    for _ in range(2):
        assert_threads_meet(team, 3)
        eventually(lambda: len(team._sleepers) == 2, "both helpers sleep")


def test_a_launch_does_not_wait_for_a_helper_that_never_comes():
    team = Team(FixedCores(2))
    unblocked = threading.Event()
    for _ in range(2):
        team._helpers.submit(unblocked.wait)
    runs = np.zeros(5, np.int64)
    team.launch(meet, np.zeros(3, np.int64), runs)
    unblocked.set()
    assert (runs == 1).all()


@pytest.mark.parametrize("outputs", [1, 100, 16 * 37, 32 * 23])
def test_a_product_has_the_same_bits_on_any_threads_and_for_a_lone_row(outputs):
    # At this depth a group has 30 rows, or 32 with AVX-512, so 31 or 33 rows leave a lone one.
    weight, bias, x = torch.randn(outputs, 2100).bfloat16(), torch.randn(outputs), torch.randn(33, 2100).numpy()
    expected = CpuBackend(torch.bfloat16, FixedCores(1)).matrix([weight], bias).multiply(x[:32])
    for threads in (1, 2, 5):
        matrix = CpuBackend(torch.bfloat16, FixedCores(threads)).matrix([weight], bias)
        for rows in (1, 2, 9, 12, 31, 33):
            np.testing.assert_array_equal(matrix.multiply(x[:rows])[:32], expected[:rows])


@pytest.mark.wide
@pytest.mark.parametrize("streams", [1, 4])
def test_a_lone_row_has_the_same_bits_as_other_processors_read_it(tmp_path, streams):
    # The count is compiled into the kernel, so it takes a process and a kernel cache of its own.
    test = f"{__file__}::{test_a_product_has_the_same_bits_on_any_threads_and_for_a_lone_row.__name__}"
    program = (
        "import pytest; from transom.services.kernels.cpu import intrinsics;"
        f"intrinsics.STREAMS = {streams}; raise SystemExit(pytest.main([{test!r}]))"
    )
    subprocess.run([sys.executable, "-c", program], env={**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}, check=True)


class Machine:
    """Ranks on one board, with a clock that moves only when told."""

    def __init__(self, ranks, cores):
        self.now = 1.0
        board = create_board(ranks)
        self.ranks = [SharedCores(board, place, ranks, cores, lambda: self.now) for place in range(ranks)]
        os.close(board)

    def run_kernel(self, *places):
        for place in places:
            self.ranks[place].claim()
            self.ranks[place].release()

    def claim_after(self, seconds, place):
        self.now += seconds
        return self.ranks[place].claim()


def test_an_idle_ranks_cores_are_lent_until_it_has_work():
    machine = Machine(ranks=2, cores=8)
    machine.run_kernel(0, 1)
    assert machine.claim_after(LEND_AFTER_SECONDS / 2, 0) == 4
    assert machine.claim_after(LEND_AFTER_SECONDS, 0) == 8
    assert machine.claim_after(0, 1) == 4
    assert machine.claim_after(0.002, 0) == 4
    assert machine.claim_after(1000, 0) == 4, "a rank is busy for as long as its kernel lasts"


def test_busy_ranks_divide_what_is_lent():
    machine = Machine(ranks=4, cores=12)
    machine.run_kernel(0, 1, 2)
    assert machine.claim_after(1, 0) == 9, "the last rank has never used the board, and so keeps its three"
    assert machine.claim_after(1, 1) == 4
    assert machine.claim_after(1, 2) == 3


def test_a_rank_has_a_thread_even_without_a_core_of_its_own():
    machine = Machine(ranks=3, cores=2)
    machine.run_kernel(0, 1, 2)
    assert [machine.claim_after(1, place) for place in range(3)] == [2, 1, 1]


def test_a_helper_leaves_when_its_core_is_taken_back():
    machine = Machine(ranks=2, cores=2)
    machine.run_kernel(1)
    machine.now += 1
    team = Team(machine.ranks[0])
    assert_threads_meet(team, 2)
    machine.claim_after(1, 1)
    machine.now += 1

    def sleeps_despite_work():
        team.launch(meet, np.zeros(3, np.int64), np.zeros(2, np.int64))
        return team._sleepers == [1]

    eventually(sleeps_despite_work, "the helper sleeps")


@pytest.mark.parametrize(
    ("threads", "has_board", "ranks", "own_and_most"),
    [(None, True, 1, (2, 8)), (3, True, 1, (3, 3)), (None, False, 1, (2, 2)), (None, True, 2, (2, 2))],
)
def test_only_a_single_rank_under_serve_without_threads_borrows(monkeypatch, threads, has_board, ranks, own_and_most):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    board = create_board(4)
    cores = choose_cores(threads, Share(0, "cpu,cpu,cpu,cpu", board if has_board else None), Ranks(0, ranks))
    os.close(board)
    assert (cores.own, cores.most) == own_and_most


@pytest.mark.wide
def test_the_workers_of_serve_share_a_board_and_answer_as_without(tiny):
    def answer_of(service):
        choice = service.complete(random_prompt(100), max_tokens=20, temperature=0, logprobs=0).choices[0]
        return choice.logprobs.token_logprobs

    options = ["--dtype=float32", "--kv-cache-size=1MiB"]
    with served(tiny("gemma3"), *options, "--threads=1") as service:
        expected = answer_of(service)
    with served(tiny("gemma3"), *options) as service:
        descriptors = Path(f"/proc/{service.process.pid}/fd").iterdir()
        (board,) = (path for path in descriptors if "transom-cores" in str(path.readlink()))
        before = np.fromfile(board)
        assert answer_of(service) == expected
        assert list(np.fromfile(board) > before) == [True, True]
