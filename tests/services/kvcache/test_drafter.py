"""What a drafter changes in a cache: smaller pages, and keys that look one token ahead."""

import pytest

from support.audit import audit
from transom.kvcache import CacheManager, Layout
from transom.proto.tokens import token_buffer
from transom.services.kvcache.keys import LookaheadKeys
from transom.transceiver.cache_specs import EntrySpec, KvSpec, StateSpec
from transom.transceiver.sharding import Sharding

FULL, WINDOW, STATE = KvSpec(1, 4), KvSpec(1, 4, window=6), StateSpec(1, 1, 2, 2, 1)
MLA = KvSpec(1, 576, is_latent=True, rope_size=64)
INDEXER = EntrySpec(128, is_indexer=True)
TEXT = list(range(1, 30))


def keys_of(tokens):
    return LookaheadKeys(token_buffer(tokens), 4)


def cache_of(*caches):
    return CacheManager(Layout.for_sharding([*caches, FULL.as_draft()], Sharding(1, 4), 2), 200)


def compute(cache, tokens):
    """Run all of the tokens, without learning of the next."""
    lease = cache.open(keys_of(tokens))
    while lease.written < len(tokens):
        cache.advance(lease, cache.grow(lease, len(tokens)))
    return lease


def hit(cache, tokens):
    return cache.planner.match(keys_of(tokens), len(tokens) - 1, None).tokens


def test_the_key_of_a_prefix_covers_one_more_token_and_no_other():
    keys, other = keys_of(TEXT), keys_of([*TEXT[:8], 99, *TEXT[9:]])
    assert [keys.prefix_key(end) == other.prefix_key(end) for end in range(1, 12)] == [True] * 7 + [False] * 4


@pytest.mark.parametrize("length", [7, 8])
def test_a_whole_sequence_has_a_key_once_its_next_token_is_foreseen(length):
    keys = keys_of(TEXT[:length])
    assert list(keys.following(length - 2, length + 1)) == [TEXT[length - 1], 0, 0]
    assert len(keys.block_keys(0, 2)) == 1
    with pytest.raises(ValueError, match="no key until the token after them is known"):
        keys.prefix_key(length)

    keys.foresee(TEXT[length])
    assert list(keys.following(length - 2, length + 1)) == [TEXT[length - 1], TEXT[length], 0]
    assert keys.prefix_key(length) == keys_of(TEXT).prefix_key(length)
    keys.append(TEXT[length])
    assert (keys.keyed_tokens, list(keys.following(length, length + 1))) == (length, [0])


@pytest.mark.parametrize("shared", range(1, 14))
def test_prompts_share_no_row_that_depends_on_where_they_differ(shared):
    cache = cache_of(FULL)
    cache.release(compute(cache, TEXT))
    assert hit(cache, [*TEXT[:shared], 99, 99]) == shared - 1


@pytest.mark.parametrize("length", [11, 12, 13])
@pytest.mark.parametrize("target", [FULL, WINDOW, STATE], ids=lambda spec: spec.label)
@pytest.mark.parametrize("is_foreseen", [True, False])
def test_the_last_row_is_kept_only_if_the_token_after_it_is_known(length, target, is_foreseen):
    cache = cache_of(target)
    lease = compute(cache, TEXT[:length])
    if is_foreseen:
        lease.keys.foresee(TEXT[length])
    cache.release(lease, scheduled=length)
    audit(cache, leases=[])
    assert hit(cache, TEXT) == length if is_foreseen else hit(cache, TEXT) < length
    # An unknown token is given to the head as 0, which must not make it a match for 0.
    assert hit(cache, [*TEXT[:length], 0, 0]) < length


def test_a_step_in_flight_leaves_no_snapshot_whose_next_token_is_unknown():
    cache = cache_of(STATE, FULL)
    lease = compute(cache, TEXT[:11])
    lease.keys.append(TEXT[11])
    cache.grow(lease, 12)
    cache.grow(lease, 13, start=12)  # It copies the state at the end of a block, which has no key yet.
    cache.release(lease, scheduled=12)
    audit(cache, leases=[])
    assert hit(cache, TEXT) == hit(cache, [*TEXT[:12], 0, 0]) == 10


@pytest.mark.parametrize(
    ("target", "draft"),
    [
        ([MLA] * 61, [MLA]),
        ([MLA, INDEXER] * 61, [MLA, INDEXER]),
        ([KvSpec(8, 128)] * 80, [KvSpec(8, 128)]),
        ([KvSpec(8, 128)] * 80, [KvSpec(8, 64)] * 16),
    ],
    ids=["deepseek", "sparse", "llama", "draft model"],
)
def test_a_drafter_gets_pages_that_waste_little_and_have_several_layers(target, draft):
    layout = Layout.for_sharding([*target, *(spec.as_draft() for spec in draft)], Sharding(1, 32), 2)
    assert layout.groups[: len(layout.target_groups)] == layout.target_groups
    assert layout.groups[-1].label.startswith("draft-")
    assert layout.unused_bytes(8192) < 0.06 * layout.peak_pages(8192) * layout.page_bytes
    assert layout.groups[0].caches_per_page > 1
