"""Transfers between unequal layouts: the plan of slices, and whole requests that follow it."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.checkpoints import LARGE, random_prompt
from support.pair import Pair
from support.reference import assert_right
from transom.transceiver.slices import Sharding, plan_slices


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


def elements(side, rank, piece):
    """What the rank's page holds where the slice's cut points."""
    first = side.position_of(piece) * side.tokens_per_block
    page = np.array(
        [[[(head, first + at) for at in range(side.tokens_per_block)]] for head in heads_needed(side, rank)]
    )
    return list(map(tuple, page[side.cut(rank, piece)].reshape(-1, 2).tolist()))


@settings(max_examples=200)
@given(transfers())
def test_each_needed_element_arrives_once_at_each_rank_that_needs_it_and_nothing_else_is_sent(transfer):
    sender, receiver, wanted, pages_per_block, length = transfer
    arrived = Counter()
    for piece in plan_slices(*transfer):
        assert piece.sender < sender.ranks
        sent = elements(sender, piece.sender, piece)
        assert sent == elements(receiver, piece.receiver, piece)
        arrived.update((piece.receiver, piece.group, piece.column, *element) for element in sent)
    # The last block travels to the end of the smaller of the two sizes.
    end = length + -length % min(sender.tokens_per_block, receiver.tokens_per_block)
    assert arrived == {
        (rank, group, column, head, token): 1
        for rank, (group, positions) in product(range(receiver.ranks), enumerate(wanted))
        for column, head, token in product(range(pages_per_block[group]), heads_needed(receiver, rank), range(end))
        if token // receiver.tokens_per_block in positions
    }


def test_slices_are_numbered_as_in_the_modules_picture():
    slices = plan_slices(Sharding(4, 2, 4), Sharding(4, 1, 8), wanted=[[0]], pages_per_block=[1], length=8)
    assert [(piece.sender, piece.heads, piece.tokens) for piece in slices] == [
        (0, range(2), range(4)),
        (1, range(2, 4), range(4)),
        (0, range(2), range(4, 8)),
        (1, range(2, 4), range(4, 8)),
    ]


@pytest.mark.parametrize("side", [Sharding(8, 4, 16), Sharding(2, 8, 16)])
def test_equal_layouts_move_whole_pages_between_equal_ranks(side):
    slices = plan_slices(side, side, [[0, 1]], [2], 20)
    assert len(slices) == 4 * side.ranks
    assert all(piece.sender == piece.receiver and side.cut(piece.sender, piece) == () for piece in slices)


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
