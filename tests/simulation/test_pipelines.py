"""Pipelines in simulated time: what is in flight, and when each stage sends."""

from collections import deque
from dataclasses import replace
from itertools import chain

import pytest

from simulation.device import next_token
from simulation.models import FULL, STATE, TOKENS_PER_BLOCK, window
from simulation.scenes import ask, checked_world, have_ended, seconds_until
from transom.kvcache import Layout
from transom.proto.tokens import token_buffer
from transom.services.engine.engine import Engine
from transom.transceiver.link import SendPages
from transom.transceiver.sharding import Sharding

TOKEN_SECONDS = 0.001


def staged(*stages):
    """A layout with each stage's caches."""
    starts = tuple(sum(map(len, stages[:index])) for index in range(len(stages)))
    return Layout.for_sharding(list(chain(*stages)), Sharding(1, TOKENS_PER_BLOCK, stage_starts=starts), 1)


def steps_of(world):
    """A list that gets the time and the step, as each is launched."""
    steps = []
    world.before_step = lambda member, step: steps.append((world.clock.now, step))
    return steps


def assert_answered(world, clients):
    seconds_until(world, have_ended(clients))
    for client in clients:
        tokens = list(token_buffer(client.request.prompt))
        for _ in range(client.request.max_tokens):
            tokens.append(next_token(tokens, seed=0))
        assert client.tokens == tokens[-client.request.max_tokens :]


def prefill_world(stages):
    """A step costs as much as 16 tokens before it has any."""
    layout = staged(*[[FULL]] * stages)
    limits = {"tokens_per_step": 512, "step_seconds": lambda tokens: (16 + tokens) * TOKEN_SECONDS, "is_tracked": False}
    return checked_world(layout, contexts=1, pages=1000, **limits)


@pytest.mark.parametrize(("stages", "speedup"), [(2, 1.7), (4, 3.0)])
def test_all_stages_work_on_one_long_prompt(stages, speedup):
    one, several = (prefill_world(count) for count in (1, stages))
    one_seconds, seconds = (seconds_until(world, have_ended([ask(world, 1999)])) for world in (one, several))
    assert one_seconds / seconds > speedup

    stats = several.workers[several.fleet.contexts[0]].engine.stats
    assert stats.prefill_token.seconds * 1999 == pytest.approx(seconds, rel=0.2), "routers are told the pipeline's rate"


def test_many_prompts_get_larger_chunks_than_one():
    largest = []
    for prompts in (1, 4):
        world = prefill_world(2)
        steps = steps_of(world)
        seconds_until(world, have_ended([ask(world, 900) for _ in range(prompts)]))
        largest.append(max(step.tokens for _, step in steps))
    assert largest == [120, 240]


def test_a_cached_prefix_does_not_make_the_chunks_after_it_larger():
    world = prefill_world(2)
    first = ask(world, 1700)
    seconds_until(world, have_ended([first]))
    steps = steps_of(world)
    seconds_until(world, have_ended([ask(world, [*token_buffer(first.request.prompt), *range(200)])]))
    assert max(step.tokens for _, step in steps) == 64


def test_a_chunk_from_before_a_preemption_sends_nothing_from_the_new_blocks():
    world = checked_world(staged([FULL], [FULL], [FULL]), contexts=1, step_seconds=lambda _: 3.0)
    scheduler = world.workers[world.fleet.contexts[0]].engine.scheduler
    client = ask(world, 25)
    seconds_until(world, lambda: scheduler.running)
    scheduler.preempt(*scheduler.running)
    assert_answered(world, [client])
    assert not world.workers[world.fleet.generations[0]].engine.stats.remote_prefill_failures


def test_a_stage_sends_a_chunk_while_the_later_stages_have_yet_to_run_it():
    world = checked_world(staged([FULL, window(6)], [STATE], [FULL]), contexts=1, step_seconds=lambda _: 3.0)
    context = world.workers[world.fleet.contexts[0]]
    sends = []
    perform = world.network.perform

    def note_sends(worker, action):
        if isinstance(action, SendPages):
            [stage] = {context.engine.sharding.degrees.place_of(span.rank).stage for span in action.spans}
            sends.append((round(world.clock.now), stage))
        perform(worker, action)

    world.network.perform = note_sends
    steps = steps_of(world)
    assert_answered(world, [ask(world, 25)])

    chunk_ends = [chunk.end for _, step in steps for chunk in step.chunks]
    assert chunk_ends == [8, 16, 21, 24]
    # A stage takes a second for a chunk. The state is final only after the last.
    assert sorted(sends) == [(1, 0), (2, 0), (3, 0), (3, 2), (4, 0), (4, 2), (5, 1), (5, 2), (6, 2)]
    assert not world.workers[world.fleet.generations[0]].engine.stats.remote_prefill_failures


def receive_into_the_blocks_of_a_step_in_flight():
    """A local prefill is cancelled in the first stage. Its blocks are asked for, and the context worker is quick."""
    world = checked_world(staged([FULL], [FULL], [FULL]), contexts=1, pages=3, step_seconds=lambda _: 0.01)
    generation = world.workers[world.fleet.generations[0]]
    generation.shape = replace(generation.shape, step_seconds=lambda _: 1.0)
    steps = steps_of(world)
    world.request_overrides = {"remote_prefill": False}
    cancelled = ask(world, 8)
    seconds_until(world, lambda: steps)
    world.cancel(cancelled)
    world.request_overrides = {}
    assert_answered(world, [ask(world, 9)])
    assert generation.engine.stats.transfers.blocks == [2]


def test_a_peer_may_write_blocks_only_once_the_last_stage_has_left_them(monkeypatch):
    receive_into_the_blocks_of_a_step_in_flight()

    def lift_fences_early(engine, step, stage, now):
        engine._fences = deque(fence._replace(steps=0) for fence in engine._fences)
        engine._lift_fences(now)

    monkeypatch.setattr(Engine, "on_stage_finished", lift_fences_early)
    with pytest.raises(AssertionError, match="wrong or unwritten KV"):
        receive_into_the_blocks_of_a_step_in_flight()


def test_a_transfer_of_only_the_first_stages_blocks_ends_before_the_last_stage_has_run():
    world = checked_world(staged([FULL], [None]), contexts=1, step_seconds=lambda _: 2.0)
    context = world.workers[world.fleet.contexts[0]].engine
    client = ask(world, 5)
    assert seconds_until(world, lambda: any(context.stats.transfers.blocks)) < 1.5
    assert_answered(world, [client])
    assert context.cache.arena.available_pages == context.cache.arena.page_count


def test_replies_take_turns_so_that_every_stage_has_some():
    world = checked_world(staged([FULL], [FULL], [FULL]), step_seconds=lambda _: 0.3)
    steps = steps_of(world)
    clients = [ask(world, 1, max_tokens=20) for _ in range(7)]
    seconds = seconds_until(world, have_ended(clients))
    assert_answered(world, clients)
    assert max(step.tokens for _, step in steps) == 3
    assert seconds < 22 * 0.3, "each reply has a token in each pass through the pipeline"


def test_no_reply_is_left_out_for_a_whole_pass_through_the_pipeline():
    stages = 3
    world = checked_world(staged(*[[FULL]] * stages), step_seconds=lambda _: 0.3)
    steps = steps_of(world)
    clients = []
    for count in (4, 1, 2):
        clients += [ask(world, 2, max_tokens=20) for _ in range(count)]
        world.clock.run(0.55, until=lambda: False)
    assert_answered(world, clients)
    last_turns = {}
    for turn, (_, step) in enumerate(steps):
        for reply in step.sampled.tenancies.tolist():
            assert turn - last_turns.get(reply, turn) < 2 * stages
            last_turns[reply] = turn


def test_a_request_enters_the_pipeline_before_the_step_ahead_has_left_it():
    world = checked_world(staged(*[[FULL]] * 4), step_seconds=lambda _: 4.0)
    steps = steps_of(world)
    clients = [ask(world, 3)]
    world.clock.run(0.5, until=lambda: steps)
    clients.append(ask(world, 3))
    assert_answered(world, clients)
    assert [round(at) for at, _ in steps] == [0, 1]


def test_while_the_pool_is_too_full_for_several_steps_each_has_all_replies():
    world = checked_world(staged([FULL], [FULL]), pages=12)
    steps = steps_of(world)
    assert_answered(world, [ask(world, 3, max_tokens=30) for _ in range(4)])
    assert world.workers[world.fleet.generations[0]].engine.scheduler.preemptions
    assert max(len(step.sampled.slots) for _, step in steps if not step.chunks) > 2

    steps.clear()
    assert_answered(world, [ask(world, 1, max_tokens=6) for _ in range(4)])
    assert max(step.tokens for _, step in steps) == 2, "with room again, they take turns"


def test_the_step_timeout_counts_from_when_a_step_is_the_oldest():
    world = checked_world(staged([FULL], [FULL]), step_seconds=lambda _: 2.0)
    worker = world.workers[world.fleet.generations[0]]
    worker.loop.step_timeout_seconds = 2.5
    client = ask(world, 200)
    seconds_until(world, lambda: not worker.loop.is_live or client.endings)
    assert client.endings == ["finished"]

    worker.has_lost_a_rank = True
    ask(world, 200)
    assert seconds_until(world, lambda: not worker.loop.is_live) < 3
