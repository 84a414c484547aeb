"""The choice between local and remote prefill."""

import pytest

from support.checkpoints import random_prompt
from support.pair import Pair
from transom.proto.generate import GenerateRequest, Sampling
from transom.services.generation.prefill_policy import should_prefill_remotely


@pytest.mark.parametrize(
    ("fields", "uncached_tokens", "is_remote"),
    [
        ({}, 2, True),
        ({}, 1, False),
        ({"max_local_prefill": 8}, 9, True),
        ({"max_local_prefill": 8}, 8, False),
        ({"remote_prefill": False}, 10, False),
        ({"score_prompt": True}, 10, False),
        ({"score_prompt": True, "generated": bytes(4)}, 10, True),
    ],
)
def test_only_prompts_with_enough_uncached_tokens_and_no_scores_go_remote(fields, uncached_tokens, is_remote):
    request = GenerateRequest(
        prompt=bytes(4 * 10), max_tokens=5, sampling=Sampling(seed=0), **{"remote_prefill": True} | fields
    )
    assert should_prefill_remotely(request, uncached_tokens) == is_remote


def test_the_worker_decides_by_what_it_has_cached_when_it_admits_the_request(tiny):
    pair, prompt = Pair(tiny("gemma2")), random_prompt(40)
    pair.warm("generation", prompt)
    pair.answer(prompt + random_prompt(8), max_local_prefill=8)
    assert pair.generation.sent == []
    pair.answer(prompt + random_prompt(9), max_local_prefill=8)
    assert len(pair.generation.sent) == 1
