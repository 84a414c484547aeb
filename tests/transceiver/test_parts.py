"""Slices of states, and of KV whose groups differ in shape, between any two layouts of a model."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from support.marked_pools import UNTOUCHED, marked_ends
from transom.transceiver.cache_specs import KvSpec, StateSpec
from transom.transceiver.ucx.memory import HostMemory

HEADS = st.sampled_from([1, 2, 4, 8])
SIZES = st.sampled_from([2, 4, 6, 16])


@st.composite
def transfers(draw):
    shapes = st.sampled_from([(draw(HEADS), draw(SIZES)), (draw(HEADS), draw(SIZES))])
    kinds = [
        KvSpec(*draw(shapes)),
        KvSpec(*draw(shapes), window=7),
        KvSpec(*draw(shapes), window=12, is_chunked=True),
        StateSpec(draw(HEADS), draw(st.integers(1, 3)), draw(SIZES), draw(SIZES), draw(st.integers(1, 3))),
    ]
    used = draw(st.lists(st.sampled_from(kinds), min_size=1, unique=True))
    caches = draw(st.permutations([None, *(kind for kind in used for _ in range(draw(st.integers(1, 6))))]))
    element = draw(st.sampled_from([None, "int8"]))
    ends = [(draw(HEADS), draw(st.sampled_from([4, 8, 32])), element) for _ in range(2)]
    return caches, draw(st.sampled_from([1, 5, 12, 24, 37])), *ends


@settings(max_examples=120, deadline=None)
@given(transfers())
def test_all_that_is_live_lands_where_the_kernels_read_it_and_no_padding_travels(transfer):
    sender, receiver, expected = marked_ends(*transfer)
    addresses = [bytes([rank]) for rank in range(8)]
    sources, targets = (end.spans(sender, receiver, addresses) for end in (sender, receiver))
    for source, target in zip(sources, targets, strict=True):
        assert source.numbers == target.numbers
        assert (int.from_bytes(source.peer), int.from_bytes(target.peer)) == (target.rank, source.rank)
        message = np.empty(source.size_bytes, np.uint8)
        HostMemory(sender.pools[source.rank], 1, 1).gather(source, message)
        HostMemory(receiver.pools[target.rank], 1, 1).scatter(message, target)

    assert np.array_equal(receiver.pools, expected)
    plan = sender.plan(sender, receiver)
    assert sorted(number for span in sources for number in span.numbers) == list(range(plan.slice_count))
    assert sum(plan.group_bytes) == sum(span.size_bytes for span in sources) == np.count_nonzero(expected != UNTOUCHED)
