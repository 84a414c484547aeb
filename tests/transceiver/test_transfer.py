"""The transfer protocol when things go wrong, with the link paused or broken at chosen points."""

import itertools
import shutil

import pytest

from support.checkpoints import VOCAB, edited_copy, random_prompt
from support.pair import TIMEOUT, Page, Pair
from support.reference import assert_right
from transom.proto.tokens import token_buffer
from transom.proto.transfer import NO_PAGE_BYTES, Aborted, Cancel, Commit, Heartbeat, Refuse, RequestInfo, WantedBlocks
from transom.proto.workers import pairing_fault
from transom.transceiver.link import PagesEnded

PROMPT = random_prompt(30)


@pytest.fixture
def model(tiny):
    return tiny("gemma2")


@pytest.fixture
def pair(model):
    # Without reuse, a repeated prompt is transferred again.
    return Pair(model, max_num_tokens=8, no_block_reuse=True)


def sent(side, kind):
    return [message for message in side.sent if isinstance(message, kind)]


def has_every_page_landed(pair):
    [reception] = pair.generator.open_transfers.values()
    return reception.transfer.error is None and not reception.transfer._missing


def after_turns(count):
    turns = itertools.count()
    return lambda: next(turns) >= count


def assert_recovered(model, pair, client, failures=1):
    assert_right(model, client.prompt, client.answer)
    assert pair.failures == failures
    pair.assert_clean()


def test_the_request_names_the_blocks_of_each_window_and_a_commit_ends_it(model, pair):
    assert_right(model, PROMPT, pair.answer(PROMPT))
    [request] = pair.generation.sent
    assert {label: wanted.positions for label, wanted in request.windows.items()} == {
        "10": (5, 6, 7),
        "full": tuple(range(8)),
    }
    assert request.windows["10"].hashes == request.windows["full"].hashes[5:]
    assert pair.context.sent == [Commit()]
    assert sum(len(step.batch.tokens) for step in pair.context.steps) == len(PROMPT) - 1
    assert [len(step.batch.tokens) for step in pair.generation.steps] == [1] * 4


def messages_of(pair, prompt, **fields):
    """Returns the answer, and how many slices each of its transfer's messages had."""
    arrived = []
    pair.tamper = lambda item: arrived.append(item) or item
    answer = pair.answer(prompt, **fields)
    return answer, [len(item.source.numbers) for item in arrived if isinstance(item, Page)]


def test_slices_are_packed_unless_a_router_has_dropped_the_context_workers_capabilities(model, pair):
    packed_answer, packed = messages_of(pair, PROMPT)
    as_old_routers_pass_it = pair.context.engine.info.model_copy(update={"capabilities": ()})
    paged_answer, paged = messages_of(pair, PROMPT, contexts=(as_old_routers_pass_it,))
    assert packed_answer == paged_answer
    assert max(packed) > 1
    assert paged == [1] * sum(packed)
    assert pair.failures == 0


def test_pages_that_earlier_requests_have_freed_are_allocated_in_runs_again(model):
    pair = Pair(model, no_block_reuse=True, swa_scratch_reuse="off")
    perform = pair._perform
    spans = []
    pair._perform = lambda side, peer, action: spans.extend(getattr(action, "spans", ())) or perform(side, peer, action)
    for _ in range(3):
        pair.answer(PROMPT, max_tokens=1)
    assert len(spans) >= 12
    assert all(span.as_run() for span in spans)


def test_a_message_that_has_lost_its_last_slice_does_not_pass_for_whole(model, pair):
    def shorten(item):
        is_packed = isinstance(item, Page) and len(item.source.numbers) > 1
        return Page(item.number, item.source.part(0, -1)) if is_packed else item

    pair.tamper = shorten
    client = pair.submit(PROMPT)
    pair.run()
    assert sent(pair.context, Commit)
    assert client.outputs == []
    pair.wait(2 * TIMEOUT)
    assert_recovered(model, pair, client)


def test_blocks_travel_while_the_prefill_goes_on(pair):
    pair.submit(PROMPT)
    pair.run(until=lambda: pair.context.sends_in_flight)
    assert len(pair.context.steps) == 1


def test_pages_are_not_used_without_a_commit(model, pair):
    pair.tamper = lambda item: None if isinstance(item, Commit) else item
    client = pair.submit(PROMPT)
    pair.run()
    assert has_every_page_landed(pair)
    assert client.outputs == []
    pair.wait(TIMEOUT)
    assert_recovered(model, pair, client)


def test_a_commit_is_not_enough_while_a_page_is_missing(model, pair):
    def lose_a_page(item):
        return Page(10_000, item.source) if isinstance(item, Page) and 3 in item.source.numbers else item

    pair.tamper = lose_a_page
    client = pair.submit(PROMPT)
    pair.run()
    pair.generation.inbox.append((1, Commit()))
    pair.run()
    assert client.outputs == []
    pair.wait(2 * TIMEOUT)
    assert_recovered(model, pair, client)


def test_cancelling_at_any_point_leaves_the_next_request_right_and_the_pools_clean(model, pair):
    for turns in range(50):
        client = pair.submit(PROMPT)
        pair.run(until=after_turns(turns))
        pair.generator.end(client.stream)
        other = pair.submit(random_prompt(25, turns))
        pair.run()
        assert_recovered(model, pair, other, failures=0)
    assert client.answer.tokens, "the last cancel should come after the end"
    assert any(aborted.posted for aborted in sent(pair.context, Aborted))


def test_after_a_cancel_the_blocks_are_kept_until_the_sender_has_aborted(pair):
    client = pair.submit(PROMPT)
    pair.run(until=lambda: pair.context.sends_in_flight)
    pair.context.frozen = True
    pair.generator.end(client.stream)
    pair.run()
    assert sent(pair.generation, Cancel)
    assert pair.generation.engine.cache.arena.active_blocks == [3, 8]
    pair.context.frozen = False
    pair.run()
    pair.assert_clean()


def test_a_context_worker_that_freezes_at_any_point_is_given_up(model, pair):
    for turns in range(14):
        failures, client = pair.failures, pair.submit(PROMPT)
        pair.run(until=after_turns(turns))
        pair.context.frozen = not sent(pair.context, Commit)
        pair.wait(TIMEOUT * 1.2)
        assert_right(model, PROMPT, client.answer)
        assert pair.failures == failures + pair.context.frozen
        assert not any(pair.generation.engine.cache.arena.active_blocks)
        # It wakes, and its late pages meet a request that has taken over the same blocks.
        other = pair.submit(random_prompt(33, turns), remote=False, max_tokens=30)
        pair.context.frozen = False
        pair.wait(TIMEOUT)
        assert_right(model, other.prompt, other.answer)
        pair.assert_clean()
        pair.context.sent.clear()
    assert pair.failures > 5


def test_a_sender_that_gave_up_and_reused_its_blocks_causes_a_recomputation(model):
    pair = Pair(model)
    client = pair.submit(PROMPT)
    pair.run(until=lambda: pair.context.sends_in_flight)
    pair.generation.frozen = True
    pair.wait(TIMEOUT * 1.2)
    assert not any(pair.context.engine.cache.arena.active_blocks)
    pair.generation.frozen = False
    pair.run()
    assert has_every_page_landed(pair), "every receive should have succeeded, with the wrong bytes"
    pair.wait(TIMEOUT)
    assert_recovered(model, pair, client)


def test_a_busy_context_worker_is_not_silent(model, pair):
    step, pair.context.step = pair.context.step, lambda: False
    client = pair.submit(PROMPT)
    pair.wait(5 * TIMEOUT)
    assert sent(pair.context, Heartbeat)
    pair.context.step = step
    pair.run()
    assert_recovered(model, pair, client, failures=0)


def test_pages_that_never_arrive_end_the_transfer_although_heartbeats_do(model, pair):
    pair.tamper = lambda item: None if isinstance(item, Page) else item
    client = pair.submit(PROMPT)
    pair.wait(2 * TIMEOUT)
    assert_recovered(model, pair, client)


@pytest.mark.parametrize("side", ["context", "generation"])
def test_one_failed_page_fails_only_its_own_transfer(model, pair, side):
    engine = getattr(pair, side).engine
    on_event = engine.on_link_event

    def fail_a_page(event, now):
        if isinstance(event, PagesEnded) and event.route.transfer_id == 1 and 6 in event.numbers:
            event = PagesEnded(event.route, event.numbers, "broken")
        on_event(event, now)

    engine.on_link_event = fail_a_page
    # With its priority, the longer prompt has the first transfer.
    client, neighbour = pair.submit(PROMPT, priority=-1), pair.submit(random_prompt(21))
    pair.run()
    assert_right(model, neighbour.prompt, neighbour.answer)
    assert pair.generation.engine.stats.transfers.blocks == [3, 5]
    assert_recovered(model, pair, client)


def test_after_a_refusal_the_next_context_worker_is_asked(model, pair):
    pair.tamper = lambda item: (
        item.model_copy(update={"scope": b""}) if isinstance(item, RequestInfo) and not pair.context.sent else item
    )
    client = pair.submit(PROMPT, contexts=(pair.context.engine.info,) * 2)
    pair.run()
    assert [type(message) for message in pair.context.sent] == [Refuse, Commit]
    assert pair.blocks_moved == [3, 8]
    assert_recovered(model, pair, client)


def sharded(tensor, context, stage_starts, ranks):
    sharding = f"tensor={tensor} context={context} stage_starts={stage_starts}"
    return {"sharding": sharding, "other_ranks": (b"",) * (ranks - 1)}


def wanted(positions):
    return WantedBlocks(positions=positions, hashes=(bytes(32),) * len(positions))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"scope": b"another model"}, "differ in config, weights or dtype"),
        ({"tokens_per_block": 6}, "tokens_per_block is 6, which is not a power of two"),
        ({"other_ranks": (b"", b"")}, "3 ranks cannot share 2 KV heads"),
        ({"tokens_per_block": 1 << 63}, "and the limit is 1073741824"),
        ({"other_ranks": (b"",) * 511}, "512 ranks are more than the limit of 256"),
        ({"sharding": "tensor=1 context=1 stage_starts=0\n"}, "not of a form that this release knows"),
        ({"sharding": "tensor=1 context=1 stage_starts=" + "0," * 10**5}, "not of a form that this release knows"),
        (sharded(1, 0, "0", ranks=1), "has 0 ranks, but there are addresses of 1"),
        (sharded(2, 2, "0,1", ranks=4), "has 8 ranks, but there are addresses of 4"),
        (sharded(1, 3, "0", ranks=3), "3 context ranks cannot share blocks of 4 tokens"),
        (sharded(1, 8, "0", ranks=8), "8 context ranks cannot share blocks of 4 tokens"),
        (sharded(3, 2, "0", ranks=6), "3 ranks cannot share 2 KV heads"),
        (sharded(1, 1, "1", ranks=1), "stages do not start at 0 and ascend within the model's 3 caches"),
        (sharded(1, 1, "0,1,1", ranks=3), "stages do not start at 0"),
        (sharded(1, 1, "0,3", ranks=2), "stages do not start at 0"),
        (sharded(1, 2, "0", ranks=2), f"page_bytes is {2 * 2 * 4 * 24 * 4}, not 1"),
        ({"sender_sharding": "tensor=1 context=1 stage_starts=0,2"}, "not made for this worker's sharding"),
        ({"page_bytes": 1}, "page_bytes is 1"),
        ({"tokens": token_buffer(random_prompt(30, seed=1)).tobytes()}, "hash of block 5 in window 10"),
        ({"tokens": token_buffer([VOCAB] * 30).tobytes()}, f"token id {VOCAB} is outside"),
        ({"tokens": token_buffer([-1] * 30).tobytes()}, "token id -1 is outside"),
        ({"tokens": token_buffer([1] * 999).tobytes()}, "limit is 256"),
        ({"tokens": b""}, "hash of block"),
        ({"windows": {"full": wanted((0,))}}, "windows are not 10 and full"),
        ({"windows": {"10": wanted(()), "full": wanted(())}}, "no block is asked for"),
        ({"windows": {"10": wanted(()), "full": wanted((99,))}}, "hash of block 99"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(model, pair, change, reason):
    pair.tamper = lambda item: item.model_copy(update=change) if isinstance(item, RequestInfo) else item
    client = pair.submit(PROMPT)
    pair.run()
    assert reason in sent(pair.context, Refuse)[0].reason
    assert pair.context.steps == []
    assert_recovered(model, pair, client)


@pytest.mark.parametrize("heard", ["", "tensor=1 context=1 stage_starts=0,1"], ids=["none", "others"])
def test_a_sender_with_stages_refuses_a_request_that_does_not_name_them(model, pair, heard):
    """The receiver would put the slices in other layers."""
    pair.context.engine.sharding = pair.context.engine.sharding._replace(stage_starts=(0, 2))
    change = {"sender_sharding": heard, "page_bytes": NO_PAGE_BYTES}
    pair.tamper = lambda item: item.model_copy(update=change) if isinstance(item, RequestInfo) else item
    client = pair.submit(PROMPT)
    pair.run()
    assert sent(pair.context, Refuse)[0].reason.endswith("sharding, which is tensor=1 context=1 stage_starts=0,2")
    assert_right(model, PROMPT, client.answer)


def test_a_transfer_with_more_slices_than_tags_can_number_is_refused(model, pair, monkeypatch):
    monkeypatch.setattr("transom.services.engine.transfers.validation.MOST_SLICES", 13)
    client = pair.submit(PROMPT)
    pair.run()
    assert "has 14 slices, and the limit is 13" in sent(pair.context, Refuse)[0].reason
    assert_recovered(model, pair, client)


@pytest.mark.parametrize(
    ("stage_starts", "changes", "cause"),
    [("0,9", {}, "stages do not start at 0"), ("0,1", {"capabilities": ()}, "capabilities were dropped by the router")],
    ids=["impossible", "through an old router"],
)
def test_a_context_worker_whose_sharding_is_of_no_use_is_not_asked(model, pair, caplog, stage_starts, changes, cause):
    claims = {"transport": {"sharding": f"tensor=1 context=1 stage_starts={stage_starts}"}, "other_ranks": (b"",)}
    client = pair.submit(PROMPT, contexts=(pair.context.engine.info.model_copy(update=claims | changes),))
    pair.run()
    assert f"the context worker's {cause}" in caplog.text
    assert pair.generation.sent == []
    assert_recovered(model, pair, client)


def test_an_abort_may_name_slices_that_the_transfer_never_had(model, pair):
    aborted = Aborted(posted=(14, 2**64 - 1), reason="of its own accord")
    pair.tamper = lambda item: aborted if isinstance(item, Commit) else item
    client = pair.submit(PROMPT)
    pair.run()
    assert_recovered(model, pair, client)


@pytest.mark.parametrize(
    ("difference", "fault"),
    [
        (lambda tiny, folder: {"model": tiny("gemma2", seed=1)}, "weights is "),
        (lambda tiny, folder: {"dtype": "float16"}, "dtype is float16, not bfloat16"),
        (
            lambda tiny, folder: {"model": edited_copy(tiny("gemma2"), folder, sliding_window=12)},
            "windows is (12, None, 12), not (10, None, 10)",
        ),
        (
            lambda tiny, folder: {"model": edited_copy(tiny("gemma2"), folder, rope_parameters={"rope_theta": 9})},
            "full_rope is [('rope_theta', 9.0)",
        ),
    ],
)
def test_workers_that_differ_never_pair(tiny, tmp_path, model, caplog, difference, fault):
    pair = Pair(model, dtype="bfloat16", context=difference(tiny, tmp_path / "copy"))
    assert pair.answer(PROMPT) == pair.answer(PROMPT, remote=False)
    assert fault in caplog.text
    assert (pair.failures, pair.generation.sent) == (1, [])


def test_the_same_weights_in_another_folder_pair(tmp_path, model):
    pair = Pair(model, context={"model": shutil.copytree(model, tmp_path / "copy"), "backend": "torch"})
    assert pairing_fault(pair.generation.engine.info, pair.context.engine.info) is None
    assert_right(model, PROMPT, pair.answer(PROMPT))
    assert pair.blocks_moved == [3, 8]
