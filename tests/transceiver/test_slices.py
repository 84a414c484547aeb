"""Transfers between unequal layouts: the plan of slices, and whole requests that follow it."""

from collections import Counter
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.checkpoints import LARGE, random_prompt
from support.pair import Pair
from support.reference import assert_right
from transom.transceiver import sharding as shardings
from transom.transceiver.cache_specs import KvSpec
from transom.transceiver.parts import Geometry, KvPart
from transom.transceiver.plan import Plan, Side

ROWS_PER_HEAD = 2


class Sharding(NamedTuple):
    """A worker of a model whose groups all have `kv_heads`."""

    kv_heads: int
    ranks: int
    tokens_per_block: int


@st.composite
def transfers(draw):
    heads, length = draw(st.sampled_from([1, 2, 3, 4, 6, 8, 16])), draw(st.integers(1, 70))
    sizes = st.sampled_from([ranks for ranks in range(1, 9) if not (heads % ranks and ranks % heads)])
    sender, receiver = (Sharding(heads, draw(sizes), draw(st.sampled_from([4, 8, 16, 32]))) for _ in "sr")
    pages_per_block = draw(st.lists(st.integers(1, 3), min_size=1, max_size=2))
    positions = st.sets(st.integers(0, (length - 1) // receiver.tokens_per_block)).map(sorted)
    return sender, receiver, [draw(positions) for _ in pages_per_block], pages_per_block, length


def heads_needed(side, rank):
    """By brute force: those that the rank's query heads read."""
    sharing = 840  # every number of ranks divides it
    queries = np.arange(side.kv_heads * sharing).reshape(side.ranks, -1)[rank]
    return sorted(set((queries // sharing).tolist()))


def slices_at(sharding, is_sender, plan, pages_per_block, length):
    """For each slice's number: its rank, its peer's, and what a pool of that side holds where the slice points."""
    blocks = -(-length // sharding.tokens_per_block)
    side = Side(is_sender, peer_addresses=[bytes([rank]) for rank in range(8)])
    found = {}
    for group, columns in enumerate(pages_per_block):
        pages = np.random.default_rng(group).permutation(blocks * columns).reshape(blocks, columns)
        places = [divmod(index, columns) for index in np.argsort(pages, axis=None).tolist()]
        stretches = range(len(plan.stretches[group]))
        for span in plan.spans(side, group, stretches, pages[plan.positions(side, group, stretches)]):
            within_page = heads_needed(sharding, span.rank), range(ROWS_PER_HEAD), range(sharding.tokens_per_block)
            pool = [
                (group, column, head, row, position * sharding.tokens_per_block + token)
                for (position, column), head, row, token in product(places, *within_page)
            ]
            size = span.cut.row_bytes
            for one in span.messages(0):
                contents = [element for row in one.rows() for element in pool[row * size : (row + 1) * size]]
                assert one.numbers[0] not in found
                found[one.numbers[0]] = span.rank, int.from_bytes(span.peer), contents
    return found


def plan_for(own, sender, receiver, wanted, pages_per_block, length):
    """The plan as `own` makes it. A page has one layer, and a row of one byte for each token."""
    page_bytes = len(heads_needed(own, 0)) * ROWS_PER_HEAD * own.tokens_per_block
    parts = [KvPart(layers, 1, 1, ROWS_PER_HEAD, own.tokens_per_block, token_bytes=1) for layers in pages_per_block]
    geometries = [Geometry(KvSpec(own.kv_heads, 1), tuple(range(part.caches)), page_bytes, (part,)) for part in parts]
    ends = (shardings.Sharding(end.ranks, end.tokens_per_block) for end in (sender, receiver))
    return Plan(geometries, *ends, wanted, length)


@settings(max_examples=200)
@given(transfers())
@example((Sharding(6, 2, 4), Sharding(6, 3, 4), [[0]], [1], 4))  # neither side's heads divide the other's
def test_each_needed_element_arrives_once_at_each_rank_that_needs_it_and_nothing_else_is_sent(transfer):
    sender, receiver, wanted, pages_per_block, length = transfer
    plan = plan_for(sender, *transfer)
    sent = slices_at(sender, True, plan, pages_per_block, length)
    received = slices_at(receiver, False, plan_for(receiver, *transfer), pages_per_block, length)
    assert sorted(sent) == sorted(received) == list(range(plan.slice_count))
    arrived = Counter()
    for number, (sending_rank, receiving_rank, contents) in sent.items():
        assert sending_rank < sender.ranks
        assert received[number] == (receiving_rank, sending_rank, contents)
        arrived.update((receiving_rank, *element) for element in contents)
    assert arrived.total() == sum(plan.group_bytes)
    # The last block travels to the end of the smaller of the two sizes.
    end = length + -length % min(sender.tokens_per_block, receiver.tokens_per_block)
    assert arrived == {
        (rank, group, column, head, row, token): 1
        for rank, (group, positions) in product(range(receiver.ranks), enumerate(wanted))
        for column, head, token in product(range(pages_per_block[group]), heads_needed(receiver, rank), range(end))
        for row in range(ROWS_PER_HEAD)
        if token // receiver.tokens_per_block in positions
    }


def test_slices_are_numbered_by_group_then_token_then_column_then_rank():
    sender = Sharding(4, 2, 4)
    plan = plan_for(sender, sender, Sharding(4, 1, 8), wanted=[[0], [0]], pages_per_block=[2, 1], length=8)
    first_elements = [contents[0] for _, (*_, contents) in sorted(slices_at(sender, True, plan, [2, 1], 8).items())]
    assert [(group, token, column, head) for group, column, head, _, token in first_elements] == [
        *product([0], [0, 4], [0, 1], [0, 2]),
        *product([1], [0, 4], [0], [0, 2]),
    ]


@pytest.mark.parametrize("sharding", [Sharding(8, 4, 16), Sharding(2, 8, 16)])
def test_equal_layouts_move_whole_pages_between_equal_ranks(sharding):
    found = slices_at(sharding, True, plan_for(sharding, sharding, sharding, [[0, 1]], [2], 20), [2], 20)
    page_bytes = len(heads_needed(sharding, 0)) * ROWS_PER_HEAD * 16
    assert len(found) == 4 * sharding.ranks
    assert all(rank == peer and len(contents) == page_bytes for rank, peer, contents in found.values())


@pytest.mark.parametrize(("sender", "receiver"), [(16, 4), (4, 16)])
@pytest.mark.parametrize("name", ["gemma3", *(pytest.param(name, marks=pytest.mark.wide) for name in LARGE)])
def test_block_sizes_may_differ_whichever_side_has_the_prefix(tiny, name, sender, receiver):
    sizes = {"tokens_per_block": sender}, {"tokens_per_block": receiver}
    pair = Pair(tiny(name), *sizes, max_num_tokens=40, swa_scratch_reuse="auto")
    for length, warm in product((2, 17, 33, 42, 47, 91), (None, "context", "generation")):
        prompt = random_prompt(length, warm)
        if warm and length > 9:
            pair.warm(warm, prompt[: length - (1 if warm == "context" else 9)])
        assert_right(tiny(name), prompt, pair.answer(prompt, max_tokens=2))
    assert pair.failures == 0 < min(pair.blocks_moved)
    pair.assert_clean()
