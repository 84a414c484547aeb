"""Nobody waits long behind others, and nobody starves. Time is the simulator's, so these count steps."""

from unittest.mock import patch

import pytest

from simulation.clients import check_answer
from simulation.scenes import ask, calm_world, have_ended, seconds_until, steps_until
from simulation.worker import TIMEOUT
from transom.proto.generate import Sampling
from transom.services.engine.scheduling import admission, fairness, scheduler
from transom.services.engine.scheduling.fairness import MOST_PASSES

either_worker = pytest.mark.parametrize("contexts", [0, 1], ids=["generation", "context"])


def scheduler_of(world, role):
    return world.workers[world.fleet.of_role(role)[0]].engine.scheduler


@either_worker
def test_a_short_prompt_shares_the_next_step_with_a_long_one(contexts):
    world = calm_world(contexts, 1)
    steps = []
    world.before_step = lambda member, step: steps.append([chunk.end - chunk.start for chunk in step.chunks])
    long = ask(world, 3000)
    seconds_until(world, lambda: len(steps) == 3)
    short = ask(world, 100)
    seconds_until(world, have_ended([short]))
    # A context worker leaves out the last token.
    assert steps[2:4] == [[512], [100 - contexts, 412 + contexts]]
    assert not long.tokens


@pytest.mark.parametrize(("tokens", "after_seconds"), [(400, 0.05), (400, 8), (20_000, 0.05)])
def test_a_short_prompt_passes_the_remote_prefills_that_wait(tokens, after_seconds):
    world = calm_world(1, 1, pool_tokens=1 << 20)
    others = [ask(world, tokens) for _ in range(160 if tokens < 1000 else 40)]
    world.clock.run(after_seconds)
    assert len(scheduler_of(world, "generation").waiting) > 8
    short = ask(world, 100)
    assert steps_until(world, have_ended([short])) < 8
    assert sum(not other.endings for other in others) >= 40


def test_a_prompt_that_is_mostly_cached_counts_as_short():
    world = calm_world(0, 1, sequences=1)
    history = list(range(1, 900))
    seconds_until(world, have_ended([ask(world, history)]))
    others = [ask(world, 300) for _ in range(9)]
    next_turn = ask(world, [*history, 7, 8, 9])
    seconds_until(world, have_ended([next_turn]))
    assert sum(bool(other.endings) for other in others) <= 1


def test_a_prompt_to_be_prefilled_locally_needs_no_transfer_slot():
    world = calm_world(1, 1, transfers=1)
    world.routing._max_local_prefill = 50
    long = ask(world, 20_000)
    world.clock.run(0.05)
    assert steps_until(world, have_ended([ask(world, 40)])) < 2
    assert not long.endings


def keep_asking(world, clients, *arguments, **fields):
    """Have each of some clients ask again whenever it has its answer. Returns the growing list of their requests."""
    asked = []

    def ask_again(_=None):
        asked.append(ask(world, *arguments, on_end=ask_again, **fields))

    for number in range(clients):
        world.clock.after(number * 0.13, ask_again)
    return asked


@either_worker
def test_what_fits_passes_what_does_not_and_the_large_one_still_gets_its_turn(contexts):
    world = calm_world(contexts, 1, pool_tokens=1600)
    running = ask(world, 900, max_tokens=300)
    seconds_until(world, lambda: running.tokens)
    large = ask(world, 1590)
    small = keep_asking(world, 3, 20, max_tokens=8)

    seconds_until(world, have_ended([running]))
    assert len(small) > 4 * MOST_PASSES and not large.tokens
    assert steps_until(world, have_ended([large])) < 20


def test_a_prompt_that_fits_only_by_sharing_starts_once_the_shared_part_is_cached():
    world = calm_world(0, 1, pool_tokens=1600)
    document = list(range(1, 1000))
    first = ask(world, [*document, 1], max_tokens=300)
    assert steps_until(world, have_ended([ask(world, [*document, 2, 3])])) < 5
    assert not first.endings


def test_a_shared_system_prompt_does_not_have_the_queue_planned_again_and_again():
    world = calm_world(0, 1, pool_tokens=1600)
    system = list(range(1, 41))
    seconds_until(world, have_ended([ask(world, system)]))
    planner = scheduler_of(world, "generation").cache.planner
    with patch.object(planner, "plan_resume", wraps=planner.plan_resume) as plan:
        clients = [ask(world, system + world.clock.random.choices(range(1000), k=500), 5) for _ in range(60)]
        seconds_until(world, have_ended(clients))
    assert plan.call_count <= 3 * len(clients)


def test_a_read_from_disk_for_a_request_that_keeps_being_passed_does_not_starve_an_older_one():
    world = calm_world(0, 1, pool_tokens=640, tokens_per_step=64, sequences=2, cache_options={"disk_bytes": 10**7})
    world.shape.is_tracked = True
    world.start(world.fleet.generations[0])
    one, other = list(range(1, 100)), list(range(200, 300))
    for prompt in (one, other, 600, 600):
        seconds_until(world, have_ended([ask(world, prompt)]))
    for max_tokens in (10, 30):
        ask(world, 5, max_tokens)
    world.clock.run(0.3)
    older = ask(world, other + [7] * 40)
    shorter = ask(world, one + [7] * 20)
    prefetcher = scheduler_of(world, "generation")._admitter._prefetcher
    seconds_until(world, lambda: prefetcher.is_busy)
    keep_asking(world, 12, 5, 8)
    seconds_until(world, have_ended([older, shorter]), limit=60)


@pytest.mark.parametrize("step_seconds", [0.1, 0.01], ids=["one step at a time", "overlapped"])
@pytest.mark.parametrize("pool_tokens", [1 << 16, 1 << 10], ids=["the batch is full", "the pool is full"])
def test_another_request_gets_a_place_among_many_choices(step_seconds, pool_tokens):
    world = calm_world(1, 1, pool_tokens=pool_tokens, step_seconds=step_seconds)
    choices = [ask(world, 40, 90, parent_id=b"many", sampling=Sampling(seed=number)) for number in range(128)]
    world.clock.run(20 * step_seconds)
    for _ in range(5):
        other = ask(world, 100, max_tokens=3)
        assert seconds_until(world, lambda other=other: other.tokens) < 8 * step_seconds
    assert scheduler_of(world, "generation").waiting
    seconds_until(world, have_ended(world.clients))
    for choice in choices:
        check_answer(choice)


def test_two_requests_with_many_choices_share_the_batch_evenly_and_then_leave_each_other_alone():
    world = calm_world(0, 1)
    for parent_id in (b"first", b"second"):
        for _ in range(128):
            ask(world, 8, 500, parent_id=parent_id)
        world.clock.run(3)
    generation = scheduler_of(world, "generation")
    assert [sequence.parent_id for sequence in generation.running].count(b"first") == 32 == generation.preemptions


@either_worker
def test_many_short_prompts_of_one_request_do_not_all_pass_a_longer_one(contexts):
    world = calm_world(contexts, 1)
    for _ in range(300):
        ask(world, 80, parent_id=b"many")
    world.clock.run(0.35)
    assert steps_until(world, have_ended([ask(world, 200)])) < 10
    assert sum(not client.endings for client in world.clients) > 200


@pytest.mark.parametrize("limits", [{"sequences": 1}, {"transfers": 1}], ids=str)
def test_waiting_requests_start_by_priority(limits):
    world = calm_world(1, 1, **limits)
    ask(world, 600)
    world.clock.run(0.05)
    ended = []
    for priority in (3, 0, -(1 << 63), 7, -1, 0):
        ask(world, 300 - len(world.clients), priority=priority, on_end=lambda client: ended.append(client.request))
    seconds_until(world, have_ended(world.clients))
    assert [request.priority for request in ended] == [-(1 << 63), -1, 0, 0, 3, 7]


@either_worker
def test_an_urgent_long_prompt_is_prefilled_before_shorter_ones(contexts):
    world = calm_world(contexts, 1)
    others = [ask(world, 2800) for _ in range(3)]
    seconds_until(world, have_ended([ask(world, 3000, priority=-1)]))
    assert not any(other.endings for other in others)


def test_a_full_pool_preempts_the_least_urgent_but_never_the_oldest():
    world = calm_world(0, 1, pool_tokens=320)
    oldest, idle, urgent = (ask(world, 60, 200, priority=priority) for priority in (9, 5, 0))
    generation = scheduler_of(world, "generation")
    seconds_until(world, lambda: generation.preemptions)
    assert [sequence.priority for sequence in generation.waiting] == [5]
    seconds_until(world, have_ended([oldest, idle, urgent]))


def test_the_longest_wait_is_that_of_the_oldest_request_without_a_token():
    world = calm_world(0, 1, sequences=1)
    loop = world.workers[world.fleet.generations[0]].loop
    ask(world, 8, 50)
    world.clock.run(1)
    assert loop.longest_wait_seconds == 0
    asked_at = world.clock.now
    ask(world, 8)
    world.clock.run(1)
    ask(world, 8)
    world.clock.run(2)
    assert loop.longest_wait_seconds == pytest.approx(world.clock.now - asked_at, abs=0.01)


@pytest.mark.parametrize("contexts", [1, 2])
@pytest.mark.parametrize("is_handed_back", [True, False], ids=["today's router", "the first release's"])
def test_a_frozen_context_worker_costs_a_long_queue_one_timeout(contexts, is_handed_back):
    world = calm_world(contexts, 1, transfers=4, step_seconds=0.002)
    world.workers[world.fleet.contexts[0]].is_frozen = True
    world.clock.after(TIMEOUT, world.fleet.on_failure, world.fleet.contexts[0], "silent")
    world.request_overrides = {"reports_lost_context": is_handed_back}
    clients = [ask(world, 100) for _ in range(80)]
    assert TIMEOUT < seconds_until(world, have_ended(clients)) < 1.9 * TIMEOUT
    assert all(client.endings == ["finished"] for client in clients)


def check_burst_under_a_flood(seed):
    """Send random requests, and then urgent short ones without end. The first must end within a bound."""
    pick = calm_world(0, 1, seed).clock.random.choice
    budget, pool_tokens, step_seconds = pick([16, 64]), pick([320, 640, 4000]), pick([0.1, 0.01])
    limits = {"tokens_per_step": budget, "sequences": pick([1, 3, 8]), "transfers": pick([1, 2, 8])}
    world = calm_world(pick([0, 1]), 1, seed, pool_tokens, step_seconds, **limits)
    burst = [
        ask(world, pick([5, 60, 290]), pick([1, 25]), priority=pick([0, 9]), parent_id=pick([b"", b"a", b"b"]))
        for _ in range(6)
    ]
    flood_tokens = pick([2, 12])
    keep_asking(world, 12, flood_tokens, pick([1, 4]), priority=pick([0, -9]), parent_id=pick([b"", b"flood"]))

    # In its turn each is passed MOST_PASSES times, waits for those to end, and then gets an eighth of the budget.
    flood_steps = 4 + flood_tokens / budget + 4
    bound = sum(
        (MOST_PASSES + 1) * flood_steps + 8 * client.request.prompt_length / budget + client.request.max_tokens
        for client in burst
    )
    world.clock.run(bound * step_seconds, until=have_ended(burst))
    assert all(client.endings == ["finished"] for client in burst), f"a request starved with seed {seed}"
    for client in burst:
        check_answer(client)


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 150), marks=pytest.mark.wide)], ids=str)
def test_every_request_ends_within_a_bound_whatever_keeps_arriving(seeds):
    for seed in seeds:
        check_burst_under_a_flood(seed)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (fairness, "MOST_PASSES", 1 << 30),
        (scheduler, "_assured_tokens", lambda oldest, budget: 0),
        (admission.Admitter, "_is_starved_of_pages", lambda self, sequence: False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_guard_against_starvation_is_needed(monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(AssertionError, match="starved"):
        for seed in range(300):
            check_burst_under_a_flood(seed)
