"""Races that are too narrow for a few random seeds."""

import pytest

from simulation.clients import check_answer
from simulation.faults import simulate
from simulation.models import FULL, layout_of
from simulation.scenes import ask, checked_world, have_ended, seconds_until

PROMPT = list(range(1, 10))
REPLY_TOKENS = 24
STEP_SECONDS = 0.01


def moving_client(world, source):
    client = ask(world, PROMPT, REPLY_TOKENS, preferred=source, can_move=True)
    seconds_until(world, lambda: client.tokens)
    world.router.ask_to_move(client.connection)
    return client


def check_answers(world):
    seconds_until(world, have_ended(world.clients))
    for client in world.clients:
        check_answer(client)


@pytest.mark.parametrize("steps", range(5))
def test_a_source_sends_nothing_that_it_is_computing_again_after_a_preemption(steps):
    world = checked_world(layout_of(FULL), generations=2, pages=12, cache_options={"reuse": False})
    client = moving_client(world, world.fleet.generations[0])
    seconds_until(world, lambda: client.arrival)
    source, target = client.connection.worker, client.arrival.worker
    world.network.next_delays[frozenset([source.address, target.address])] = steps * STEP_SECONDS
    source.do(source.preempt, client.connection.stream)
    ask(world, len(PROMPT), preferred=world.fleet.generations[0], priority=-1)  # It takes the freed pages.
    check_answers(world)


@pytest.mark.parametrize("steps", range(6))
def test_a_source_sends_no_block_that_another_request_is_still_fetching_from_the_host(steps):
    """The stream repeats an earlier reply, so it could share the blocks of a request that goes on from that reply."""
    world = checked_world(layout_of(FULL), generations=2, pages=24, cache_options={"host_pages": 60})
    source = world.fleet.generations[0]
    earlier = ask(world, PROMPT, REPLY_TOKENS, preferred=source)
    check_answers(world)
    ask(world, 95, preferred=source)
    check_answers(world)

    client = moving_client(world, source)
    world.clock.after(steps * STEP_SECONDS, lambda: ask(world, earlier.text, preferred=source))
    check_answers(world)
    assert client.move_outcomes == [("asked", "moved")]


def test_two_workers_that_swap_roles_do_not_wait_for_each_others_prefills():
    """Each stream takes most of its worker's pool, and so leaves no room for the other's prefill."""
    world = checked_world(layout_of(FULL), contexts=1, pages=12, can_change_role=True)
    [context], [generation] = world.fleet.contexts, world.fleet.generations
    world.network.next_delays[frozenset(worker.address for worker in world.workers.values())] = 0.1
    ask(world, 40)
    world.change_role(context, "generation")
    world.change_role(generation, "context")
    world.clock.after(0.05, ask, world, 40)
    check_answers(world)
    assert sum(worker.engine.stats.remote_prefill_failures for worker in world.workers.values())
    assert not any(client.losses for client in world.clients)


def test_a_stream_goes_on_if_the_windows_kept_for_its_handover_have_filled_the_pool():
    assert simulate(6926)["finished"]
