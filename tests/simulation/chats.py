"""`python -m simulation.chats`: how many tokens each way of routing recomputes, with 64 workers short of memory."""

import logging

from simulation.clock import Clock
from simulation.world import Client, Shape, World
from transom.kvcache import Layout
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.tokens import token_buffer

LAYOUT = Layout([1024] * 52 + [None] * 10, 16, 128, 2, 32)  # Gemma-3-27B
CACHE_BYTES = 12 << 30
TURNS, REPLY_TOKENS = 6, 48


def recomputed_tokens(policy, ignores_windows=False, workers=64, chats_per_worker=4, peer_reads="never"):
    """Also returns the tokens that had to be computed, since no worker had seen them."""
    clock = Clock(0)
    shape = Shape(
        LAYOUT, CACHE_BYTES // LAYOUT.page_bytes, 16_384, 8192, lambda n: 0.025 + n / 8000, {"scratch": True}, False
    )
    world = World(clock, shape, workers // 2, workers // 2, policy, "auto", peer_reads=peer_reads)
    if ignores_windows:
        world.routing.specs = [spec for spec in world.routing.specs if spec.keeps_all]
    script = Clock(1).random

    def text(shortest, longest):
        return script.choices(range(1000), k=script.randint(shortest, longest))

    systems = [text(1500, 3000) for _ in range(workers // 8)]
    chats = [
        (script.choice(systems), [(script.uniform(5, 40), text(200, 1200)) for _ in range(TURNS)])
        for _ in range(workers * chats_per_worker)
    ]

    def take_turn(history, turns):
        if turns:
            (pause, question), *later = turns
            request = GenerateRequest(
                prompt=token_buffer(history + question).tobytes(), max_tokens=REPLY_TOKENS, sampling=Sampling(seed=0)
            )
            clock.after(
                pause, world.ask, Client(request, lambda done: take_turn(history + question + done.tokens, later))
            )

    for chat in chats:
        take_turn(*chat)
    while sum(bool(client.endings) for client in world.clients) < len(chats) * TURNS:
        clock.run(10)
    # A few fail, since this network reorders messages.
    failures = sum(worker.engine.stats.remote_prefill_failures for worker in world.workers.values())
    assert failures < len(world.clients) / 20
    needed = sum(map(len, systems)) + sum(len(question) for _, turns in chats for _, question in turns)
    return sum(worker.device.prefilled_tokens for worker in world.workers.values()) - needed, needed


if __name__ == "__main__":
    logging.disable()
    for name, arguments in {
        "round-robin": ["round-robin"],
        "cache, ignoring windows": ["cache", True],
        "cache": ["cache"],
    }.items():
        recomputed, needed = recomputed_tokens(*arguments)
        print(f"{name}: {recomputed:,} tokens recomputed, beside {needed:,} new ones", flush=True)
