"""--quantization, and the scales for KV that a checkpoint brings."""

import pytest
import torch

from support.checkpoints import random_prompt, stored_tensors
from support.packers import with_tensors
from support.pair import Pair
from support.reference import assert_right, reference_logprobs
from support.rounded_twins import rounded_twin
from support.servers import TINY, started_apart
from transom import TransomError

PROMPT = random_prompt(40)


@pytest.mark.parametrize(("model", "name"), [("qwen3", "int4"), ("deepseek-v3", "int8"), ("gpt-oss", "fp8")])
def test_rounded_weights_answer_as_their_twin(tiny, tmp_path, model, name):
    answer = Pair(tiny(model), backend="torch", quantization=name).answer(PROMPT)
    assert_right(rounded_twin(tiny(model), tmp_path / "twin", name), PROMPT, answer)
    with pytest.raises(AssertionError):
        assert_right(tiny(model), PROMPT, answer)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["int8", "int4"])
def test_rounded_activations_stay_close_and_do_not_depend_on_the_batch(tiny, tmp_path, name):
    alone = Pair(tiny("llama"), backend="cpu", quantization=name).answer(PROMPT)
    expected = reference_logprobs(rounded_twin(tiny("llama"), tmp_path / "twin", name), PROMPT, alone.tokens)
    assert (expected[range(len(expected)), alone.tokens] - torch.tensor(alone.logprobs)).abs().max() < 0.1

    crowded = Pair(tiny("llama"), backend="cpu", quantization=name, max_num_tokens=13)
    clients = [crowded.submit(prompt) for prompt in (random_prompt(7), PROMPT, random_prompt(55))]
    crowded.run()
    assert clients[1].answer == alone


@pytest.mark.wide
def test_rounded_weights_do_not_depend_on_the_number_of_ranks(tiny, tmp_path):
    options = ("--quantization=int4", "--backend=torch", "--tensor-parallel-size=2")
    with started_apart(tiny("deepseek-v3"), *TINY, *options) as service:
        assert_right(rounded_twin(tiny("deepseek-v3"), tmp_path / "twin", "int4"), PROMPT, service.answer(PROMPT))
        assert service.failures() == 0


def test_workers_that_round_differently_share_no_kv(tiny):
    pairs = [Pair(tiny("mistral"), backend="torch", quantization=name) for name in (None, "int8", "int4", "fp8")]
    assert len({pair.context.engine.scope for pair in pairs}) == 4


def with_kv_scales(source, target, names, keys=0.25, kv_type="float"):
    scales = {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor(value)
        for layer in range(3)
        for name, value in zip(names, (keys, 0.125), strict=False)
    }
    section = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": kv_type}}
    return with_tensors(source, target, stored_tensors(source) | scales, quantization_config=section)


def scales_in_pool(model, kv_cache_dtype="fp8"):
    """The scales of the keys, and those of the values, after a prefill."""
    pair = Pair(model, backend="torch", kv_cache_dtype=kv_cache_dtype)
    pair.answer(PROMPT)
    rows = pair.context.runner.views[0][..., -4:].contiguous().view(torch.float32)
    return [set(side[side.isfinite() & (side > 0)].tolist()) for side in rows.unbind(3)]


@pytest.mark.parametrize(
    ("model", "names", "expected"),
    [
        ("llama", ("k_scale", "v_scale"), [{0.25}, {0.125}]),
        ("llama", ("k_proj.k_scale", "v_proj.v_scale"), [{0.25}, {0.125}]),
        ("llama", ("kv_scale",), [{0.25}, {0.25}]),
    ],
)
def test_fp8_kv_has_the_scales_of_the_checkpoint(tiny, tmp_path, model, names, expected):
    assert scales_in_pool(with_kv_scales(tiny(model), tmp_path / "model", names)) == expected


def test_kv_scales_count_only_for_the_type_that_they_are_for(tiny, tmp_path):
    names = ("k_scale", "v_scale")
    for_fp8 = with_kv_scales(tiny("llama"), tmp_path / "fp8", names)
    for_int8 = with_kv_scales(tiny("llama"), tmp_path / "int8", names, kv_type="int")
    assert_right(tiny("llama"), PROMPT, Pair(for_fp8, backend="torch").answer(PROMPT))
    assert scales_in_pool(for_fp8, "int8") == scales_in_pool(tiny("llama"), "int8")
    assert scales_in_pool(for_int8) == scales_in_pool(tiny("llama"))


def test_the_scales_for_expanded_keys_are_not_used_on_the_latent(tiny, tmp_path):
    model = with_kv_scales(tiny("deepseek-v3"), tmp_path / "model", ("k_proj.k_scale", "v_proj.v_scale"), keys=1e-3)
    assert scales_in_pool(model) == scales_in_pool(tiny("deepseek-v3"))


def test_a_kv_scale_of_zero_is_refused(tiny, tmp_path):
    model = with_kv_scales(tiny("llama"), tmp_path / "model", ("k_scale", "v_scale"), keys=0.0)
    with pytest.raises(TransomError, match=r"KV scale layers.0.self_attn.k_scale is 0.0"):
        Pair(model, backend="torch", kv_cache_dtype="fp8")
