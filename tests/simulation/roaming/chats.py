"""Chats whose replies are long enough to move, and whose turns can find their prefix on another worker."""

from functools import partial

from simulation.clients import random_prompt
from simulation.device import salted
from simulation.world import Client
from transom.proto.adapters import BASE
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.retention import RetentionRange
from transom.proto.tokens import token_buffer

SALTS = (b"", b"pepper")
REPLY_LENGTHS = ((1, 8), (12, 24), (24, 40))
STOP_TOKENS = tuple(range(30))
LAST_TURN_AT = 6.0


def add_chat(world, crowded=None):
    """It may begin like an earlier one, also if that has another salt or adapter.

    With `crowded`, its first turn goes to that worker, and moves only if that is full, drains or changes role.
    """
    random, shape = world.clock.random, world.shape
    earlier = random.choice(world.clients) if world.clients else None
    settings = {"salt": random.choice(SALTS), "adapter": random.choice([BASE, *shape.adapters])}
    if earlier and random.random() < 0.3:
        settings = {"salt": earlier.request.salt, "adapter": earlier.request.adapter}
    shared = earlier.text[: random.randrange(2, 24)] if earlier else []
    _take_turn(world, shared, earlier.request.tiles if earlier else (), settings, crowded)


def _take_turn(world, history, earlier_tiles, settings, crowded=None):
    def on_end(client):
        pause = random.choice([0, 0.01, 0.3, 1.2])
        if len(client.text) < longest - 4 and clock.now + pause < LAST_TURN_AT and random.random() < 0.5:
            clock.after(pause, _take_turn, world, client.text, tiles, settings)

    clock, random, longest = world.clock, world.clock.random, world.shape.longest
    prompt, tiles = random_prompt(world, history, earlier_tiles, longest - 1, 8 if history else 16)
    reply_lengths = REPLY_LENGTHS[-1] if crowded else random.choice(REPLY_LENGTHS)
    request = GenerateRequest(
        prompt=token_buffer(prompt).tobytes(),
        max_tokens=min(random.randint(*reply_lengths), longest - len(prompt)),
        sampling=Sampling(seed=random.randrange(99), stop_tokens=random.choice([(), (), STOP_TOKENS])),
        score_prompt=random.random() < 0.05,
        priority=random.choice([0, 0, 0, -1, 1]),
        parent_id=salted(random.choice([b"", b"", b"a"]), settings["salt"]),
        tiles=tiles,
        retention=_random_retention(random, len(prompt)),
        can_move=random.random() < 0.95,
        **settings,
    )
    world.ask(client := Client(request, on_end, is_slow=random.random() < 0.04), crowded)
    if random.random() < 0.1:
        clock.after(random.expovariate(random.choice([2, 20])), world.cancel, client)
    if not crowded and request.max_tokens > 4 and random.random() < 0.8:
        clock.every(random.choice([0.05, 0.05, 0.3]), partial(_ask_to_move, world, client))


def _ask_to_move(world, client):
    if client.connection and not client.arrival:
        world.router.ask_to_move(client.connection)
    return not client.endings


def _random_retention(random, prompt_length):
    end = random.randint(1, prompt_length)
    return tuple(
        RetentionRange(start=start, end=end, priority=random.choice([0, 35, 60, 100]), seconds=random.choice([0.5, 60]))
        for start, end in ((random.randrange(end), end), (prompt_length, None))
        if random.random() < 0.3
    )
