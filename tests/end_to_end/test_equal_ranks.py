"""With two ranks on both sides, reuse, chunks and the link change no bit of an answer, whatever the cache."""

from functools import partial

import pytest

from support.family_cases import conversation
from support.servers import TINY, served


@pytest.mark.wide
@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h", "deepseek-v3.2", "glm-5", "kimi", "minimax"])
def test_two_ranks_give_the_same_bits_across_the_link_as_alone(tiny, name):
    options = [*TINY, "--tensor-parallel-size=2"]
    with served(tiny(name), *options, "--tokens-per-block=8", "--max-num-tokens=27") as apart:
        turns = conversation(partial(apart.answer, max_tokens=9))
        assert all(apart.blocks_moved().values()) and not apart.failures()
    with served(tiny(name), *options, "--context=0", "--no-block-reuse") as alone:
        for prompt, answer in turns.values():
            assert alone.answer(prompt, max_tokens=9) == answer
