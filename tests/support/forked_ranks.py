"""A generation worker of any layout, without its servers and its link. Its ranks are forks of the test, on real gloo.

    answers = answers_of(model, prompts, pipeline_parallel_size=2)
    [answer] = on_replicas(model, lambda replica: replica.answer(prompt), context_parallel_size=2)

A fork imports nothing, and has the test's patches and the kernels that it has loaded. Only what it returns comes back.
"""

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from dataclasses import replace
from multiprocessing.connection import wait
from typing import NamedTuple

import torch
from torch import distributed

from support.pair import DEFAULTS, Client
from support.store import use_store
from transom import TransomError
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.tokens import token_buffer
from transom.services.engine.adapters.loader import AdapterLoader
from transom.services.engine.engine import Engine
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup.loading import load_model, load_rank
from transom.services.engine.startup.task import Task
from transom.services.engine.step import filler_step
from transom.services.engine.worker import engine_config
from transom.services.generation.outlet import SingleStreamOutlet
from transom.services.kvcache.tiers import Fetch
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.models.mesh import Mesh
from transom.services.worker.roles import Roles
from transom.transceiver.sharding import Degrees

SECONDS_UNTIL_HUNG = 180
_FORKS = multiprocessing.get_context("fork")


class Meeting(NamedTuple):
    """It stands for a rank's `Rendezvous`."""

    rank: int
    degrees: Degrees
    file: str

    def join(self, device=None):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", f"file://{self.file}", world_size=self.degrees.ranks, rank=self.rank)
        return Mesh.of(self.degrees, self.rank, is_joined=True)


def on_ranks(degrees, function):
    """Call `function(meeting)` in a fork for each rank, and list the results. `meeting.join()` gives its Mesh."""
    with tempfile.TemporaryDirectory() as folder:
        forks = {}
        try:
            for rank in range(degrees.ranks):
                ours, theirs = _FORKS.Pipe(duplex=False)
                meeting = Meeting(rank, degrees, f"{folder}/store")
                forks[ours] = _FORKS.Process(target=_report, args=(function, meeting, theirs), daemon=True)
                forks[ours].start()
                theirs.close()
            return _results(list(forks))
        except TimeoutError:
            for fork in forks.values():
                os.kill(fork.pid, signal.SIGUSR1)  # It prints where it is.
                fork.join(0.1)
            raise
        finally:
            for fork in forks.values():
                fork.kill()
                fork.join()


def _report(function, meeting, pipe):
    faulthandler.register(signal.SIGUSR1, sys.__stderr__)
    torch.set_num_threads(1)  # A fork lacks its parent's OpenMP threads.
    try:
        pipe.send(function(meeting))
    except TransomError as error:
        pipe.send(error)
    except BaseException:
        pipe.send(AssertionError(f"rank {meeting.rank} has failed:\n{traceback.format_exc()}"))
    # Its end would break the connections of the ranks that are still at work.
    multiprocessing.parent_process().join()


def _results(pipes):
    results = {}
    while len(results) < len(pipes):
        waiting = [pipe for pipe in pipes if pipe not in results]
        ready = wait(waiting, SECONDS_UNTIL_HUNG)
        if not ready:
            raise TimeoutError(f"ranks {list(map(pipes.index, waiting))} hang")
        for pipe in ready:
            results[pipe] = pipe.recv()
            if isinstance(results[pipe], Exception):
                raise results[pipe]
    return [results[pipe] for pipe in pipes]


class Replica:
    """A replica's first rank. It runs one step at a time, and prefills for itself."""

    def __init__(self, task, loaded, step_pipes):
        self.index = loaded.mesh.data.index
        self.loaded = loaded
        addresses = tuple(b"%d" % rank for rank in range(loaded.mesh.replica.count))
        self.engine = Engine(loaded.scheduler, engine_config(task, loaded, addresses, {}))
        self.store = use_store(self.engine, loaded)
        self.steps = []
        self._adapter_loader = AdapterLoader(task, loaded)
        self._generator = Roles(self.engine).generator
        self._step_pipes = step_pipes
        self._is_in_lockstep = task.options.enable_expert_parallel and loaded.mesh.data.count > 1

    def add_adapter(self, folder):
        adapter = self._adapter_loader.read(str(folder))
        self.engine.adapters.add(adapter)
        return adapter.digest

    def submit(self, prompt, max_tokens=4, **fields):
        """`fields` are those of a GenerateRequest, such as `tiles`."""
        fields = {"sampling": Sampling(seed=0, temperature=0.0), "remote_prefill": False, "contexts": ()} | fields
        request = GenerateRequest(prompt=token_buffer(prompt).tobytes(), max_tokens=max_tokens, **fields)
        client = Client(prompt)
        client.stream = self._generator.submit(request, SingleStreamOutlet(client.outputs.append), 0, 0.0, None)
        return client

    def answer(self, prompt, **fields):
        return self.answers([prompt], **fields)[0]

    def answers(self, prompts, **fields):
        clients = [self.submit(prompt, **fields) for prompt in prompts]
        self.run()
        return [client.answer for client in clients]

    def run(self):
        """Go on until this replica has nothing to do."""
        while step := self._next_step():
            if step.batch is not None:
                self._any_replica_has_work(True)
            self.engine.apply(step, self._run_step(step), 0.0)

    def _next_step(self):
        step = self.engine.schedule(0.0)
        while step is None and self.store is not None and self.store.settle():
            step = self.engine.schedule(0.0)
        return step

    def finish(self):
        """Keep step until all replicas have finished, and dismiss the followers."""
        while self._any_replica_has_work(False):
            self._run_step(filler_step())
        for pipe in self._step_pipes:
            pipe.send(None)

    def _any_replica_has_work(self, has_work):
        return self._is_in_lockstep and bool(self.loaded.mesh.data.all_gather(torch.tensor([has_work])).any())

    def _run_step(self, step):
        self.steps.append(step)
        copies = [move for move in step.moves if not isinstance(move, Fetch)]
        for pipe in self._step_pipes:
            pipe.send(replace(step, moves=copies, chunks=[], setups=[]))
        result = self.loaded.runner.run(step)
        if self.loaded.runner.block_copier.disk:
            self.loaded.runner.block_copier.disk.wait()
        return result


def on_replicas(model, scenario, prepare=lambda loaded: None, **options):
    """Call `scenario(replica)` on each replica's first rank, and list the results.

    `options` are a worker's. Every rank first calls `prepare` with its LoadedRank, as to record graphs.
    """
    task = Task("generation", find_checkpoint(str(model), None), WorkerOptions(**DEFAULTS | options))
    degrees = task.options.degrees
    step_pipes = [_FORKS.Pipe(duplex=False) for _ in range(degrees.ranks)]

    def run_rank(meeting):
        is_first = meeting.rank % degrees.replica_ranks == 0
        loaded = load_model(task, meeting) if is_first else load_rank(task, meeting)
        prepare(loaded)
        loaded.runner.pool.fill_(0xFF)  # Whatever reads an unwritten slot gets NaN.
        if not is_first:
            for step in iter(step_pipes[meeting.rank][0].recv, None):
                loaded.runner.run(step)
            return None
        followers = step_pipes[meeting.rank + 1 : meeting.rank + degrees.replica_ranks]
        replica = Replica(task, loaded, [writer for _, writer in followers])
        result = scenario(replica)
        replica.finish()
        return result

    return on_ranks(degrees, run_rank)[:: degrees.replica_ranks]


def answers_of(model, prompts, max_tokens=4, **options):
    """Greedy answers to prompts that are all submitted at once. They are dealt to the replicas in turn."""
    count = options.get("data_parallel_size", 1)

    def answer_own_share(replica):
        return replica.answers(prompts[replica.index :: count], max_tokens=max_tokens)

    by_replica = on_replicas(model, answer_own_share, **options)
    return [by_replica[number % count][number // count] for number in range(len(prompts))]
