"""Every kind of mixer on context ranks, which are real processes."""

import pytest
import torch

from support.checkpoints import random_prompt
from support.family_cases import conversation
from support.forked_ranks import answers_of, on_replicas
from support.pair import Pair
from support.reference import assert_right, reference_logprobs
from support.vision_checkpoints import VisionReference, picture
from transom.services.models.layers.mixers import context_parallel

wide = pytest.mark.wide
# With 3 tokens some ranks have no key, and the others cross windows, attention chunks and the top-k.
PROMPTS = [random_prompt(length) for length in (3, 17, 45)]
LAYOUTS = {
    "two": {"context_parallel_size": 2, "tokens_per_block": 8},
    "four-of-one-token": {"context_parallel_size": 4, "tokens_per_block": 4},
    "four-wider-than-a-window": {"context_parallel_size": 4, "tokens_per_block": 64},
    "two-by-two": {"context_parallel_size": 2, "tensor_parallel_size": 2, "tokens_per_block": 16},
}
CASES = [
    ("gemma2", "two"),  # soft caps
    ("gpt-oss", "two-by-two"),  # sinks
    ("gpt-oss", "four-wider-than-a-window"),
    ("gemma4", "two-by-two"),  # layers that read another's KV
    ("llama4", "four-of-one-token"),  # chunks
    ("llama4", "four-wider-than-a-window"),
    ("minimax", "two-by-two"),  # norms across the tensor ranks
    ("qwen3.5", "four-of-one-token"),  # output gates, and the delta rule
    ("nemotron-h", "two-by-two"),  # Mamba-2
    ("deepseek-v3", "two-by-two"),
    ("deepseek-v3", "four-of-one-token"),
    ("deepseek-v3.2", "two"),
    ("deepseek-v3.2", "two-by-two"),
    ("glm-5", "four-of-one-token"),  # layers that use another's choice
    ("deepseek-v4", "two"),
    ("deepseek-v4", "four-of-one-token"),
]
QUICK = [("gpt-oss", "two-by-two"), ("deepseek-v3.2", "two"), ("deepseek-v4", "two")]


@pytest.mark.parametrize(
    ("name", "layout"), [pytest.param(*case, marks=[] if case in QUICK else wide) for case in CASES]
)
def test_answers_match_hugging_face(tiny, name, layout):
    answers = answers_of(tiny(name), PROMPTS, backend="torch", max_num_tokens=27, **LAYOUTS[layout])
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert_right(tiny(name), prompt, answer)


def load_cpu_kernels(model):
    """Forks inherit the kernels, which each would otherwise load or compile for itself."""
    Pair(model, backend="cpu").answer(PROMPTS[1], remote=False)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gpt-oss", "two"),
        pytest.param("gemma4", "two", marks=wide),
        pytest.param("qwen3.5", "two", marks=wide),
        pytest.param("glm-5", "two", marks=wide),
        pytest.param("deepseek-v4", "two-by-two", marks=wide),
    ],
)
def test_the_cpu_backend_gives_the_same_bits_within_a_layout(tiny, monkeypatch, name, layout):
    """Batched, in chunks and reused, against alone, whole, and merged in shares as a large step is."""
    model = tiny(name)
    load_cpu_kernels(model)
    options = {"backend": "cpu"} | LAYOUTS[layout]

    def batched_and_reused(replica):
        answers = replica.answers(PROMPTS)
        return [*zip(PROMPTS, answers, strict=True), *conversation(replica.answer).values()]

    [turns] = on_replicas(model, batched_and_reused, max_num_tokens=27, **options)

    def alone(replica):
        return [replica.answer(prompt, salt=bytes([salt])) for salt, (prompt, _) in enumerate(turns)]

    monkeypatch.setattr(context_parallel, "MOST_GATHERED_BYTES", 0)
    assert on_replicas(model, alone, **options) == [[answer for _, answer in turns]]
    for prompt, answer in turns:
        assert_right(model, prompt, answer)


@wide
@pytest.mark.parametrize(("name", "element"), [("gpt-oss", "fp8"), ("deepseek-v3", "int8"), ("deepseek-v4", "int8")])
def test_8_bit_kv_gives_what_it_does_on_one_rank(tiny, name, element):
    """Rounding to 8 bits can magnify a last bit's difference, but it changes the answer by far more itself."""
    model, prompt = tiny(name), PROMPTS[-1]
    options = {"backend": "torch", "kv_cache_dtype": element}
    expected = Pair(model, **options).answer(prompt, max_tokens=4, remote=False)
    [answer] = answers_of(model, [prompt], **options, **LAYOUTS["two"])
    assert answer.tokens == expected.tokens
    logprobs, narrow = torch.tensor(answer.logprobs), torch.tensor(expected.logprobs)
    exact = reference_logprobs(model, prompt, answer.tokens)[range(4), answer.tokens]
    assert (logprobs - narrow).abs().sum() < 0.3 * (exact - narrow).abs().sum()


@wide
def test_float32_partials_go_through_a_16_bit_model(tiny):
    model, prompt = tiny("deepseek-v3"), PROMPTS[0]
    [answer] = answers_of(model, [prompt], backend="torch", dtype="bfloat16", **LAYOUTS["two"])
    expected = reference_logprobs(model, prompt, answer.tokens)[range(4), answer.tokens]
    assert answer.logprobs == pytest.approx(expected.tolist(), abs=0.1)


@wide
@pytest.mark.parametrize("name", ["gemma3", "deepseek-v4"])
def test_a_long_chunk_goes_through_scratch(tiny, name):
    model, prompt = tiny(name), random_prompt(101)
    options = {"backend": "torch", "swa_scratch_reuse": "on", "no_block_reuse": True} | LAYOUTS["two"]

    def answer_and_count(replica):
        return replica.answer(prompt), replica.engine.cache.scratch_blocks

    [(answer, scratch_blocks)] = on_replicas(model, answer_and_count, **options)
    assert scratch_blocks > 0
    assert_right(model, prompt, answer)


@wide
def test_an_image_sees_ahead_into_other_ranks_stripes(tiny_vision):
    reference = VisionReference(tiny_vision("gemma3"))
    parts = [picture(0), "and", picture(1), "differ how?"]
    prompt, tiles = reference.prompt(parts)
    options = {"backend": "torch"} | LAYOUTS["four-of-one-token"]
    [answer] = on_replicas(reference.folder, lambda replica: replica.answer(prompt, tiles=tiles), **options)
    reference.assert_right(parts, answer)
