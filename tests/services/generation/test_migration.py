"""A stream moves between two real engines: what travels, what is computed again, and each way for a move to fail."""

import pytest

from support.adapters import write_adapter
from support.checkpoints import random_prompt
from support.drafts import REPETITIVE, draft_counts, speculating
from support.pair import TIMEOUT, Page, Pair
from transom.proto.generate import Failure, Token
from transom.proto.migration import MovedIn, MovedOut, MoveOffer, MoveSource
from transom.proto.retention import RetentionRange
from transom.proto.tokens import token_buffer
from transom.proto.transfer import Refuse, StreamCommit, StreamRequest
from transom.services.generation.migration import pacing
from transom.services.generation.outlet import SingleStreamOutlet

PROMPT = random_prompt(37)
REPLY = {"max_tokens": 60, "temperature": 1.0, "seed": 7, "sampling": {"presence_penalty": 0.5}}
wide = pytest.mark.wide


def two_workers(model, **options):
    """The pair's generation worker is the source, and its context worker the target."""
    return Pair(model, **{"fixed_role": False, "kv_cache_size": "2MiB"} | options)


def of_kind(outputs, kind):
    return [output for output in outputs if isinstance(output, kind)]


def scored(outputs):
    return [(token.id, token.logprob) for token in of_kind(outputs, Token)]


class Move:
    """Does what a router does, for one stream that has begun on the source."""

    def __init__(self, pair, prompt=PROMPT, after=5, remote=False, **fields):
        self.pair = pair
        self.client = pair.submit(prompt, remote=remote, can_move=True, **REPLY | fields)
        self.from_source, self.from_target = self.client.outputs, []
        pair.run(until=lambda: len(self.from_source) >= after)
        pair.generator.offers.offer(self.client.stream, "asked")
        pair.run(until=lambda: of_kind(self.from_source, MoveOffer))

    def begin(self, **changes):
        [offer] = of_kind(self.from_source, MoveOffer)
        source = MoveSource(worker=self.pair.generation.engine.info, ticket=offer.ticket, path=offer.path)
        generated = token_buffer([token for token, _ in scored(self.from_source)]).tobytes()
        request = self.client.stream.request.model_copy(update={"generated": generated, "source": source} | changes)
        outlet = SingleStreamOutlet(self.from_target.append)
        self.arriving = self.pair.context.roles.generator.submit(request, outlet, 0, self.pair.now)
        return self

    def finish(self):
        self.pair.run()
        assert not of_kind(self.from_target, Failure)
        length = len(self.client.prompt) + len(scored(self.from_source))
        assert (self.from_source[-1], self.from_target[0]) == (
            MovedOut(end_length=length),
            MovedIn(start_length=length),
        )
        self.pair.assert_clean()
        return scored(self.from_source + self.from_target)

    def stay(self, cause):
        self.pair.run()
        [failure] = self.from_target
        assert cause in failure.reason
        self.pair.assert_clean()
        return scored(self.from_source)


def undisturbed(pair, prompt=PROMPT, remote=False, **fields):
    """Its salt keeps it from leaving KV that a later request could use."""
    client = pair.submit(prompt, remote=remote, **REPLY | fields | {"salt": b"undisturbed"})
    pair.run()
    return scored(client.outputs)


@pytest.fixture
def pair(tiny):
    return two_workers(tiny("gemma2"))


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [
        ("gemma2", {}, {}),
        ("qwen3.5", {}, {}),
        pytest.param("gemma2", {}, {"tokens_per_block": 16}, marks=wide),
        pytest.param("gemma2", {"tokens_per_block": 16}, {}, marks=wide),
        pytest.param("gemma2", {"no_block_reuse": True}, {"no_block_reuse": True}, marks=wide),
        pytest.param("gemma2", {"kv_cache_dtype": "int8"}, {"kv_cache_dtype": "int8"}, marks=wide),
        pytest.param("gemma2", {"no_async_scheduling": True}, {}, marks=wide),
        pytest.param("nemotron-h", {"tokens_per_block": 8}, {}, marks=wide),
        *(pytest.param(name, {}, {}, marks=wide) for name in ("llama4", "gemma4", "deepseek-v3.2", "deepseek-v4")),
    ],
    ids=str,
)
def test_a_stream_goes_on_bit_for_bit_and_nothing_is_computed_twice(tiny, name, source, target):
    pair = two_workers(tiny(name), generation=source, context=target)
    expected = undisturbed(pair)
    # Each of these ends at another place in a block.
    for after in range(5, 9):
        pair.context.spans.clear()
        move = Move(pair, after=after, salt=bytes([after])).begin()
        assert move.finish() == expected
        ran = [(span.start, span.end) for spans in pair.context.spans for span in spans]
        first = move.from_target[0].start_length - 1
        assert ran == [(position, position + 1) for position in range(first, len(PROMPT) + len(expected) - 1)]
    assert pair.generation.engine.stats.migrations_out == pair.context.engine.stats.migrations_in == 4


def test_each_live_block_travels_once_and_the_stream_stops_only_for_the_last(pair):
    move = Move(pair, random_prompt(101)).begin()
    lengths_at_pages = []

    def note(item):
        if isinstance(item, Page):
            lengths_at_pages.extend([len(move.client.stream.sequence.tokens)] * len(item.source.numbers))
        return item

    pair.tamper = note
    move.finish()
    length = move.from_target[0].start_length
    layout = pair.context.engine.layout
    assert len(lengths_at_pages) == layout.pages_in(layout.live_blocks(length - 1))
    assert pair.generation.engine.stats.migrated_bytes == len(lengths_at_pages) * layout.page_bytes
    assert lengths_at_pages.count(length) <= 2 * sum(group.pages_per_block for group in layout.groups)


def test_a_source_keeps_so_little_in_flight_that_no_tail_waits_behind_other_streams(pair, monkeypatch):
    page_bytes = pair.generation.engine.page_bytes
    monkeypatch.setattr(pacing, "ASSUMED_SECONDS_PER_BYTE", pacing.ROUND_TRIP_SECONDS / (4 * page_bytes))
    prompts = [random_prompt(101, seed) for seed in range(3)]
    expected = [undisturbed(pair, prompt, max_tokens=150) for prompt in prompts]
    moves = [Move(pair, prompt, max_tokens=150) for prompt in prompts]
    pages_in_flight = []

    def note(item):
        if not any(departure.is_at_handover for departure in pair.generator.open_transfers.values()):
            pages_in_flight.append(sum(map(len, pair.generation.sends_in_flight.values())))
        return item

    pair.tamper = note
    for move in moves:
        move.begin()
    assert [move.finish() for move in moves] == expected
    # Each bulk alone has 25 blocks.
    assert 4 <= max(pages_in_flight) <= 8


def test_a_busy_target_queues_no_step_for_the_stream_to_wait_behind(pair):
    pair.swap_roles()
    pair.submit(random_prompt(9), max_tokens=200, remote=False)
    pair.swap_roles()
    move = Move(pair)
    assert pair.context.queued
    move.begin()
    pair.run(until=lambda: move.from_target)
    assert not pair.context.queued
    pair.run(until=lambda: len(move.from_target) > 2)
    assert pair.context.queued


def test_blocks_that_the_target_has_do_not_travel(pair):
    expected = undisturbed(pair)
    pair.warm("context", PROMPT)
    assert Move(pair).begin().finish() == expected
    bulk = of_kind(pair.context.sent, StreamRequest)[0]
    assert min(bulk.windows["full"].positions, default=len(PROMPT)) >= len(PROMPT) // 4


def test_a_target_that_asks_too_late_is_given_a_later_length(pair):
    expected = undisturbed(pair)
    move = Move(pair).begin()
    pair.run(until=lambda: of_kind(pair.generation.sent, StreamCommit))
    [commit] = of_kind(pair.generation.sent, StreamCommit)
    pair.context.frozen = True
    pair.run(until=lambda: len(move.client.stream.sequence.tokens) > commit.handover_length)
    pair.context.frozen = False
    assert move.finish() == expected
    [refusal] = of_kind(pair.generation.sent, Refuse)
    assert "has passed" in refusal.reason


def test_a_second_proposal_may_be_shorter_than_the_first(pair):
    expected = undisturbed(pair)
    move = Move(pair).begin()

    def refuse_a_distant_handover(item):
        if len(of_kind(pair.context.sent, StreamRequest)) > 2:
            return item
        if isinstance(item, StreamCommit):
            return item.model_copy(update={"handover_length": item.handover_length + 30})
        if isinstance(item, StreamRequest) and item.handover_length:
            return item.model_copy(update={"ticket": item.ticket + 1})
        return item

    pair.tamper = refuse_a_distant_handover
    assert move.finish() == expected
    first, second = (each.handover_length for each in of_kind(pair.generation.sent, StreamCommit)[:2])
    assert second < first + 30 == move.from_target[0].start_length


def test_a_stream_goes_on_where_it_is_if_the_target_freezes_in_the_handover(pair):
    expected = undisturbed(pair)
    move = Move(pair).begin()
    pair.run(until=lambda: len(of_kind(pair.context.sent, StreamRequest)) == 2)
    pair.context.frozen = True
    pair.run()
    assert len(move.client.stream.sequence.tokens) == pair.context.sent[-1].handover_length
    pair.wait(TIMEOUT * 0.4)
    assert scored(move.from_source) == expected
    pair.context.frozen = False
    assert move.stay("stood still") == expected


def test_a_stream_that_is_preempted_in_its_last_moment_is_not_also_handed_over(pair):
    expected = undisturbed(pair)
    move = Move(pair).begin()
    sequence = move.client.stream.sequence
    pair.run(until=lambda: len(of_kind(pair.context.sent, StreamRequest)) == 2)
    length = pair.context.sent[-1].handover_length
    pair.run(until=lambda: len(sequence.tokens) == length)
    pair.generation.engine.scheduler.preempt(sequence)
    assert move.stay("preempted") == expected


def test_a_stream_stays_if_its_target_hangs_up(pair):
    expected = undisturbed(pair)
    move = Move(pair).begin()
    pair.run(until=lambda: len(of_kind(pair.context.sent, StreamRequest)) == 2)
    pair.context.roles.generator.end(move.arriving)
    pair.context.loop.notify()
    pair.run()
    assert (scored(move.from_source), move.from_target) == (expected, [])
    pair.assert_clean()


def test_a_stream_that_is_about_to_end_stays(pair):
    assert Move(pair, after=56).begin().stay("end") == undisturbed(pair)


def test_a_target_without_room_says_so_in_good_time(tiny):
    pair = two_workers(tiny("gemma2"), context={"max_batch_size": 1})
    pair.swap_roles()
    other = pair.submit(random_prompt(9), max_tokens=200, remote=False)
    pair.swap_roles()
    move = Move(pair).begin()
    pair.now += TIMEOUT / 10
    pair.context.loop.on_tick()
    assert not other.outputs[-1].finish
    assert move.stay("no room") == undisturbed(pair)


def test_a_request_with_another_salt_adapter_or_reply_gets_nothing(pair, tiny, tmp_path):
    write_adapter(tiny("gemma2"), tmp_path)
    own = {"salt": b"a", "adapter": pair.add_adapter(tmp_path)}
    expected = undisturbed(pair, adapter=own["adapter"])
    for changes in ({"salt": b"b"}, {"adapter": b""}, {"generated": token_buffer([expected[0][0] ^ 1]).tobytes()}):
        assert Move(pair, **own).begin(**changes).stay("of another request") == expected
    assert pair.generation.engine.stats.migrated_bytes == 0
    assert Move(pair, **own).begin().finish() == expected


@wide
def test_narrowed_kv_stays_apart_on_the_target(tiny):
    pair = two_workers(tiny("gemma2"), transfer_dtype="int8")
    narrowed, exact = undisturbed(pair, remote=True), undisturbed(pair, max_tokens=3)
    assert Move(pair, remote=True).begin().finish() == narrowed
    text = PROMPT + [token for token, _ in narrowed]
    pair.swap_roles()
    client = pair.submit(text, remote=False)
    pair.run()
    assert client.outputs[0].reused_tokens < len(PROMPT) and exact != narrowed[:3]


@wide
@pytest.mark.parametrize("name", ["gemma2", "qwen3-next"])
def test_a_stream_with_drafts_in_flight_stops_at_its_length(tiny, name):
    pair = two_workers(tiny(name), **speculating("ngram", 3))
    fields = {"max_tokens": 120, "temperature": 0.0, "sampling": REPETITIVE}
    expected = undisturbed(pair, **fields)
    for after in range(5, 9):
        assert Move(pair, after=after, salt=bytes([after]), **fields).begin().finish() == expected
    assert draft_counts(pair.generation)[0] and draft_counts(pair.context)[0]


@wide
@pytest.mark.parametrize("method", ["eagle3", "draft_model"])
@pytest.mark.parametrize("has_drafter", [("generation", "context"), ("generation",), ("context",)], ids="+".join)
def test_a_drafters_kv_moves_too_or_is_zeroed(drafter_case, method, has_drafter):
    case = drafter_case("gemma2", method)
    pair = two_workers(case.target, **dict.fromkeys(has_drafter, case.options()))
    fields = {"max_tokens": 120, "temperature": 0.0}
    expected = undisturbed(pair, **fields)
    assert Move(pair, **fields).begin().finish() == expected
    handover = of_kind(pair.context.sent, StreamRequest)[-1]
    assert any(label.startswith("draft") for label in handover.windows) == (len(has_drafter) == 2)


def test_only_streams_whose_router_can_move_them_are_offered_and_also_later_ones(pair):
    pair.generator.offers.offer_all("drain")
    old, new = (pair.submit(PROMPT, remote=False, can_move=can_move) for can_move in (False, True))
    pair.run()
    pair.generator.offers.stop_offering()
    later = pair.submit(PROMPT, remote=False, can_move=True)
    pair.run()
    assert [[offer.cause for offer in of_kind(each.outputs, MoveOffer)] for each in (old, new, later)] == [
        [],
        ["drain"],
        [],
    ]


def test_a_filling_pool_offers_its_youngest_stream_before_it_preempts(tiny):
    pair = two_workers(tiny("gemma2"), generation={"kv_cache_size": "128KiB"})
    longest = pair.generation.engine.info.max_model_len
    clients = [
        pair.submit(random_prompt(9, seed), max_tokens=longest - 9, remote=False, can_move=True) for seed in range(3)
    ]
    scheduler = pair.generation.engine.scheduler
    pair.run(until=lambda: scheduler.preemptions)
    assert scheduler.preemptions
    oldest, _, youngest = (client.outputs for client in clients)
    assert not of_kind(oldest, MoveOffer)
    offer = of_kind(youngest, MoveOffer)[0]
    assert offer.cause == "full-pool" and len(scored(youngest[youngest.index(offer) :])) >= 8


def test_a_filling_pool_does_not_take_back_an_offer_that_the_router_asked_for(tiny):
    pair = two_workers(tiny("gemma2"), generation={"kv_cache_size": "128KiB"})
    longest = pair.generation.engine.info.max_model_len
    *_, youngest = (
        pair.submit(random_prompt(9, seed), max_tokens=longest - 9, remote=False, can_move=True) for seed in range(3)
    )
    pair.generator.offers.offer(youngest.stream, "asked")
    pair.run(until=lambda: len(of_kind(youngest.outputs, MoveOffer)) == 2)
    assert [offer.cause for offer in of_kind(youngest.outputs, MoveOffer)] == ["asked", "asked"]


def test_a_stream_takes_its_retention_along(pair):
    retention = (
        RetentionRange(start=0, end=18, priority=90, seconds=60.0),
        RetentionRange(start=len(PROMPT), end=None, priority=50, seconds=60.0),
    )
    assert Move(pair, retention=retention).begin().finish() == undisturbed(pair)
    claims = pair.context.engine.cache.tree.retained.claims.values()
    assert {claim.priority: len(claim.keys) for claim in claims} == {90: 4, 50: 24}
