"""One long prompt between two simulated workers of Gemma-3-27B's shape: its messages, and what it costs their loops."""

import time
from collections import defaultdict
from typing import NamedTuple

from simulation.clock import Clock
from simulation.network import Network
from simulation.worker import VOCAB, Worker
from simulation.world import Shape
from transom.kvcache import Layout
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.tokens import token_buffer
from transom.services.engine.startup.sizing import staging_for
from transom.transceiver import link
from transom.transceiver.cache_specs import KvSpec
from transom.transceiver.sharding import Sharding
from transom.transceiver.ucx.direct_reads import Offers
from transom.transceiver.ucx.pages import PageExchange

WINDOWS, KV_HEADS = [1024] * 52 + [None] * 10, 16
PAGES = 20_000


class Cost(NamedTuple):
    messages: int
    """Of KV, from all ranks."""
    longest_seconds: dict
    """The most processor time that one call took, by the name of each timed method."""


class CountingNetwork(Network):
    """Also hands each send to a real PageExchange, for which it plays the memory and the endpoints."""

    def __init__(self, clock, layout):
        super().__init__(clock, loss_rate=0.0)
        self.messages = 0
        self.buffers = [range(staging_for(layout.page_bytes, PAGES * layout.page_bytes).buffer_bytes)]
        self._pages = PageExchange(
            memory=self, driver=None, endpoints=self, staging=None, offers=Offers(), send_message=None
        )

    def perform(self, worker, action):
        if isinstance(action, link.SendPages):
            for span in action.spans:
                self._pages.send(action.route, span, action.message_bytes)
        super().perform(worker, action)

    def as_run(self, span):
        return span

    def is_on_this_host(self, peer):
        return False

    def watch_transport(self, peer, size_bytes, on_end):
        return on_end

    def send(self, peer, buffer, tag, on_end):
        self.messages += 1


def transfer_cost(tokens, tokens_per_step, ranks=1, can_pack=True):
    clock = Clock(0)
    layout = Layout.for_sharding([KvSpec(KV_HEADS, 128, window) for window in WINDOWS], Sharding(ranks, 32), 2)
    shape = Shape(layout, PAGES, tokens + 1, tokens_per_step, lambda _: 0.01, {"scratch": True}, is_tracked=False)
    network = CountingNetwork(clock, layout)
    context, generation = (Worker(clock, network, role, role, shape) for role in ("context", "generation"))
    longest_seconds = defaultdict(float)
    _time(generation.roles.generator.receiver, "_ask_context", longest_seconds)
    _time(context.roles.sender, "_on_request", longest_seconds)
    _time(context.roles.sender, "_send_written_blocks", longest_seconds)

    info = context.engine.info
    request = GenerateRequest(
        prompt=token_buffer([index % VOCAB for index in range(tokens)]).tobytes(),
        max_tokens=1,
        sampling=Sampling(seed=0),
        remote_prefill=True,
        contexts=(info if can_pack else info.model_copy(update={"capabilities": ()}),),
    )
    outputs = []
    generation.do(generation.submit, request, outputs.append)
    clock.run(60, until=lambda: outputs)
    assert outputs and sum(generation.engine.stats.transfers.bytes), "the prefill was not remote"
    return Cost(network.messages, dict(longest_seconds))


def _time(owner, name, longest_seconds):
    method = getattr(owner, name)

    def timed(*arguments):
        started_at = time.thread_time()
        method(*arguments)
        longest_seconds[name] = max(longest_seconds[name], time.thread_time() - started_at)

    setattr(owner, name, timed)
