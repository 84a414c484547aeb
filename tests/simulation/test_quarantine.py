"""A request that kills workers costs two at most, and those that ran beside it succeed."""

import pytest

from simulation.clients import check_answer
from simulation.scenes import ask, calm_world, have_ended, seconds_until
from simulation.worker import TIMEOUT
from support.steps import spans_of
from transom.proto.generate import Sampling
from transom.services.router.fleet.convictions import REFUSED_FOR_SECONDS

POISON = [0, *range(1, 40)]


def poison(world, position):
    """Kill each worker that computes this position of a sequence that begins with 0. Returns the list of the dead."""
    dead = []

    def before_step(member, step):
        spans = spans_of(step, world.workers[member].engine.scheduler)
        if any(sequence.tokens[0] == 0 and start <= position < end for sequence, start, end in spans):
            dead.append(member.role)
            world.kill(member)

    world.before_step = before_step
    return dead


def ask_bystanders(world, count=20):
    random = world.clock.random
    for _ in range(count):
        world.clock.after(random.uniform(0, 0.3), ask, world, random.randrange(2, 900), random.randrange(1, 60))


def assert_only_poison_failed(world):
    world.clock.run(1)
    seconds_until(world, have_ended(world.clients))
    for client in world.clients:
        is_poison = client.request.prompt.startswith(bytes(4))
        assert client.endings in ([["failed"], ["refused"]] if is_poison else [["finished"]])
        check_answer(client)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("max_local_prefill", [0, 64], ids=["remote", "local"])
def test_a_prompt_that_crashes_every_prefill_leaves_two_and_two_serving(seed, max_local_prefill):
    world = calm_world(2, 2, seed, step_seconds=0.01)
    world.routing._max_local_prefill = max_local_prefill
    dead = poison(world, position=5)
    ask_bystanders(world)
    world.clock.after(0.1, ask, world, POISON)
    assert_only_poison_failed(world)
    assert dead == ["generation" if max_local_prefill else "context", "context"]
    assert sum(bool(client.losses) for client in world.clients) > 1

    later = ask(world, 100)
    seconds_until(world, have_ended([later]))
    assert later.endings == ["finished"]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("n", [1, 8])
def test_a_request_that_crashes_in_mid_reply_costs_two_workers_for_all_its_choices(seed, n):
    world = calm_world(2, 5, seed, step_seconds=0.01)
    dead = poison(world, position=len(POISON) + 20)
    ask_bystanders(world)
    for choice in range(n):
        ask(world, POISON, 50, preferred=world.fleet.generations[0], sampling=Sampling(seed=0, choice=choice))
    assert_only_poison_failed(world)
    assert dead == ["generation"] * 2


def test_a_convicted_request_is_refused_for_a_while_whatever_its_seed():
    world = calm_world(4, 1)
    dead = poison(world, position=5)
    seconds_until(world, have_ended([ask(world, POISON)]))
    assert ask(world, POISON, 9, sampling=Sampling(seed=1)).endings == ["refused"]
    assert not ask(world, POISON[1:]).endings
    assert len(dead) == 2
    world.clock.run(REFUSED_FOR_SECONDS + 1)
    assert not ask(world, POISON).endings


def test_workers_that_die_together_convict_nobody():
    world = calm_world(2, 3)
    for _ in range(12):
        ask(world, 3000, 40)
    world.clock.run(1)
    for member in [*world.fleet.contexts, *world.fleet.generations[:2]]:
        world.kill(member)
    assert_only_poison_failed(world)


def test_workers_that_are_cut_off_but_answer_polls_convict_nobody():
    world = calm_world(2, 1)
    world.network.cut.update(world.workers[member].address for member in world.fleet.contexts)
    client = ask(world, 100)
    assert_only_poison_failed(world)
    assert client.losses == 2


@pytest.mark.parametrize("first", ["cut off", "dead"])
def test_a_context_worker_that_is_cut_off_costs_the_suspects_one_timeout_together(first):
    world = calm_world(2, 1, step_seconds=0.002)
    world.network.cut.update(world.workers[member].address for member in world.fleet.contexts)
    clients = [ask(world, 100) for _ in range(32)]
    if first == "dead":
        world.kill(world.fleet.contexts[0])
    assert seconds_until(world, have_ended(clients)) < 4 * TIMEOUT
    assert_only_poison_failed(world)


@pytest.mark.parametrize("role", ["context", "generation"])
def test_workers_that_end_their_drain_one_after_another_need_no_trials(role):
    world = calm_world(3, 3)
    client = ask(world, 30_000, 40)
    for _ in range(2):
        world.clock.run(0.5)
        placement = client.connection.placement
        member = placement.contexts[0] if role == "context" else placement.generation
        world.workers[member].is_draining = True
        world.poll(member)
        world.kill(member)
        seconds_until(world, lambda placement=placement: client.connection and client.connection.placement != placement)
    assert_only_poison_failed(world)
    assert (client.losses, client.trials) == (2, 0)


@pytest.mark.parametrize("limits", [{"pool_tokens": 4096}, {"sequences": 1}], ids=str)
def test_a_trial_that_does_not_fit_preempts_rather_than_hold_up_the_other_suspects(limits):
    world = calm_world(0, 2, **limits)
    lost, survivor = world.fleet.generations
    running = ask(world, 2000, 2000, preferred=survivor)
    large = ask(world, 3000, 20, preferred=lost)
    small = [ask(world, 20, 20, preferred=lost) for _ in range(5)]
    world.clock.run(0.3)
    world.kill(lost)
    assert seconds_until(world, lambda: all(client.trials for client in [large, *small])) < 10
    assert not running.endings
    assert_only_poison_failed(world)


def test_a_death_in_decode_and_then_one_in_prefill_convict_nobody():
    world = calm_world(2, 2)
    client = ask(world, 3000, 40)
    seconds_until(world, lambda: client.tokens)
    world.kill(client.connection.placement.generation)
    seconds_until(world, lambda: client.trials)
    world.kill(client.connection.placement.contexts[0])
    assert_only_poison_failed(world)
    assert client.losses == 2


def test_a_stream_that_has_been_cleared_survives_any_number_of_deaths():
    world = calm_world(0, 6)
    client = ask(world, 30, 90)
    for death in range(1, 6):
        seconds_until(world, lambda death=death: len(client.tokens) >= 10 * death)
        world.kill(client.connection.placement.generation)
    assert_only_poison_failed(world)


def test_a_trial_goes_before_the_queue_since_other_suspects_wait_for_it():
    world = calm_world(0, 2)
    lost, survivor = world.fleet.generations
    suspect = ask(world, 2000, 900, preferred=lost)
    queue = [ask(world, 1000, preferred=survivor) for _ in range(50)]
    seconds_until(world, lambda: suspect.tokens)
    world.kill(lost)
    seconds_until(world, lambda: len(suspect.tokens) > 9)
    assert sum(not client.endings for client in queue) > 25
