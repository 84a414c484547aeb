"""Pages for groups of different kinds and shapes."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from transom.kvcache import Layout
from transom.services.engine.offload.disk import DiskStore
from transom.transceiver.cache_specs import KvSpec, StateSpec
from transom.transceiver.sharding import Sharding

PUBLISHED_SHAPES = {
    "Gemma 4 E2B": [KvSpec(1, 256, 512)] * 12 + [KvSpec(1, 512)] * 3 + [None] * 20,
    "Gemma 4 26B": [KvSpec(8, 256, 1024)] * 25 + [KvSpec(2, 512)] * 5,
    "Gemma 4 31B": [KvSpec(16, 256, 1024)] * 50 + [KvSpec(4, 512)] * 10,
    "Qwen3.5 397B": [StateSpec(16, 4, 128, 128, 3)] * 45 + [KvSpec(2, 256)] * 15,
    "Nemotron 3 Nano": [StateSpec(8, 8, 128, 64, 3)] * 23 + [KvSpec(2, 128)] * 6 + [None] * 23,
}
STATE = StateSpec(2, 2, 8, 8, 3)


def unused_share(layout, tokens):
    used = sum(group.used_bytes * group.spec.peak_blocks(tokens, 1, layout.tokens_per_block) for group in layout.groups)
    return 1 - used / (layout.peak_pages(tokens) * layout.page_bytes)


@pytest.mark.parametrize("name", PUBLISHED_SHAPES)
def test_published_shapes_waste_little_and_blocks_keep_their_size(name):
    for ranks, block, element in product((1, 2, 4, 8), (32, 64, 128), (None, "fp8")):
        layout = Layout.for_sharding(PUBLISHED_SHAPES[name], Sharding(ranks, block), 2, element)
        assert layout.tokens_per_block == block
        assert 0 <= unused_share(layout, 8192) < (0.1 if element is None else 0.16)


def test_the_state_of_the_largest_qwen_takes_183_mib_whatever_the_type_of_its_kv():
    wide, narrow = (
        Layout.for_sharding(PUBLISHED_SHAPES["Qwen3.5 397B"], Sharding(1, 32), 2, each) for each in (None, "fp8")
    )
    assert wide.groups[0].used_bytes == narrow.groups[0].used_bytes == 45 * ((4 << 20) + (72 << 10))
    assert (wide.page_bytes, wide.groups[0].pages_per_block) == (960 << 10, 196)


@pytest.mark.parametrize(
    ("caches", "cause"),
    [
        ([KvSpec(2, 8), KvSpec(2, 16)], "'full' have 2 different shapes"),
        ([STATE, StateSpec(2, 2, 8, 4, 3)], "'state' have 2 different shapes"),
        ([StateSpec(2, 2, 8, 8, 0)], "at least 2 wide"),
        ([None], "no layer keeps a cache"),
    ],
)
def test_caches_that_cannot_be_laid_out_are_refused(caches, cause):
    with pytest.raises(ValueError, match=cause):
        Layout.for_sharding(caches, Sharding(1, 4), 2)


@given(st.integers(1, 40), st.booleans(), st.integers(0, 120), st.sampled_from([4, 8, 32]), st.integers(1, 50))
def test_boundaries_and_peaks_follow_from_what_each_token_reads(window, is_chunked, tokens, block, step):
    spec = KvSpec(1, 2, window, is_chunked)
    layout = Layout.for_sharding([spec, STATE], Sharding(1, block), 2)

    def blocks_full_and_left(length):
        return length // block, spec.first_live_token(length) // block

    boundary = layout.next_boundary(tokens)
    assert blocks_full_and_left(tokens) == blocks_full_and_left(boundary - 1) != blocks_full_and_left(boundary)
    touched = range(spec.first_live_token(tokens) // block, (tokens + step - 1) // block + 1)
    assert len(touched) <= spec.peak_blocks(tokens + step, step, block)


def test_warming_up_gives_a_state_pages_of_its_own():
    layout = Layout.for_sharding([STATE] * 5 + [KvSpec(2, 8)], Sharding(1, 4), 2)
    (state_offset, kv_offset), table = layout.blank_tables(10)
    assert table[kv_offset:][:3] == [0, 0, 0]
    assert table[state_offset:] == list(range(1, layout.blank_pages))
    assert layout.blank_pages - 1 == layout.groups[0].pages_per_block > 1


def test_layouts_with_pages_of_one_size_do_not_share_a_disk_cache(tmp_path):
    caches = [StateSpec(2, 1, 64, 64, 3), KvSpec(2, 8)]
    options = [(4, 2, None), (8, 2, None), (4, 4, None), (4, 2, "fp8"), (4, 2, "int8")]
    layouts = [Layout.for_sharding(caches, Sharding(1, block), *types) for block, *types in options]
    assert len({layout.page_bytes for layout in layouts}) == 1
    folders = {DiskStore(tmp_path, "context", b"one model", layout).folder.parent for layout in layouts}
    assert len(folders) == len(layouts)


def test_shardings_with_equal_pages_and_ranks_do_not_share_a_disk_cache(tmp_path):
    shardings = [Sharding(2, 4), Sharding(1, 8, 2), Sharding(1, 4, 1, (0, 2)), Sharding(1, 4, 1, (0, 4))]
    caches = [KvSpec(1, 8), KvSpec(1, 8, window=8), None, None, KvSpec(1, 8, window=8)]
    layouts = [Layout.for_sharding(caches, sharding, 2) for sharding in shardings]
    assert len({(layout.page_shape, layout.sharding.ranks) for layout in layouts}) == 1
    folders = {DiskStore(tmp_path, "context", b"one model", layout, 2).folder.parent for layout in layouts}
    assert len(folders) == len(layouts)


def test_the_room_that_a_stage_has_for_caches_of_fuller_stages_counts_as_unused():
    caches = [KvSpec(1, 8, window=8)] * 3 + [KvSpec(1, 8)] * 2
    layout = Layout.for_sharding(caches, Sharding(1, 4, 1, (0, 2)), 2)
    cache_bytes, windowed_blocks, full_blocks = 4 * 2 * 8 * 2, 3, 10
    used = (3 * windowed_blocks + 2 * full_blocks) * cache_bytes
    assert 2 * layout.unused_bytes(40) == 2 * layout.peak_pages(40) * layout.page_bytes - used


@pytest.mark.parametrize("name", PUBLISHED_SHAPES)
def test_stripes_waste_as_little_as_blocks_of_their_length(name):
    caches = PUBLISHED_SHAPES[name]
    plain = Layout.for_sharding(caches, Sharding(2, 32), 2)
    for context in (2, 8):
        striped = Layout.for_sharding(caches, Sharding(2, 32 * context, context), 2)
        assert [group.used_bytes for group in striped.groups] == [group.used_bytes for group in plain.groups]
        assert unused_share(striped, 8192) < 0.1
