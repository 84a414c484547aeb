"""Transfers between any two shardings of any model, with real bytes in pools that the real Layout has laid out."""

from collections import Counter
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.marked_pools import UNTOUCHED, marked_ends, travelling_blocks
from support.sparse_caches import V4_FLASH
from transom.kvcache import Layout
from transom.proto.transfer import PACKED_MESSAGE_BYTES
from transom.transceiver import parts
from transom.transceiver.cache_specs import BufferSpec, EntrySpec, KvSpec, StateSpec
from transom.transceiver.plan import Plan, Side
from transom.transceiver.sharding import Sharding
from transom.transceiver.spans import Expected
from transom.transceiver.traffic import pair_bytes
from transom.transceiver.ucx.memory import HostMemory

ADDRESSES = [bytes([rank]) for rank in range(256)]
SIZES = st.sampled_from([2, 4, 6])
LLAMA_LAYER = KvSpec(8, 128)
GEMMA_3_27B = [KvSpec(16, 128, None if layer % 6 == 5 else 1024) for layer in range(62)]
FOUR_STAGES, THREE_STAGES = (0, 16, 31, 47), (0, 21, 42)


class End(NamedTuple):
    tensor: int = 1
    tokens_per_block: int = 8
    kv_element: str | None = None
    context: int = 1
    stage_starts: tuple[int, ...] = (0,)
    draft: tuple = ()


@st.composite
def models(draw):
    heads = st.sampled_from(draw(st.sampled_from([[1, 2, 4], [1, 6]])))
    shapes = st.sampled_from([(draw(heads), draw(SIZES)) for _ in range(draw(st.integers(1, 2)))])
    is_latent = draw(st.booleans())
    rate = draw(st.sampled_from([2, 3, 4, 12, 16]))
    kinds = [
        KvSpec(*draw(shapes), is_latent=is_latent),
        KvSpec(*draw(shapes), window=draw(st.sampled_from([2, 7, 16])), is_latent=is_latent),
        KvSpec(*draw(shapes), window=12, is_chunked=True, is_latent=is_latent),
        StateSpec(draw(heads), draw(st.integers(1, 3)), draw(SIZES), draw(SIZES), draw(st.integers(1, 3))),
        EntrySpec(draw(SIZES), is_indexer=True),
        EntrySpec(draw(SIZES), rate),
        BufferSpec(draw(SIZES), rate, overlaps=draw(st.booleans())),
    ]
    used = draw(st.lists(st.sampled_from(kinds[: draw(st.sampled_from([2, 4, 7]))]), min_size=1, unique=True))
    return draw(st.permutations([None, *(kind for kind in used for _ in range(draw(st.integers(1, 6))))]))


@st.composite
def ends(draw, caches, element):
    heads = {spec.heads for spec in caches if spec}
    sizes = [size for size in (1, 2, 3, 4, 8) if not any(size % each and each % size for each in heads)]
    block_size = draw(st.sampled_from([4, 8, 32]))
    context = draw(st.sampled_from([size for size in (1, 2, 4, 8) if size <= block_size]))
    cuts = draw(st.sets(st.integers(1, len(caches) - 1), max_size=3))
    return End(draw(st.sampled_from(sizes)), block_size, element, context, (0, *sorted(cuts)))


@st.composite
def transfers(draw):
    """The receiver wants its live blocks, or else any, as if it had the others or took those outside windows too."""
    caches = draw(models())
    element = draw(st.sampled_from([None, "int8"]))
    sender, receiver = draw(ends(caches, element)), draw(ends(caches, element))
    length = draw(st.integers(1, 70))
    layout = Layout.for_sharding(caches, Sharding(1, receiver.tokens_per_block), 2)
    wanted = layout.live_blocks(length)
    if draw(st.booleans()):
        wanted = [sorted(draw(st.sets(st.sampled_from(blocks)))) for blocks in layout.all_blocks(length)]
    return caches, length, sender, receiver, wanted, draw(st.integers(0, length))


def check_transfer(caches, length, sender_end, receiver_end, wanted=None, first_chunk=0):
    """Send stage by stage in two chunks, claim each message as a link does, and return the bytes of each pair."""
    sender, receiver, expected = marked_ends(caches, length, sender_end, receiver_end, wanted)
    plan, receivers_plan = (end.plan(sender, receiver, wanted) for end in (sender, receiver))
    everything = [range(len(stretches)) for stretches in receivers_plan.stretches]
    targets = receiver.spans_of(receivers_plan, Side(False, ADDRESSES), everything)
    awaited = [Expected(span for span in targets if span.rank == rank) for rank in range(len(receiver.pools))]
    readers, writers = ([HostMemory(pool, 1, 1) for pool in end.pools] for end in (sender, receiver))
    writes = np.zeros((len(receiver.pools), receiver.pools[0].size), np.uint8)
    numbers, moved = [], Counter()
    smaller_buffer = min(end.layout.largest_slice_bytes for end in (sender, receiver))

    for stage, layers in enumerate(dict.fromkeys(layers for layers, *_ in reversed(sender.places))):
        for source in spans_of_stage(sender, plan, stage, first_chunk):
            assert sender.places[source.rank][0] == layers
            rank = int.from_bytes(source.peer)
            for sent in source.messages(3 * source.slice_bytes):
                target, fault = awaited[rank].claim(sent.numbers[0], sent.size_bytes, sent.size_bytes)
                assert (fault, target.numbers, int.from_bytes(target.peer)) == (None, sent.numbers, source.rank)
                assert sender.draft or receiver.draft or target.cut.piece_bytes == sent.cut.piece_bytes
                assert sent.slice_bytes <= max(parts.PACKED_MESSAGE_BYTES, smaller_buffer)
                message = np.empty(sent.size_bytes, np.uint8)
                readers[source.rank].gather(sent, message)
                writers[rank].scatter(message, target)
                np.add.at(writes[rank], target.row_offsets()[:, None] + np.arange(target.cut.row_bytes), 1)
                numbers += sent.numbers
                moved[source.rank, rank] += len(message)

    assert np.array_equal(receiver.pools, expected)
    assert np.array_equal(writes.ravel(), expected.ravel() != UNTOUCHED)
    assert moved.total() == np.count_nonzero(writes) == sum(plan.group_bytes)
    assert sorted(numbers) == list(range(plan.slice_count))
    assert (plan.slice_count, plan.group_bytes) == (receivers_plan.slice_count, receivers_plan.group_bytes)
    check_sizes(sender, receiver, travelling_blocks(sender, receiver, wanted), plan, moved)
    return moved


def spans_of_stage(sender, plan, stage, first_chunk):
    written = [plan.stretches_before(group, first_chunk) for group in range(len(plan.stretches))]
    groups = list(zip(plan.stretches_of_stage(stage), written, strict=True))
    for chunk in (
        [stretches[:count] for stretches, count in groups],
        [stretches[count:] for stretches, count in groups],
    ):
        spans = sender.spans_of(plan, Side(True, ADDRESSES), chunk, stage)
        assert bool(spans) == any(chunk)
        yield from spans


def check_sizes(sender, receiver, wanted, plan, moved):
    """What `transom plan` and the metrics count without a plan."""
    shardings = sender.sharding, receiver.sharding
    for end in (sender, receiver):
        geometries = end.layout.geometries[: len(wanted)]
        if all(isinstance(blocks, range) for blocks in wanted):
            assert pair_bytes(geometries, *shardings, wanted, sender.length) == moved
        groups = zip(geometries, wanted, strict=True)
        sizes = [geometry.blocks_bytes(*shardings, blocks, sender.length) for geometry, blocks in groups]
        assert sizes == plan.group_bytes


@pytest.mark.parametrize("examples", [60, pytest.param(400, marks=pytest.mark.wide)])
def test_every_live_entry_arrives_exactly_once_at_the_rank_that_needs_it_and_nothing_else_travels(
    examples, monkeypatch
):
    @settings(max_examples=examples, deadline=None)
    @given(transfers(), st.sampled_from([PACKED_MESSAGE_BYTES, 200]))
    def check(transfer, message_bytes):
        # With short messages a block takes several slices, as it does in a large model.
        monkeypatch.setattr(parts, "PACKED_MESSAGE_BYTES", message_bytes)
        check_transfer(*transfer)

    check()


@st.composite
def drafters(draw, caches):
    """A head, one with an indexer, or a draft model with a window. Its heads suit every sharding of the target."""
    heads = draw(st.sampled_from(sorted({1, *(spec.heads for spec in caches if spec)})))
    full = KvSpec(heads, draw(SIZES), is_latent=draw(st.booleans()))
    windowed = replace(full, window=7)
    draft = draw(st.sampled_from([[full], [full, EntrySpec(2, is_indexer=True)], [windowed, windowed, full] * 2]))
    return tuple(spec.as_draft() for spec in draft)


@st.composite
def transfers_with_drafters(draw):
    """One side has a drafter, and the other has the same, another or none."""
    caches = draw(models())
    element = draw(st.sampled_from([None, "int8"]))
    both = [draw(ends(caches, element)) for _ in range(2)]
    if draw(st.booleans()):
        both = [end._replace(context=1, stage_starts=(0,)) for end in both]
    draft = draw(drafters(caches))
    drafts = draw(st.permutations([draft, draw(st.sampled_from([draft, draw(drafters(caches)), ()]))]))
    sender, receiver = (end._replace(draft=each) for end, each in zip(both, drafts, strict=True))
    length = draw(st.integers(1, 70))
    return caches, length, sender, receiver, None, draw(st.integers(0, length))


@pytest.mark.parametrize("examples", [20, pytest.param(200, marks=pytest.mark.wide)])
def test_a_drafters_groups_arrive_only_from_the_same_drafter_and_the_targets_from_any(examples, monkeypatch):
    @settings(max_examples=examples, deadline=None)
    @given(transfers_with_drafters(), st.sampled_from([PACKED_MESSAGE_BYTES, 200]))
    def check(transfer, message_bytes):
        monkeypatch.setattr(parts, "PACKED_MESSAGE_BYTES", message_bytes)
        check_transfer(*transfer)

    check()


@pytest.mark.parametrize("layers", [44, 47], ids=["pages divide a slice", "they do not"])
@pytest.mark.parametrize("other", [End(2, 4), End(1, 16), End(stage_starts=(0, 22))], ids=["heads", "tokens", "stages"])
def test_slices_of_many_layers_are_put_together_from_pages_of_a_few(layers, other):
    caches, with_head = [KvSpec(4, 2)] * layers, End(draft=(KvSpec(4, 2).as_draft(),))
    layout = Layout.for_sharding([*caches, *with_head.draft], Sharding(1, 8), 2)
    assert 1 < layout.groups[0].caches_per_page < layers
    check_transfer(caches, 19, with_head, other)
    check_transfer(caches, 19, other, with_head)


def test_a_prompt_of_three_tokens_gives_most_context_ranks_nothing():
    moved = check_transfer([KvSpec(1, 4)] * 2, 3, End(), End(context=4))
    token_bytes = 2 * 2 * 4 * 2
    assert moved == {(0, 0): 2 * token_bytes, (0, 1): token_bytes}


def test_a_stage_that_lacks_a_group_or_keeps_nothing_sends_none_of_it():
    window, full = KvSpec(2, 4, window=8), KvSpec(2, 4)
    moved = check_transfer([window, window, None, window, full], 40, End(stage_starts=(0, 2, 3)), End(2))
    block_bytes = 8 * 2 * 4 * 2
    assert moved == {(rank, head): blocks * block_bytes for rank, blocks in [(2, 2), (0, 6)] for head in range(2)}


@pytest.mark.parametrize("ends", list(permutations([End(), End(stage_starts=(0, 1, 3))])), ids=["to", "from"])
def test_a_stage_whose_layers_lie_across_two_of_the_peers_pages(ends):
    """Both sides have two layers in a page, and the middle stage has the second and the third."""
    check_transfer([KvSpec(2, 4)] * 4 + [KvSpec(2, 4, window=8)] * 2, 21, *ends)


def test_a_last_stretch_whose_length_divides_the_page_but_not_its_place_in_it():
    """It has 3 tokens, from token 8 of a page of 3 layers."""
    check_transfer([KvSpec(1, 4)] * 3, 11, End(tokens_per_block=32), End(stage_starts=(0, 1)))


@pytest.mark.parametrize(
    ("spec", "sender", "receiver"),
    [
        (KvSpec(1, 4, is_latent=True), End(4), End(context=4)),
        (KvSpec(1, 4, is_latent=True), End(4), End(stage_starts=(0, 1, 2, 3))),
        (KvSpec(2, 4), End(4), End(2, context=2)),
        (StateSpec(1, 1, 2, 2, 1), End(2, context=2), End(context=4)),
    ],
    ids=["stripes", "stages", "heads and stripes", "a state"],
)
def test_copies_share_the_sending(spec, sender, receiver):
    moved = check_transfer([spec] * 4, 32, sender, receiver)
    assert sorted(rank for rank, _ in moved) == [0, 1, 2, 3]
    assert len(set(moved.values())) == 1


def long_transfer(caches, sender, receiver):
    """The sender's plan and spans for a prompt of 128,000 tokens."""
    layout = Layout.for_sharding(caches, sender, 2)
    plan = Plan(layout.geometries, sender, receiver, layout.live_blocks(127_999), 127_999)
    spans = []
    for index, (group, stretches) in enumerate(zip(layout.groups, plan.stretches, strict=True)):
        pages = np.arange(len(stretches) * group.pages_per_block).reshape(-1, group.pages_per_block)
        spans += plan.spans(Side(True, ADDRESSES), index, range(len(stretches)), pages)
    return plan, spans


@pytest.mark.parametrize("caches", [[LLAMA_LAYER] * 62, GEMMA_3_27B, V4_FLASH], ids=["llama", "gemma", "v4"])
@pytest.mark.parametrize(
    ("receiver", "pairs"), [(Sharding(1, 32, 8), 4 * 8), (Sharding(1, 32, 1, THREE_STAGES), 6)], ids=["8", "3"]
)
def test_the_books_of_a_long_prompt_grow_with_its_blocks_and_pairs_and_not_with_its_layers(caches, receiver, pairs):
    plan, spans = long_transfer(caches, Sharding(1, 32, 1, FOUR_STAGES), receiver)
    stretches = sum(map(len, plan.stretches))
    assert plan.slice_count <= stretches * pairs
    assert len(spans) <= 2 * pairs * len(plan.stretches)
    arrays = {id(span.unshifted_offsets): len(span.unshifted_offsets) for span in spans}
    assert sum(arrays.values()) <= 2 * 4000 * len(caches)
    messages = sum(1 for span in spans for _ in span.messages(PACKED_MESSAGE_BYTES))
    assert messages <= len(spans) + 2 * sum(plan.group_bytes) / PACKED_MESSAGE_BYTES


@pytest.mark.parametrize("caches", [GEMMA_3_27B, [StateSpec(16, 2, 128, 128, 3)] * 61], ids=["kv", "state"])
def test_no_slice_outgrows_a_staging_buffer(caches):
    _, spans = long_transfer(caches, Sharding(1, 32), Sharding(1, 32, 1, (0, 60)))
    assert PACKED_MESSAGE_BYTES / 8 < max(span.slice_bytes for span in spans) <= PACKED_MESSAGE_BYTES


def test_equal_pipelines_move_whole_pages_which_can_be_read_in_place():
    sharding = Sharding(1, 32, 1, (0, 8, 16, 24))
    _, spans = long_transfer([LLAMA_LAYER] * 32, sharding, sharding)
    whole_blocks = [span for span in spans if len(span.numbers) > 1]
    assert [(span.cut.is_contiguous, span.cut.pieces) for span in whole_blocks] == [(True, 1)] * 4


def test_the_bytes_of_each_pair_are_known_for_a_prompt_that_is_too_long_to_list():
    sender, receiver = Sharding(2, 16, 1, (0, 1)), Sharding(1, 64, 2)
    layout = Layout.for_sharding([LLAMA_LAYER] * 3, receiver, 2)
    length = 64 * 10**12 + 33
    sizes = pair_bytes(layout.geometries, sender, receiver, layout.live_blocks(length), length)
    tokens, layers = [32 * 10**12 + 32, 32 * 10**12 + 1], [2, 2, 1, 1]
    assert sizes == {
        (rank, context): layers[rank] * tokens[context] * 4 * 2 * 128 * 2 for rank in range(4) for context in range(2)
    }
