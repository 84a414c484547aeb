"""The random fleets' requests, and what each client must get."""

from simulation.device import next_token
from simulation.models import with_tiles
from simulation.world import Client
from transom.proto.adapters import BASE
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.tokens import token_buffer

STOP_TOKENS = tuple(range(100))


def add_client(world):
    """Its prompt begins with some of what an earlier client has sent and got."""
    random, shape = world.clock.random, world.shape
    earlier = random.choice(world.clients) if world.clients else None
    shared = earlier.text[: random.randrange(70)] if earlier else []
    prompt, tiles = random_prompt(world, shared, earlier.request.tiles if earlier else (), shape.longest - 1, 30)
    request = GenerateRequest(
        prompt=token_buffer(prompt).tobytes(),
        max_tokens=random.randint(1, min(shape.longest_reply, shape.longest - len(prompt))),
        sampling=Sampling(seed=random.randrange(99), stop_tokens=random.choice([(), STOP_TOKENS])),
        score_prompt=random.random() < 0.1,
        priority=random.choice([0, 0, 0, -1, 1]),
        parent_id=random.choice([b"", b"a", b"a", b"b"]),
        tiles=tiles,
        adapter=random.choice([BASE, *shape.adapters]) if shape.adapters else BASE,
    )
    world.ask(client := Client(request, is_slow=random.random() < 0.1))
    if random.random() < 0.25:
        world.clock.after(random.expovariate(random.choice([2, 20])), world.cancel, client)


def random_prompt(world, shared, earlier_tiles, longest, most_new_tokens):
    """Returns the tokens, which begin with `shared`, and the tiles."""
    random = world.clock.random
    if world.shape.vision:
        return with_tiles(random, shared, earlier_tiles, longest, world.shape.vision)
    return (shared + random.choices(range(1000), k=random.randrange(not shared, most_new_tokens)))[:longest], ()


def check_answer(client):
    assert len(client.endings) == 1, f"a request ended as {client.endings}"
    assert client.endings != ["failed"] or client.losses >= 2, "the loss of one worker failed a request"
    tokens = list(token_buffer(client.request.prompt))
    if client.tokens and client.request.score_prompt:
        assert client.scored == tokens[1:], "a score was lost or repeated"
    for token in client.tokens:
        assert token == next_token(tokens, client.request.sampling.seed), "a token was lost or repeated"
        tokens.append(token)
    stops = [token in client.request.sampling.stop_tokens for token in client.tokens]
    assert not any(stops[:-1]), "a reply went on after a stop token"
    assert client.endings != ["finished"] or stops[-1] or len(client.tokens) == client.request.max_tokens
