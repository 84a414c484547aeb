"""Both kinds of worker in one process, on a fake clock and a link that a test can pause, break and tamper with."""

from collections import deque
from dataclasses import dataclass, field

import torch

from support.audit import audit
from support.reference import Answer
from support.steps import spans_of
from support.store import use_store
from support.suspension import start, suspend
from transom.proto.codec import decode, encode
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.prompt import Prompt
from transom.proto.tokens import token_buffer
from transom.services.context.sender import KvSender
from transom.services.engine.adapters.loader import AdapterLoader
from transom.services.engine.engine import Engine
from transom.services.engine.execution.rendezvous import Rendezvous
from transom.services.engine.loop import StepLoop
from transom.services.engine.options import WorkerOptions
from transom.services.engine.sequence import Sequence
from transom.services.engine.startup.loading import link_converter, load_model
from transom.services.engine.startup.task import Task
from transom.services.engine.worker import engine_config
from transom.services.generation.outlet import SingleStreamOutlet
from transom.services.generation.validation import check_request
from transom.services.kvcache.directory import Tier
from transom.services.kvcache.keys import prompt_keys
from transom.services.kvcache.tiers import CopyOut
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.worker.roles import Roles
from transom.transceiver import link
from transom.transceiver.link import Route
from transom.transceiver.spans import Expected, Span

DEFAULTS = {"device": "cpu", "dtype": "float32", "threads": 1, "tokens_per_block": 4, "kv_cache_size": "1MiB"}
TIMEOUT = WorkerOptions().transfer_timeout


@dataclass
class Page:
    """A posted message of slices. As over real UCX, they are read from the sender's pool only when it arrives."""

    number: int
    source: Span


class Side:
    """A worker without its servers and threads. It is the runtime of its own step loop."""

    def __init__(self, pair, name, model, max_model_len=None, max_loras=8, **options):
        options = WorkerOptions(**DEFAULTS | options)
        task = Task(name, find_checkpoint(str(model), None), options, max_model_len, max_loras=max_loras)
        loaded = load_model(task, Rendezvous())
        self.address = name.encode()
        first_transfer_id = 1 if name == "generation" else 1 << 20
        self.engine = Engine(loaded.scheduler, engine_config(task, loaded, (self.address,), {}), first_transfer_id)
        self.roles = Roles(self.engine)
        self.store = use_store(self.engine, loaded)
        self.runner = loaded.runner
        self.adapter_loader = AdapterLoader(task, loaded)
        self._converter = link_converter(task, loaded)
        self.loop = StepLoop(self.engine, self, options.step_timeout, not options.no_async_scheduling)
        self.frozen = False
        self.inbox = deque()
        self.outbox = deque()
        self.expected = {}
        self.sends_in_flight = {}
        self.sent = []
        self.steps = []
        """Those that have run. `spans` has the spans of each."""
        self.spans = []
        self.queued = deque()
        self.discarded_tokens = 0
        """Those that ran for a sequence which had ended while they were in flight."""
        self._pair = pair
        self._running_loop = start(self.loop)

    def rows(self, span):
        """The pool as `span.rows()` indexes it."""
        return self.runner.pool.view(-1).unfold(0, span.cut.row_bytes, span.cut.step_bytes)

    def pack(self, span):
        """The span's bytes on the link."""
        if span.conversion is None:
            return self.rows(span)[span.rows()].view(-1)
        packed = torch.empty(span.size_bytes, dtype=torch.uint8, device=self.runner.pool.device)
        self._converter.gather(span, packed)
        return packed

    def unpack(self, packed, span):
        packed = packed.to(self.runner.pool.device)
        if span.conversion is None:
            self.rows(span)[span.rows()] = packed.view(-1, span.cut.row_bytes)
        else:
            self._converter.scatter(packed, span)

    def step(self):
        """Go once round the step loop. Returns whether there was a step to run."""
        if not self.queued:
            self._poison(self.engine.cache.arena.free_pages)
        steps_before = len(self.steps)
        self._running_loop.send(None)
        if self.runner.block_copier.disk:
            self.runner.block_copier.disk.wait()
        has_store_news = self.store is not None and self.store.settle()
        return len(self.steps) > steps_before or has_store_news

    def now(self):
        return self._pair.now

    def wake(self):
        """The pair gives each side a turn whether or not it was woken."""

    async def until_woken(self):
        await suspend()

    def launch_forward(self, step):
        """A step runs as late as it can, so that what happens while it is in flight gets the chance to spoil it."""
        self.queued.append((spans_of(step, self.engine.scheduler), set(self.engine.cache.arena.free_pages)))

    async def launch_sampling(self, step):
        spans, free_at_launch = self.queued.popleft()
        self.steps.append(step)
        self.spans.append(spans)
        self.discarded_tokens += sum(span.end - span.start for span in spans if span.sequence.lease is None)
        # The clock is fake, so the device's is too.
        result = self.runner.run(step)._replace(device_seconds=0.0)
        # Whatever reads a freed or unwritten slot gets NaN, which not even a zero weight hides.
        self._poison(free_at_launch.intersection(self.engine.cache.arena.free_pages))
        return result

    def _poison(self, pages):
        # An evicted page is free at once, but is copied out only by the next step that can be scheduled.
        moves = [move for move in self.engine.cache.tiers.moves if getattr(move, "source", None) is Tier.DEVICE]
        pages = set(pages).difference(*(move.source_pages for move in moves))
        pages.difference_update(*(move.pages for move in self.engine.cache.tiers.moves if isinstance(move, CopyOut)))
        # Bytes of all ones are NaN in every type, also as the scale of a row of 8-bit KV.
        self.runner.pool[torch.tensor(list(pages), dtype=torch.long)] = 0xFF

    def perform(self, actions):
        self.outbox += actions


class CacheWarmer(KvSender):
    """Prefills as a context worker does, but for nobody."""

    def on_chunk_computed(self, chunk, samples, now):
        self._engine.scheduler.advance(chunk.sequence, chunk.end)
        if chunk.end == len(chunk.sequence.tokens):
            self._engine.finish(chunk.sequence)


@dataclass
class Client:
    prompt: list[int]
    outputs: list = field(default_factory=list)
    stream: object = None

    @property
    def answer(self):
        assert self.outputs and getattr(self.outputs[-1], "finish", None), f"it has not finished: {self.outputs[-1:]}"
        return Answer([token.id for token in self.outputs], [token.logprob for token in self.outputs])


class Pair:
    def __init__(self, model, context=None, generation=None, **options):
        """`options` are for both workers; `context` and `generation` override them, or the model, for one.

        The context worker has --fixed-role unless told otherwise, so that each model is loaded in both ways.
        """
        self.context = Side(self, "context", **{"model": model, "fixed_role": True} | options | (context or {}))
        self.generation = Side(self, "generation", **{"model": model} | options | (generation or {}))
        self.now = 0.0
        self.tamper = lambda item: item
        """Sees each message or Page as it arrives. It may change it, or return None to lose it."""
        self.message_bytes = 3 * self.context.engine.layout.page_bytes
        """The link's limit, which is small so that even a tiny model's transfer has several messages."""

    @property
    def generator(self):
        return self.generation.roles.generator

    def swap_roles(self):
        """Each worker takes the other's role, and its name here. The pair must have `fixed_role=False`."""
        self.context, self.generation = self.generation, self.context
        self.context.roles.change("context")
        self.generation.roles.change("generation")

    def add_adapter(self, folder):
        """Load it on both sides. Returns its digest, which `submit` takes as `adapter`."""
        for side in (self.context, self.generation):
            adapter = side.adapter_loader.read(str(folder))
            side.engine.adapters.add(adapter)
        return adapter.digest

    def submit(
        self, prompt, max_tokens=4, remote=True, temperature=0.0, seed=0, sampling=None, constraint=None, **fields
    ):
        """`fields` are those of a GenerateRequest, such as `tiles`."""
        request = GenerateRequest(
            prompt=token_buffer(prompt).tobytes(),
            max_tokens=max_tokens,
            sampling=Sampling(seed=seed, temperature=temperature, **sampling or {}),
            **{"remote_prefill": remote, "contexts": (self.context.engine.info,)} | fields,
        )
        check_request(request, self.generation.engine.config)
        client = Client(prompt)
        client.stream = self.generator.submit(
            request, SingleStreamOutlet(client.outputs.append), 0, self.now, constraint
        )
        return client

    def answer(self, prompt, **fields):
        client = self.submit(prompt, **fields)
        self.run()
        return client.answer

    def warm(self, side, prompt, tiles=()):
        """Leave the prompt's KV in one side's cache, and not in the other's."""
        if side == "generation":
            return self.answer(prompt, max_tokens=1, remote=False, tiles=tiles)
        engine = self.context.engine
        keys = prompt_keys(
            Prompt(token_buffer(prompt), tiles=tiles),
            engine.scope,
            engine.layout.tokens_per_block,
            engine.info.looks_ahead,
        )
        engine.add(Sequence(keys, tiles=tiles), CacheWarmer(engine))
        steps_before = len(self.context.steps)
        self.run()
        del self.context.steps[steps_before:], self.context.spans[steps_before:]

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
                    side.loop.on_tick()
            self.run()

    @property
    def failures(self):
        return self.generation.engine.stats.remote_prefill_failures

    @property
    def blocks_moved(self):
        assert self.context.engine.stats.transfers.blocks == self.generation.engine.stats.transfers.blocks
        return self.generation.engine.stats.transfers.blocks

    def assert_clean(self):
        for side in (self.context, self.generation):
            cache, scheduler = side.engine.cache, side.engine.scheduler
            audit(cache, leases=[])
            assert cache.arena.available_pages == cache.arena.page_count
            assert not (side.engine.open_transfers or scheduler.waiting or scheduler.receiving or scheduler.running)
            assert not side.expected and not side.engine.adapters.sequences

    def _turn(self):
        busy = False
        for side, peer in ((self.generation, self.context), (self.context, self.generation)):
            if not side.frozen:
                busy |= side.step()
                if side.inbox:
                    busy = True
                    self._deliver(side, peer, side.inbox.popleft())
                while side.outbox:
                    busy = True
                    self._perform(side, peer, side.outbox.popleft())
        return busy

    def _perform(self, side, peer, action):
        match action:
            case link.SendMessage(route, message):
                side.sent.append(message)
                peer.inbox.append((route.transfer_id, decode(encode(message), type(message))))
            case link.SendPages(route, spans, message_bytes):
                for span in spans:
                    for message in span.messages(min(message_bytes, self.message_bytes)):
                        side.sends_in_flight[route, message.numbers[0]] = tuple(message.numbers)
                        peer.inbox.append((route.transfer_id, Page(message.numbers[0], message)))
            case link.ExpectPages(route, spans):
                side.expected[route.transfer_id] = Expected(spans)
            case link.StopExpecting(route):
                del side.expected[route.transfer_id]
                side.inbox.append(link.Drained(route))
            case link.Disconnect(address, reason):
                side.inbox.append(link.PeerLost(address, reason))
                for (route, _), numbers in side.sends_in_flight.items():
                    side.inbox.append(link.PagesEnded(route, numbers, "cancelled"))
                side.sends_in_flight.clear()

    def _deliver(self, side, peer, item):
        if not isinstance(item, tuple):
            return side.loop.on_link_events([item])
        route, content = Route(peer.address, item[0]), self.tamper(item[1])
        if isinstance(content, Page):
            self._land(side, peer, route, content)
            senders_route = Route(side.address, route.transfer_id)
            numbers = peer.sends_in_flight.pop((senders_route, content.number), None)
            if numbers:
                peer.inbox.append(link.PagesEnded(senders_route, numbers))
        elif content is not None:
            side.loop.on_link_events([link.MessageReceived(route, content)])

    def _land(self, side, peer, route, page):
        expected = side.expected.get(route.transfer_id, Expected(()))
        claim = expected.claim(page.number, page.source.size_bytes, self.message_bytes)
        if claim is None:
            return
        target, fault = claim
        if not fault:
            side.unpack(peer.pack(page.source), target)
        side.loop.on_link_events([link.PagesEnded(route, tuple(target.numbers), fault)])
