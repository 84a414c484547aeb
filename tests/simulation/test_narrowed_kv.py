"""Narrowed KV is reused on its own path, and on no other. The simulated memory checks each step's reads for that."""

import pytest

from simulation.precision import Precision
from simulation.scenes import ask, calm_world, have_ended, seconds_until
from transom.proto.identity import model_scope
from transom.proto.precision import KvPath
from transom.services.generation.receiver import KvReceiver

PROMPT = list(range(1, 100))
EXACT = Precision()
NARROWING = [Precision(link="fp8"), Precision(pool="int8")]


def world_of(contexts, generations):
    in_order_of_start = iter(contexts + generations)
    options = {"is_tracked": True, "choose_precision": lambda: next(in_order_of_start)}
    return calm_world(len(contexts), len(generations), pool_tokens=1024, **options)


def finish(world, prompt):
    """Returns the prompt with its reply."""
    client = ask(world, prompt, max_tokens=20)
    seconds_until(world, have_ended([client]))
    assert client.endings == ["finished"]
    world.clock.run(1.5)  # The router polls.
    return prompt + client.tokens


def blocks_received(world):
    return [sum(world.workers[member].engine.stats.transfers.blocks) for member in world.fleet.generations]


def lose_the_narrowing_context_worker(narrowing, others, is_noticed):
    world = world_of([narrowing, *others], [EXACT])
    [generation] = world.fleet.generations
    chat = finish(world, PROMPT)
    narrowed_reads = world.workers[generation].device.narrowed_reads
    assert narrowed_reads

    world.kill(world.fleet.contexts[0])
    if is_noticed:
        world.poll(world.fleet.contexts[0])
    else:
        world.network.cut.add(world.workers[world.fleet.contexts[0]].address)
        world.request_overrides = {"reports_lost_context": False}
    finish(world, chat + [1] * 40)
    assert world.workers[generation].device.narrowed_reads == narrowed_reads


@pytest.mark.parametrize("is_noticed", [False, True])
@pytest.mark.parametrize("others", [[], [EXACT]], ids=["local", "exact context"])
@pytest.mark.parametrize("narrowing", NARROWING, ids=str)
def test_a_chat_that_moves_to_an_exact_path_leaves_its_narrowed_kv_behind(narrowing, others, is_noticed):
    lose_the_narrowing_context_worker(narrowing, others, is_noticed)


@pytest.mark.parametrize("narrowing", NARROWING, ids=str)
def test_the_router_sends_a_chat_back_to_its_narrowed_kv(narrowing):
    world = world_of([narrowing], [EXACT, EXACT])
    chat = finish(world, PROMPT)
    assert blocks_received(world) == [7, 0]
    finish(world, [*chat, 1, 2, 3])
    assert blocks_received(world) == [7 + 1, 0]


def leave_the_path_out_of_the_keys(real):
    return lambda self, model: model_scope(model)


def keep_narrowed_keys_for_a_local_prefill(real):
    def take_path(self, stream, path):
        if stream.contexts_left:
            real(self, stream, path)

    return take_path


@pytest.mark.parametrize(
    ("owner", "method", "bug"),
    [
        (KvPath, "scope", leave_the_path_out_of_the_keys),
        (KvReceiver, "_take_path", keep_narrowed_keys_for_a_local_prefill),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_caught(monkeypatch, owner, method, bug):
    monkeypatch.setattr(owner, method, bug(getattr(owner, method)))
    with pytest.raises(AssertionError, match="narrowed KV was read"):
        lose_the_narrowing_context_worker(NARROWING[0], [], is_noticed=False)
