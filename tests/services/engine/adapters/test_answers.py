"""Adapters that PEFT wrote give PEFT's answers, across the link and in any company."""

from functools import cache

import pytest

from support.adapters import assert_right_with, linear_layers, write_adapter
from support.checkpoints import ARCHITECTURES, FLAGSHIPS, HYBRIDS, LARGE, MIXED_CACHES, random_prompt
from support.family_cases import UNEVEN
from support.pair import Pair
from support.reference import assert_right

FAMILIES = sorted({*ARCHITECTURES, *LARGE, *MIXED_CACHES, *HYBRIDS, *FLAGSHIPS, "deepseek-v2-lite"})


@pytest.fixture(scope="module")
def adapter_for(tiny, tmp_path_factory):
    """It adapts every linear layer, and the head."""

    @cache
    def write(name, seed=0):
        folder = tmp_path_factory.mktemp("adapter")
        return write_adapter(tiny(name), folder, seed, r=3 + 2 * seed, target_modules=linear_layers(tiny(name)))

    return write


def mixed_answers(server, adapters, max_tokens=6):
    """One prompt for each adapter's folder, all at once. None is the base."""
    digests = [b"" if folder is None else server.add_adapter(folder) for folder in adapters]
    prompts = [random_prompt(21 + 9 * index) for index in range(len(adapters))]
    clients = [server.submit(each, max_tokens, adapter=digest) for each, digest in zip(prompts, digests, strict=True)]
    server.run()
    return [(client.prompt, client.answer) for client in clients]


def assert_all_right(model, adapters, answers):
    for folder, (prompt, answer) in zip(adapters, answers, strict=True):
        if folder is None:
            assert_right(model, prompt, answer)
        else:
            assert_right_with(model, folder, prompt, answer)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in ("gemma3", "deepseek-v3") else pytest.mark.wide) for name in FAMILIES],
)
def test_a_familys_adapters_are_right_in_a_mixed_batch_and_have_the_same_bits_alone(tiny, adapter_for, name):
    adapters = [adapter_for(name), None, adapter_for(name, 1)]
    pair = Pair(tiny(name), backend="cpu", **UNEVEN)
    answers = mixed_answers(pair, adapters)
    assert_all_right(tiny(name), adapters, answers)
    assert any(pair.blocks_moved) and not pair.failures

    for folder, (prompt, answer) in zip(adapters, answers, strict=True):
        digest = b"" if folder is None else pair.add_adapter(folder)
        assert pair.answer(prompt, max_tokens=6, remote=False, adapter=digest, salt=b"alone") == answer
    pair.assert_clean()
