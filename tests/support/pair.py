"""Both real roles in one process, on a fake clock and a link that a test can pause, break and tamper with."""

from collections import deque
from dataclasses import dataclass, field

import torch

from support.audit import audit
from support.reference import Answer
from transom.proto.codec import decode, encode
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.tokens import token_buffer
from transom.services.context.role import ContextRole
from transom.services.engine.options import WorkerOptions
from transom.services.engine.scheduler import Sequence
from transom.services.engine.startup.loading import Task, load_model
from transom.services.engine.worker import role_config
from transom.services.generation.role import GenerationRole
from transom.services.kvcache.keys import Keys
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.models.ranks import Ranks
from transom.transceiver import link
from transom.transceiver.link import Route

DEFAULTS = {"device": "cpu", "dtype": "float32", "threads": 1, "tokens_per_block": 4, "kv_cache_size": "1MiB"}
TIMEOUT = WorkerOptions().transfer_timeout


@dataclass
class Page:
    """A posted send. As over real UCX, its bytes are read from the sender's pool only when it arrives."""

    number: int
    source: link.Part


class Side:
    def __init__(self, name, make_role, model, max_model_len=None, **options):
        options = WorkerOptions(**DEFAULTS | options)
        task = Task(name, find_checkpoint(str(model), None), options, max_model_len)
        loaded = load_model(task, Ranks())
        self.address = name.encode()
        self.role = make_role(loaded.scheduler, role_config(task, loaded, (self.address,), {}))
        self.runner = loaded.runner
        self.frozen = False
        self.inbox = deque()
        self.expected = {}
        self.sends_in_flight = set()
        self.sent = []
        self.steps = []

    def view(self, part):
        return self.runner.pool.flatten(2, 3)[part.page][part.cut]

    def step(self, now):
        # Whatever reads a freed or unwritten slot gets NaN, which not even a zero weight hides.
        self.runner.pool[torch.tensor(self.role.cache.arena.free_pages, dtype=torch.long)] = torch.nan
        if step := self.role.next_step(now):
            self.steps.append(step)
            self.role.on_step(step, self.runner.run(step), now)
        if disk := self.runner.block_copier.disk:
            disk.wait()
        return step is not None


@dataclass
class Client:
    prompt: list[int]
    outputs: list = field(default_factory=list)
    stream: object = None

    @property
    def answer(self):
        assert self.outputs and self.outputs[-1].finish, "the request has not finished"
        return Answer([token.id for token in self.outputs], [token.logprob for token in self.outputs])


class Pair:
    def __init__(self, model, context=None, generation=None, **options):
        """`options` are for both workers; `context` and `generation` override them, or the model, for one."""
        self.context = Side("context", ContextRole, **{"model": model} | options | (context or {}))
        self.generation = Side("generation", GenerationRole, **{"model": model} | options | (generation or {}))
        self.now = 0.0
        self.tamper = lambda item: item
        """Sees each message or Page as it arrives. It may change it, or return None to lose it."""

    def submit(self, prompt, max_tokens=4, remote=True, temperature=0.0, seed=0, sampling=None, **fields):
        request = GenerateRequest(
            prompt=token_buffer(prompt).tobytes(),
            max_tokens=max_tokens,
            sampling=Sampling(seed=seed, temperature=temperature, **sampling or {}),
            **{"remote_prefill": remote, "contexts": (self.context.role.config.info,)} | fields,
        )
        self.generation.role.check(request)
        client = Client(prompt)
        client.stream = self.generation.role.submit(request, client.outputs.append, self.now)
        return client

    def answer(self, prompt, **fields):
        client = self.submit(prompt, **fields)
        self.run()
        return client.answer

    def warm(self, side, prompt):
        """Leave the prompt's KV in one side's cache, and not in the other's."""
        if side == "generation":
            return self.answer(prompt, max_tokens=1, remote=False)
        role = self.context.role
        role.scheduler.add(sequence := Sequence(Keys(token_buffer(prompt), role.layout.tokens_per_block, role.scope)))
        while step := role.next_step(self.now):
            self.context.runner.run(step)
            role.scheduler.advance(sequence, step.chunks[0].end)
        role.scheduler.finish(sequence)

    def run(self, until=lambda: False):
        """Go on until `until` holds, or nothing more happens without time passing."""
        for _ in range(100_000):
            if until() or not self._turn():
                return
        raise AssertionError("the workers never came to rest")

    def wait(self, seconds):
        for _ in range(round(seconds / TIMEOUT * 10)):
            self.now += TIMEOUT / 10
            for side in (self.context, self.generation):
                if not side.frozen:
                    side.role.on_tick(self.now)
            self.run()

    @property
    def failures(self):
        return self.generation.role.remote_prefill_failures

    @property
    def blocks_moved(self):
        assert self.context.role.totals.blocks == self.generation.role.totals.blocks
        return self.generation.role.totals.blocks

    def assert_clean(self):
        for side in (self.context, self.generation):
            cache, scheduler = side.role.cache, side.role.scheduler
            audit(cache, leases=[])
            assert cache.arena.available_pages == cache.arena.page_count
            assert not (side.role.transfers or scheduler.waiting or scheduler.receiving or scheduler.running)
            assert not side.expected

    def _turn(self):
        busy = False
        for side, peer in ((self.generation, self.context), (self.context, self.generation)):
            if not side.frozen:
                busy |= side.step(self.now)
                if side.inbox:
                    busy = True
                    self._deliver(side, peer, side.inbox.popleft())
                for action in side.role.take_actions():
                    busy = True
                    self._perform(side, peer, action)
        return busy

    def _perform(self, side, peer, action):
        match action:
            case link.SendMessage(route, message):
                side.sent.append(message)
                peer.inbox.append((route.transfer_id, decode(encode(message), type(message))))
            case link.SendPages(route, pages):
                for number, page in pages.items():
                    side.sends_in_flight.add((route, number))
                    peer.inbox.append((route.transfer_id, Page(number, page)))
            case link.ExpectPages(route, pages):
                side.expected[route.transfer_id] = dict(enumerate(pages))
            case link.StopExpecting(route):
                del side.expected[route.transfer_id]
                side.inbox.append(link.Drained(route))
            case link.Disconnect(address, reason):
                side.inbox.append(link.PeerLost(address, reason))
                side.inbox += [link.PagesEnded(route, (number,), "cancelled") for route, number in side.sends_in_flight]
                side.sends_in_flight.clear()

    def _deliver(self, side, peer, item):
        if not isinstance(item, tuple):
            return side.role.on_event(item, self.now)
        route, content = Route(peer.address, item[0]), self.tamper(item[1])
        if isinstance(content, Page):
            target = side.expected.get(route.transfer_id, {}).pop(content.number, None)
            if target is not None:
                side.view(target).copy_(peer.view(content.source))
                side.role.on_event(link.PagesEnded(route, (content.number,)), self.now)
            if (send := (Route(side.address, route.transfer_id), content.number)) in peer.sends_in_flight:
                peer.sends_in_flight.remove(send)
                peer.inbox.append(link.PagesEnded(send[0], (content.number,)))
        elif content is not None:
            side.role.on_event(link.MessageReceived(route, content), self.now)
