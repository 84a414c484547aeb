"""A small fleet on a network that loses nothing, for scenarios that are written out."""

from simulation.clock import Clock
from simulation.world import Client, Shape, World
from transom.kvcache import Layout
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.tokens import token_buffer

STEP_SECONDS = 0.1
"""Too long for steps to be overlapped, as on a CPU with a real model."""
TOKENS_PER_BLOCK = 16


def calm_world(contexts, generations, seed=0, pool_tokens=1 << 18, step_seconds=STEP_SECONDS, **limits):
    clock = Clock(seed)
    clock.latency = lambda: 0.001
    layout = Layout([None], 1, 1, 1, TOKENS_PER_BLOCK)
    limits = {
        "tokens_per_step": 512,
        "sequences": 64,
        "transfers": 32,
        "cache_options": {},
        "is_tracked": False,
    } | limits
    pages = pool_tokens // TOKENS_PER_BLOCK
    shape = Shape(layout, pages, pool_tokens, step_seconds=lambda _: step_seconds, **limits)
    return World(clock, shape, contexts, generations, "cache", 0)


def checked_world(
    layout, contexts=0, generations=1, pages=400, max_local_prefill=0, cache_options=None, peer_reads="auto", **limits
):
    """Its workers overlap their steps, and fail if one reads what it should not."""
    clock = Clock(0)
    clock.latency = lambda: 0.001
    limits = {"tokens_per_step": 64, "step_seconds": lambda _: 0.01} | limits
    shape = Shape(layout, pages, layout.longest_sequence(pages, 2000), cache_options=cache_options or {}, **limits)
    return World(clock, shape, contexts, generations, "cache", max_local_prefill, peer_reads=peer_reads)


def ask(world, prompt, max_tokens=1, on_end=lambda client: None, preferred=None, **fields):
    """Send a request. `prompt` is its tokens, or how many random ones it has."""
    if isinstance(prompt, int):
        prompt = world.clock.random.choices(range(1, 1000), k=prompt)
    fields = {"sampling": Sampling(seed=0)} | fields
    client = Client(GenerateRequest(prompt=token_buffer(prompt).tobytes(), max_tokens=max_tokens, **fields), on_end)
    world.ask(client, preferred)
    return client


def seconds_until(world, condition, limit=3600):
    began_at = world.clock.now
    world.clock.run(limit, until=condition)
    assert condition(), f"it has not happened in {limit} s"
    return world.clock.now - began_at


def steps_until(world, condition):
    return seconds_until(world, condition) / STEP_SECONDS


def have_ended(clients):
    return lambda: all(client.endings for client in clients)
