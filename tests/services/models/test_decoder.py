"""The decoder's answers across the link, against Hugging Face."""

import pytest

from support.checkpoints import ARCHITECTURES, LARGE, VARIANTS, edited_copy, random_prompt
from support.pair import Pair
from support.reference import assert_right, reference_logprobs

QUICK = {
    "cpu": [*ARCHITECTURES, *LARGE, "deepseek-v2", "ministral", "llama-yarn-tuned"],
    "torch": ["gemma3", "gemma2", "gpt-neo", *LARGE],
}


def architecture_cases():
    """The two backends share the loading code, so the torch one meets only some architectures in the quick tests."""
    for name in ARCHITECTURES | VARIANTS:
        for backend, quick in QUICK.items():
            yield pytest.param(name, backend, marks=[] if name in quick else pytest.mark.wide)


@pytest.mark.parametrize(("name", "backend"), list(architecture_cases()))
def test_each_architecture_is_right(tiny, backend, name):
    pair = Pair(tiny(name), backend=backend, max_num_tokens=64)
    prompt = random_prompt(150)
    assert_right(tiny(name), prompt, pair.answer(prompt, max_tokens=8))
    assert all(pair.blocks_moved)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("bfloat16", 0.15), pytest.param("float16", 0.02, marks=pytest.mark.wide)]
)
def test_sixteen_bit_types_stay_close(tiny, backend, dtype, tolerance):
    prompt = random_prompt(50)
    answer = Pair(tiny("qwen3"), backend=backend, dtype=dtype).answer(prompt, max_tokens=8)
    expected = reference_logprobs(tiny("qwen3"), prompt, answer.tokens)[range(8), answer.tokens]
    assert answer.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


def test_a_stored_head_overrides_a_tie_as_in_transformers(tiny, tmp_path):
    folder = edited_copy(tiny("mistral"), tmp_path / "tied", tie_word_embeddings=True)
    prompt = random_prompt(9)
    assert_right(folder, prompt, Pair(folder).answer(prompt))
