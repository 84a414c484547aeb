"""Block keys: what they accept, and what they tell apart."""

from array import array

import numpy as np
import pytest

from transom.kvcache import CacheManager, Keys, Layout
from transom.proto.prompt import Prompt
from transom.services.kvcache.keys import prompt_keys


def keys(tokens, **more):
    return Keys(array("i", tokens), 4, **more)


def serve(cache, some_keys):
    lease = cache.open(some_keys)
    reused = lease.written
    cache.advance(lease, cache.grow(lease, len(some_keys.tokens)))
    cache.release(lease)
    return reused


@pytest.mark.parametrize(
    "tokens",
    [np.arange(8), np.arange(8, dtype=np.int32)[::2], np.zeros((2, 4), np.int32), np.zeros(4, ">i4"), b"abcd", [1]],
    ids=range(6),
)
def test_tokens_of_the_wrong_type_or_stride_are_refused(tokens):
    with pytest.raises(TypeError):
        Keys(tokens, 4)


def test_a_negative_id_is_refused_however_it_arrives():
    with pytest.raises(ValueError, match="-5 is negative"):
        keys([1, -5])
    with pytest.raises(ValueError, match="negative"):
        keys([1]).append(-1)
    grown = keys([1, 2, 3])
    grown.tokens.append(-1)
    with pytest.raises(ValueError, match="negative"):
        grown.block_keys(0, 1)
    assert Keys(np.arange(9, dtype=np.int32), 4).prefix_key(9) == keys(range(9)).prefix_key(9)


def test_a_digest_stands_in_for_a_token():
    cache, cat, dog = CacheManager(Layout([None], 1, 1, 1, 4), 99), b"c" * 32, b"d" * 32
    cases = [{6: cat}, {6: cat}, {6: dog}, {}, {7: cat}, {5: cat, 6: cat}, {5: cat, 6: dog}]
    assert [serve(cache, keys([0] * 13, digests=digests)) for digests in cases] == [0, 12, 6, 6, 7, 5, 6]
    assert keys([0] * 13, digests={}).prefix_key(13) == keys([0] * 13).prefix_key(13)
    with pytest.raises(ValueError, match="text only"):
        keys([0]).append(cat)
    with pytest.raises(ValueError, match="32 bytes"):
        keys([0], digests={0: b"short"})


def test_a_prompts_keys_depend_on_its_model_and_its_salt():
    def last_key(model, salt):
        return prompt_keys(Prompt(array("i", range(9)), salt), model, 4).prefix_key(9)

    assert last_key(b"model", b"") == keys(range(9), scope=b"model").prefix_key(9)
    assert len({last_key(model, salt) for model in (b"model", b"other") for salt in (b"", b"a", b"b")}) == 6
