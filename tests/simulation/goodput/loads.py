"""Loads, and how many of their requests a fleet serves well."""

import random
from typing import NamedTuple

import numpy as np

from simulation.device import VOCAB
from simulation.goodput.hardware import TimedWorld
from simulation.world import Client
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.tokens import token_buffer
from transom.services.router.admin.balancing.balancer import Balancer

WORKERS = 4
TTFT_TARGET_SECONDS = 5.0
ITL_TARGET_SECONDS = 0.08
"""For the mean of a request's gaps."""
STALL_SECONDS = 0.5
PATIENCE_SECONDS = 2 * TTFT_TARGET_SECONDS
"""Then a client without a token hangs up, so that one phase's overload does not spoil the next."""


class Traffic(NamedTuple):
    prompt_tokens: tuple[int, int]
    reply_tokens: tuple[int, int]
    full_rate: float
    """The requests a second that would fill the workers of the busier role, in the best split that has both."""


LONG_PROMPTS = Traffic((2000, 4000), (16, 48), full_rate=3.0)
LONG_REPLIES = Traffic((200, 800), (400, 1200), full_rate=3.4)
BOTH_LONG = Traffic((1000, 3000), (100, 500), full_rate=2.7)


class Outcome(NamedTuple):
    requests: int
    good: int
    """Those that met both targets."""
    without_stall: int
    """Those of them that also never paused for long."""
    splits: list[tuple[float, int]]
    """For each change of role, its time and the number of context workers after it."""


def arrivals(seed, phases, phase_seconds, utilization):
    """Yield each request's time and the request. They are the same for every fleet, and share no prefix."""
    rng, now = random.Random(seed), 0.0
    for number, traffic in enumerate(phases, start=1):
        while (now := now + rng.expovariate(utilization * traffic.full_rate)) < number * phase_seconds:
            prompt = token_buffer(rng.choices(range(VOCAB), k=rng.randint(*traffic.prompt_tokens))).tobytes()
            reply_tokens = rng.randint(*traffic.reply_tokens)
            yield now, GenerateRequest(prompt=prompt, max_tokens=reply_tokens, sampling=Sampling(seed=0), can_move=True)
        now = number * phase_seconds


def serve(seed, requests, contexts, balances=False, tokens_per_step=8192, good_needed=0):
    """Return the Outcome, or None as soon as too many requests are late for `good_needed` of them to be good."""
    world = TimedWorld(seed, contexts, WORKERS - contexts, tokens_per_step)
    clock, splits, late, ended = world.clock, [], [], []
    balancer = Balancer(world.fleet)

    def balance():
        if decision := balancer.on_tick(clock.now):
            world.change_role(decision.worker, decision.role)
            splits.append((round(clock.now), len(world.fleet.contexts) + (1 if decision.role == "context" else -1)))

    def ask(client):
        world.ask(client)
        clock.after(TTFT_TARGET_SECONDS, lambda: client.tokens or late.append(client))
        clock.after(PATIENCE_SECONDS, lambda: client.tokens or world.cancel(client))

    def is_hopeless():
        return len(clients) - len(late) < good_needed

    if balances:
        clock.every(1.0, balance)
    clients = [Client(request, on_end=ended.append) for _, request in requests]
    for (at, _), client in zip(requests, clients, strict=True):
        clock.after(at, ask, client)
    clock.run(requests[-1][0] + 600, until=lambda: len(ended) == len(clients) or is_hopeless())
    if is_hopeless():
        return None
    assert all(client.endings == ["finished"] for client in clients if client.tokens), "a stream was lost"
    gaps = [np.diff(client.token_times) for client in set(clients).difference(late)]
    good = [each for each in gaps if each.mean() <= ITL_TARGET_SECONDS]
    return Outcome(len(clients), len(good), sum(each.max() <= STALL_SECONDS for each in good), splits)
