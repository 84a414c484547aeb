"""Slices of states, of entries and their buffers, and of KV of several shapes, between any two layouts of a model."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.marked_pools import UNTOUCHED, marked_ends
from support.sparse_caches import V3_2, V4_FLASH
from transom.kvcache import Layout
from transom.transceiver.cache_specs import BufferSpec, EntrySpec, KvSpec, StateSpec
from transom.transceiver.plan import Plan
from transom.transceiver.sharding import Sharding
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


@st.composite
def sparse_transfers(draw):
    rate = draw(st.sampled_from([2, 3, 4, 12, 16, 128]))
    kinds = [
        KvSpec(1, draw(SIZES), window=draw(st.sampled_from([None, 7])), is_latent=True),
        EntrySpec(draw(SIZES), is_indexer=True),
        EntrySpec(draw(SIZES), rate),
        BufferSpec(draw(SIZES), rate, overlaps=draw(st.booleans())),
    ]
    caches = draw(st.permutations([kind for kind in kinds for _ in range(draw(st.integers(1, 6)))]))
    element = draw(st.sampled_from([None, "int8"]))
    ends = [(draw(st.sampled_from([1, 2, 4])), draw(st.sampled_from([4, 8, 32])), element) for _ in range(2)]
    return caches, draw(st.sampled_from([1, 5, 12, 24, 38, 45, 131])), *ends


@settings(max_examples=120, deadline=None)
@given(transfers())
def test_all_that_is_live_lands_where_the_kernels_read_it_and_no_padding_travels(transfer):
    check_transfer(transfer)


@settings(max_examples=60, deadline=None)
@given(sparse_transfers())
def test_only_finished_entries_travel_whether_or_not_their_rate_and_the_block_sizes_divide_each_other(transfer):
    check_transfer(transfer)


def test_a_stretch_that_is_cut_short_lands_at_a_row_that_its_length_does_not_divide():
    # Its 3 rows divide the page, which has three caches of 8 rows.
    check_transfer(([EntrySpec(2, 4)] * 3, 45, (1, 32), (1, 32)))


@pytest.mark.parametrize("caches", [V3_2, V4_FLASH], ids=["v3.2", "v4"])
def test_the_slices_of_a_sparse_model_grow_with_its_groups_and_not_with_its_caches(caches):
    layout, sharding = Layout.for_sharding(caches, Sharding(1, 32), 2), Sharding(1, 32)
    wanted = layout.live_blocks(127_999)
    assert Plan(layout.geometries, sharding, sharding, wanted, 127_999).slice_count <= sum(map(len, wanted))


def check_transfer(transfer):
    sender, receiver, expected = marked_ends(*transfer)
    addresses = [bytes([rank]) for rank in range(8)]
    sources, targets = (end.spans(sender, receiver, addresses) for end in (sender, receiver))
    for source, target in zip(sources, targets, strict=True):
        assert source.numbers == target.numbers
        assert (int.from_bytes(source.peer), int.from_bytes(target.peer)) == (target.rank, source.rank)
        assert source.slice_bytes <= min(end.layout.largest_slice_bytes for end in (sender, receiver))
        half = len(source.numbers) // 2
        for part in [(0, half)] * bool(half) + [(half, len(source.numbers))]:
            message = np.empty(source.part(*part).size_bytes, np.uint8)
            HostMemory(sender.pools[source.rank], 1, 1).gather(source.part(*part), message)
            HostMemory(receiver.pools[target.rank], 1, 1).scatter(message, target.part(*part))

    assert np.array_equal(receiver.pools, expected)
    plan = sender.plan(sender, receiver)
    assert sorted(number for span in sources for number in span.numbers) == list(range(plan.slice_count))
    assert sum(plan.group_bytes) == sum(span.size_bytes for span in sources) == np.count_nonzero(expected != UNTOUCHED)
    shardings = sender.sharding, receiver.sharding
    live = list(zip(receiver.layout.geometries, receiver.layout.live_blocks(receiver.length), strict=True))
    assert plan.group_bytes == [each.blocks_bytes(*shardings, at, receiver.length) for each, at in live]
    assert plan.group_bytes == [each.blocks_bytes(*shardings, {*at}, receiver.length) for each, at in live]
