"""Recurrent models are reused by snapshots. The simulated device fails any step whose state is not exactly its own."""

from unittest.mock import patch

import pytest

from simulation.clients import check_answer
from simulation.device import next_token
from simulation.models import FULL, RECURRENT, STATE, TOKENS_PER_BLOCK, layout_of, window
from simulation.precision import Precision
from simulation.scenes import ask, checked_world, have_ended, seconds_until
from transom.kvcache import Keys, Tier
from transom.proto.generate import Sampling

BLOCK = TOKENS_PER_BLOCK
ROLLING = 1 + 16 // BLOCK
MODELS = [
    pytest.param(RECURRENT, id="hybrid"),
    pytest.param(layout_of(STATE), id="no-attention"),
    pytest.param(layout_of(STATE, window(6), FULL), id="windowed", marks=pytest.mark.wide),
]

every_model = pytest.mark.parametrize("layout", MODELS)
either_worker = pytest.mark.parametrize("contexts", [0, 1], ids=["local", "remote"])


def text(length, first=100):
    return list(range(first, first + length))


def reply_to(prompt, length):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(tokens, 0))
    return tokens[len(prompt) :]


def engine_of(world, role="generation"):
    return world.workers[world.fleet.of_role(role)[0]].engine


def prefilled(world):
    return sum(worker.engine.stats.prefilled_tokens for worker in world.workers.values())


def finish(world, *clients):
    seconds_until(world, have_ended(clients))
    world.clock.run(0.1)
    for client in clients:
        check_answer(client)
    for worker in world.workers.values():
        worker.audit()


def cost_of(world, prompt, max_tokens=1, **fields):
    """Answer a prompt, and return how many tokens all workers prefilled for it."""
    before = prefilled(world)
    finish(world, ask(world, prompt, max_tokens, **fields))
    return prefilled(world) - before


@every_model
@either_worker
def test_a_repeated_prompt_computes_only_its_last_token(layout, contexts):
    """Also for prompts that are shorter than a block, and with last chunks that are shorter than a tail."""
    world = checked_world(layout, contexts)
    for length in range(2, 3 * BLOCK + 2):
        prompt = text(length, first=20 * length)
        assert [cost_of(world, prompt, max_tokens=6) for _ in range(3)] == [length, 1, 1]


@every_model
@pytest.mark.parametrize("step_seconds", [0.01, 0.1], ids=["overlapped", "one-at-a-time"])
@pytest.mark.parametrize("dropped", [0, 1, 3 * BLOCK], ids=lambda count: f"without-{count}")
def test_a_next_turn_computes_at_most_a_block_again_whatever_it_drops_of_the_reply(layout, step_seconds, dropped):
    world = checked_world(layout, step_seconds=lambda _: step_seconds)
    for length in range(6 * BLOCK, 7 * BLOCK):
        prompt = text(9, first=20 * length)
        reply = reply_to(prompt, length)
        assert reply[-1] not in reply[:-1]
        cost_of(world, prompt, max_tokens=99, sampling=Sampling(seed=0, stop_tokens=(reply[-1],)))
        assert cost_of(world, prompt + reply[: length - dropped] + text(5)) <= 5 + BLOCK
    device = next(iter(world.workers.values())).device
    assert bool(device.discarded_tokens) == (step_seconds == 0.01), "a step should run on after the stop token"


@every_model
@pytest.mark.parametrize("delay", [0.0, 0.004, 0.008])
def test_a_reply_that_is_cut_off_by_a_stop_string_is_resumed_near_its_end(layout, delay):
    world = checked_world(layout)
    prompt = text(10)
    client = ask(world, prompt, 99)
    seconds_until(world, lambda: len(client.tokens) == 21)
    world.clock.after(delay, world.cancel, client)
    finish(world, client)
    assert cost_of(world, prompt + client.tokens[:20] + text(5)) <= 5 + BLOCK
    # Whichever length the last queued step reached, a snapshot of it holds exactly that many tokens.
    for length in range(21, 26):
        cost_of(world, prompt + reply_to(prompt, length) + [1])


@every_model
@either_worker
def test_a_next_turn_that_rewrites_the_end_of_the_prompt_computes_at_most_a_block_again(layout, contexts):
    world = checked_world(layout, contexts)
    for length in range(20, 20 + BLOCK):
        for rewritten in range(1, BLOCK + 1):
            prompt = [length, rewritten, *text(length - 2)]
            cost_of(world, prompt, max_tokens=3)
            assert cost_of(world, prompt[:-rewritten] + text(9, first=900)) < 9 + BLOCK


@every_model
@either_worker
def test_prompts_that_have_branched_once_resume_at_the_branch(layout, contexts):
    world = checked_world(layout, contexts)
    costs = [cost_of(world, text(30) + text(20, first)) for first in (300, 400, 500, 600)]
    assert costs == [50, 50, 22, 22]


@either_worker
def test_choices_share_the_prompt_and_leave_its_snapshot_as_it_was(contexts):
    world = checked_world(RECURRENT, contexts)
    first = ask(world, text(30), 20)
    seconds_until(world, lambda: first.tokens)
    others = [ask(world, text(30), 20, sampling=Sampling(seed=seed)) for seed in range(1, 6)]
    finish(world, first, *others)
    assert prefilled(world) == 30 + 5
    assert cost_of(world, text(30)) == 1


@pytest.mark.parametrize("first_threshold", [0, 1000], ids=["remote-first", "local-first"])
@pytest.mark.parametrize("threshold", [0, 1000], ids=["then-slow-link", "then-quick-link"])
@pytest.mark.parametrize("rewritten", [0, 2], ids=["goes-on", "rewrites"])
def test_with_the_automatic_threshold_a_next_turn_goes_to_whoever_has_the_nearer_state(
    monkeypatch, first_threshold, threshold, rewritten
):
    thresholds = [first_threshold, threshold, threshold]
    monkeypatch.setattr("transom.services.router.fleet.routing.auto_threshold", lambda *_: thresholds.pop(0))
    world = checked_world(RECURRENT, contexts=1, max_local_prefill="auto")
    history = text(41)
    cost_of(world, history, max_tokens=20)
    for turn in (1, 2):
        history = history[:-rewritten] if rewritten else history + reply_to(history, 20)
        history += text(10, first=300 * turn)
        assert cost_of(world, history, max_tokens=20) <= 10 + BLOCK


@pytest.mark.parametrize(("peer_reads", "repeated"), [("never", 20), ("auto", 0)])
def test_an_explicit_threshold_is_obeyed_even_if_a_reply_is_then_computed_again(peer_reads, repeated):
    world = checked_world(RECURRENT, contexts=1, max_local_prefill=3, peer_reads=peer_reads)
    cost_of(world, text(41), max_tokens=20)
    before = engine_of(world, "context").stats.prefilled_tokens
    cost_of(world, text(41) + reply_to(text(41), 20) + text(10))
    assert engine_of(world, "context").stats.prefilled_tokens - before == repeated + 10


def test_a_state_travels_whole_beside_only_the_attention_blocks_that_are_missing():
    world = checked_world(RECURRENT, contexts=1)
    cost_of(world, text(41))
    assert engine_of(world).stats.transfers.blocks == [1, 10]
    cost_of(world, text(24) + text(17, first=500))
    assert engine_of(world).stats.transfers.blocks == [1 + 1, 10 + 4]


def test_a_context_worker_computes_at_most_a_block_of_a_prompt_that_it_has_sent_before():
    world = checked_world(RECURRENT, contexts=1)
    cost_of(world, text(42))
    tree = engine_of(world).cache.tree
    while tree.high_priority:
        tree.evict_one()
    assert cost_of(world, text(42)) == BLOCK


@every_model
@either_worker
def test_a_pool_with_room_for_one_state_serves_everyone(layout, contexts):
    world = checked_world(layout, contexts, pages=layout.peak_pages(40))
    finish(world, *[ask(world, text(20 + index % 2), 19) for index in range(4)])
    finish(world, ask(world, text(20) + reply_to(text(20), 19)))
    assert not engine_of(world).stats.remote_prefill_failures


def test_snapshots_neither_preempt_nor_keep_anyone_waiting():
    def run(reuse):
        world = checked_world(RECURRENT, pages=4 * RECURRENT.peak_pages(60), cache_options={"reuse": reuse})
        clients = [ask(world, text(10, first), 50) for first in (100, 200, 300)]
        seconds_until(world, lambda: len(clients[-1].tokens) > 30)
        clients.append(ask(world, text(50, first=400), 10))
        world.clock.run(0.025)
        waiting = len(engine_of(world).scheduler.waiting)
        finish(world, *clients)
        return waiting, engine_of(world).scheduler.preemptions

    assert run(reuse=True) == run(reuse=False) == (0, 0)


def test_a_long_reply_leaves_a_few_rolling_snapshots_and_offloads_none_that_it_replaced():
    world = checked_world(RECURRENT, cache_options={"host_pages": 400})
    cost_of(world, text(10), max_tokens=200)
    cache = engine_of(world).cache
    # Beside those: a block before the prompt's end, at its end, and at the reply's end.
    assert cache.directory.counts[0] == {Tier.DEVICE: ROLLING + 3, Tier.HOST: 0, Tier.DISK: 0}


def test_a_rolling_snapshot_is_not_offloaded_when_it_is_evicted():
    world = checked_world(RECURRENT, cache_options={"host_pages": 400})
    client = ask(world, text(10), 200)
    seconds_until(world, lambda: len(client.tokens) == 40)
    cache = engine_of(world).cache
    assert len(cache.tree.provisional) == ROLLING
    while cache.tree.high_priority:
        cache.tree.evict_one()
    assert cache.directory.counts[0][Tier.HOST] == 2, "only the prompt's two snapshots should be offloaded"
    finish(world, client)


def test_many_replies_do_not_roll_the_prefix_cache_out():
    layout = layout_of(STATE)
    # Beside 8 working blocks there is room for the prompts' 16 snapshots, but not for 16 rolling ones as well.
    world = checked_world(layout, pages=(8 + 16 + 15) * layout.peak_pages(1))
    clients = [ask(world, text(10, 100 * index), 60) for index in range(8)]
    seconds_until(world, lambda: all(len(client.tokens) > 40 for client in clients))
    cache = engine_of(world).cache
    assert cache.tree.provisional
    assert len(cache.tree.high_priority) - len(cache.tree.provisional) == 2 * 8


@pytest.mark.parametrize("host_pages", [0, 200], ids=["recomputed", "offloaded"])
def test_a_preempted_reply_goes_on_from_its_latest_snapshot_or_from_zeros(host_pages):
    world = checked_world(RECURRENT, pages=RECURRENT.peak_pages(70) + 2, cache_options={"host_pages": host_pages})
    finish(world, ask(world, text(10), 60), ask(world, text(10, first=500), 60))
    assert engine_of(world).scheduler.preemptions == 1
    recomputed = prefilled(world) - 20
    assert recomputed == 1 if host_pages else recomputed > 20


@pytest.mark.parametrize(
    ("tier", "options"), [(Tier.HOST, {"host_pages": 400}), (Tier.DISK, {"disk_bytes": 99_000})], ids=["host", "disk"]
)
def test_snapshots_come_back_from_the_lower_tiers(tier, options):
    world = checked_world(RECURRENT, pages=40, cache_options=options)
    cost_of(world, text(31), max_tokens=6)
    for first in (300, 400, 500):
        cost_of(world, text(40, first))
    cache = engine_of(world).cache
    assert cost_of(world, text(31)) == 1
    assert cache.reused_blocks[tier] == 1 + 8
    assert cost_of(world, text(31) + reply_to(text(31), 6) + text(5)) == 1 + 5


def test_a_prompt_that_is_scored_starts_from_zeros_and_leaves_snapshots():
    world = checked_world(RECURRENT)
    assert [cost_of(world, text(30), score_prompt=is_scored) for is_scored in (True, True, False)] == [30, 30, 1]


def test_a_cancelled_prefill_is_resumed_where_its_last_queued_chunk_ends():
    world = checked_world(RECURRENT, tokens_per_step=10)
    client = ask(world, text(200))
    seconds_until(world, lambda: prefilled(world) >= 50)
    world.cancel(client)
    finish(world, client)
    assert prefilled(world) + cost_of(world, text(200)) == 200


def test_scratch_works_beside_a_state():
    layout = layout_of(STATE, *[window(6)] * 4, FULL, FULL)
    pages = layout.prefill_pages(120, 120, has_scratch=True)
    world = checked_world(layout, pages=pages, cache_options={"scratch": True}, tokens_per_step=200)
    assert [cost_of(world, text(120)) for _ in range(2)] == [120, 1]
    assert engine_of(world).cache.scratch_blocks


def test_routing_finds_the_worker_that_has_a_state_and_not_just_attention_blocks():
    world = checked_world(RECURRENT, generations=2)
    first, second = world.fleet.generations
    finish(world, ask(world, text(40), preferred=first), ask(world, text(23), preferred=second))
    world.clock.run(1.5)
    assert [cost_of(world, text(23) + text(7, first)) for first in (300, 400)] == [7, 7]
    assert [cost_of(world, text(40)) for _ in range(2)] == [1, 1]


def test_a_turn_that_rewrites_the_prompt_returns_to_the_worker_that_has_its_attention_blocks():
    world = checked_world(RECURRENT, contexts=1, generations=2)
    cost_of(world, text(41))
    world.clock.run(1.5)
    cost_of(world, text(39) + text(6, first=500))
    first, second = (world.workers[member].engine.stats.transfers.blocks for member in world.fleet.generations)
    assert (first, second) == ([1 + 1, 10 + 2], [0, 0])


def test_looking_for_a_snapshot_in_a_long_prompt_holds_up_only_the_worker_that_prefills_it(monkeypatch):
    monkeypatch.setattr("transom.services.kvcache.matching.ESTIMATE_REACH_TOKENS", 3 * BLOCK)
    world = checked_world(RECURRENT, contexts=1, generations=2)
    cost_of(world, text(400))
    world.clock.run(1.5)
    with patch.object(Keys, "prefix_key", autospec=True, side_effect=Keys.prefix_key) as prefix_key:
        cost_of(world, text(380) + text(20, first=600))
    # The router and both workers find the attention blocks, but only the search of the one that prefills gets so far.
    assert [call.args[1] for call in prefix_key.call_args_list].count(201) == 1


@either_worker
def test_a_prefill_finds_a_snapshot_that_is_too_far_back_for_an_estimate(monkeypatch, contexts):
    for module in ("kvcache.matching", "engine.scheduling.admission"):
        monkeypatch.setattr(f"transom.services.{module}.ESTIMATE_REACH_TOKENS", 3 * BLOCK)
    for max_local_prefill in (0, 1000):
        world = checked_world(RECURRENT, contexts, max_local_prefill=max_local_prefill)
        cost_of(world, text(23))
        cost_of(world, text(100))
        assert cost_of(world, text(80) + text(20, first=600)) <= 100 - 22


@pytest.mark.parametrize(
    ("new_tokens", "repeated"), [(60, 1), (200, 20 + 1)], ids=["long", "far-longer-than-the-reply"]
)
def test_an_idle_worker_hands_a_long_turn_over_only_if_little_is_computed_again(monkeypatch, new_tokens, repeated):
    monkeypatch.setattr("transom.services.router.fleet.routing.auto_threshold", lambda *_: 0)
    monkeypatch.setattr("transom.services.generation.prefill_policy.IDLE_TURN_TOKENS", 16)
    world = checked_world(RECURRENT, contexts=1, max_local_prefill="auto", peer_reads="never")
    cost_of(world, text(41), max_tokens=20)
    before = engine_of(world, "context").stats.prefilled_tokens
    cost = cost_of(world, text(41) + reply_to(text(41), 20) + text(new_tokens))
    assert cost == new_tokens + repeated
    assert (engine_of(world, "context").stats.prefilled_tokens > before) == (repeated > 1)


def test_a_long_turn_is_handed_over_beside_a_running_stream(monkeypatch):
    monkeypatch.setattr("transom.services.router.fleet.routing.auto_threshold", lambda *_: 0)
    world = checked_world(RECURRENT, contexts=1, max_local_prefill="auto")
    cost_of(world, text(41), max_tokens=20)
    running = ask(world, text(5, first=700), 99)
    seconds_until(world, lambda: running.tokens)
    before = engine_of(world).stats.prefilled_tokens
    finish(world, running, ask(world, text(41) + reply_to(text(41), 20) + text(60)))
    assert engine_of(world).stats.prefilled_tokens - before == 1


def test_a_queue_for_transfer_slots_does_not_have_its_prompts_looked_up_in_every_round():
    world = checked_world(RECURRENT, contexts=1, transfers=1)
    planner = engine_of(world).cache.planner
    with patch.object(planner, "received_tokens", wraps=planner.received_tokens) as look_up:
        finish(world, *[ask(world, text(20) + text(9, 200 + 10 * index)) for index in range(12)])
    assert look_up.call_count <= 2 * 12


def test_a_chat_of_many_turns_does_not_keep_the_rolling_snapshots_that_its_turns_have_passed():
    world = checked_world(RECURRENT, cache_options={"host_pages": 400})
    history = text(10)
    for turn in range(4):
        cost_of(world, history, max_tokens=30)
        history += reply_to(history, 30) + text(6, first=300 + 10 * turn)
    cache = engine_of(world).cache
    while cache.tree.nodes:
        cache.tree.evict_one()
    assert cache.directory.counts[0][Tier.HOST] == 4 * 3 + ROLLING


def test_an_idle_worker_does_not_give_up_a_long_chat_of_its_own_for_a_narrowing_link(monkeypatch):
    thresholds = [1000, 0]
    monkeypatch.setattr("transom.services.router.fleet.routing.auto_threshold", lambda *_: thresholds.pop(0))
    monkeypatch.setattr("transom.services.generation.prefill_policy.IDLE_TURN_TOKENS", 16)
    precisions = iter([Precision(link="fp8"), Precision()])
    world = checked_world(RECURRENT, 1, max_local_prefill="auto", choose_precision=lambda: next(precisions))
    cost_of(world, text(41), max_tokens=20)
    assert cost_of(world, text(41) + reply_to(text(41), 20) + text(60)) == 60 + 1
