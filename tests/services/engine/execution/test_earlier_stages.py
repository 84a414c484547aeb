"""Real workers of three stages, which are at different steps."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from queue import SimpleQueue

import httpx
import psutil
import pytest
import torch

from support.checkpoints import random_prompt
from support.fleet import frozen
from support.pair import Pair
from support.reference import assert_right
from support.servers import TINY, Forked, metrics, started_apart
from support.waiting import PATIENCE_SECONDS
from transom.proto.codec import decode
from transom.proto.workers import WorkerInfo
from transom.services.engine.execution.device_timer import timer_for
from transom.services.engine.execution.earlier_stages import StageFinished
from transom.services.engine.execution.model_runner import LaunchedStep
from transom.services.engine.execution.rank_group import Follower, RankGroup
from transom.services.engine.execution.rendezvous import Rendezvous
from transom.services.engine.startup.link_memory import link_memory
from transom.services.engine.startup.sizing import Staging
from transom.transceiver.link import ExpectPages, PagesEnded
from transom.transceiver.sharding import Degrees
from transom.transceiver.ucx.link import UcxLink


class Receiver:
    """A Pair's generation side, with a real link to a worker in other processes."""

    def __init__(self, model):
        self.pair = Pair(model, backend="torch")
        self._side = self.pair.generation
        self.link = UcxLink(link_memory(self._side.runner.pool, Staging(2, 1 << 20)), loopback_only=True)
        self._events = SimpleQueue()
        self.link.start(self._events.put)
        self.expected_from = {}
        """By the sender's address, the numbers of the slices."""
        self.landed = set()

    def run(self, until):
        while True:
            while self._side.step():
                pass
            actions = [self._side.outbox.popleft() for _ in range(len(self._side.outbox))]
            for action in actions:
                for span in action.spans if isinstance(action, ExpectPages) else ():
                    self.expected_from.setdefault(span.peer, set()).update(span.numbers)
            self.link.perform(actions)
            if until():
                return
            events = self._events.get(timeout=PATIENCE_SECONDS)
            self.landed.update(*(event.numbers for event in events if isinstance(event, PagesEnded)))
            self._side.loop.on_link_events(events)


def test_a_step_without_activations_still_ends_only_when_every_stage_has_finished_it():
    """It may be copying blocks out of pages that a peer is about to write."""
    step_pipes, link_pipes = [Pipe(), Pipe()], [Pipe(), Pipe()]
    followers = [Follower(steps, link) for (steps, _), (link, _) in zip(step_pipes, link_pipes, strict=True)]
    ranks = RankGroup(Rendezvous(degrees=Degrees(pipeline=3)), followers)
    news = []
    ranks.watch_earlier_stages(news.append)
    (_, second_stage), (_, first_stage) = step_pipes
    second_stage.send(None)
    threading.Timer(0.1, first_stage.send, [None]).start()
    ranks.wait(LaunchedStep(None, None, timer_for(torch.device("cpu"))))
    assert sorted(news) == [StageFinished(0, 0), StageFinished(1, 0)]


@pytest.mark.wide
def test_the_first_stage_runs_three_chunks_and_sends_them_while_the_second_is_frozen(tiny):
    model = tiny("gemma2")
    options = [*TINY, "--backend=torch", "--pipeline-parallel-size=3", "--max-num-tokens=32"]
    with Forked("context", model, "--port=0", *options) as context:
        receiver = Receiver(model)
        url = context.wait_for(r"ready at (\S+)")[1]
        info = decode(httpx.get(f"{url}/info").content, WorkerInfo)
        engine = receiver.pair.generation.engine
        engine.info = engine.info.model_copy(update={"transport": receiver.link.settings})
        second_stage, _ = sorted(psutil.Process(context.pid).children(), key=lambda child: child.pid)
        first_stage = info.other_ranks[-1]

        prompt = random_prompt(13)  # Its chunks have 4 tokens.
        try:
            with frozen(second_stage):
                client = receiver.pair.submit(prompt, contexts=(info,))
                receiver.run(until=lambda: receiver.landed >= receiver.expected_from[first_stage])
                assert receiver.landed == receiver.expected_from[first_stage]
            receiver.run(until=lambda: client.outputs)
        finally:
            receiver.link.close()
        assert_right(model, prompt, client.answer)
        assert not receiver.pair.failures


@pytest.mark.wide
def test_replies_that_take_turns_and_preempt_each_other_are_the_same_as_alone(tiny):
    regex = "([a-f]{3}[0-9]){12}"
    kinds = [
        {"guided_regex": regex},
        {"ignore_eos": True, "repetition_penalty": 1.5, "frequency_penalty": 0.5},
        {"ignore_eos": True, "echo": True},
    ]
    generation = ["--pipeline-parallel-size=3", "--kv-cache-size=48KiB", "--max-num-tokens=32"]
    with started_apart(tiny("gemma2"), *TINY, role_options={"generation": generation}) as service:

        def reply(number, salt):
            extra = kinds[number % len(kinds)] | {"cache_salt": salt}
            fields = {"temperature": 1, "seed": number, "logprobs": 2, "extra_body": extra}
            return service.complete(random_prompt(5 + 4 * number, number), 48, **fields).choices[0]

        alone = [reply(number, "alone") for number in range(9)]
        with ThreadPoolExecutor(9) as threads:
            together = list(threads.map(reply, range(9), ["together"] * 9))
        assert together == alone
        assert all(re.fullmatch(regex, choice.text) for choice in together[:: len(kinds)])
        assert metrics(service.worker_url("generation"))["preemptions_total",]
        service.assert_clean()
