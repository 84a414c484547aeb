"""Checkpoints: the variations that the decoder supports, and the refusal of all others."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import ARCHITECTURES, VARIANTS, edited_copy, random_prompt
from support.pair import Pair
from support.reference import assert_right, reference_logprobs
from transom import TransomError
from transom.services.models.config import read_spec, read_stop_tokens
from transom.services.models.loading.checkpoint import find_checkpoint


@pytest.mark.parametrize("name", ARCHITECTURES | VARIANTS)
def test_each_architecture_is_right(tiny, backend, name):
    pair, prompt = Pair(tiny(name), backend=backend, max_num_tokens=64), random_prompt(150)
    assert_right(tiny(name), prompt, pair.answer(prompt, max_tokens=8))
    assert all(pair.blocks_moved)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.15), ("float16", 0.02)])
def test_sixteen_bit_types_stay_close(tiny, backend, dtype, tolerance):
    prompt = random_prompt(50)
    answer = Pair(tiny("qwen3"), backend=backend, dtype=dtype).answer(prompt, max_tokens=8)
    expected = reference_logprobs(tiny("qwen3"), prompt, answer.tokens)[range(8), answer.tokens]
    assert answer.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


def test_a_sparse_config_in_the_older_format_gets_its_defaults(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    config = {"model_type": "gemma3", "text_config": text, "torch_dtype": "bfloat16", "eos_token_id": [1, 106]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = read_spec(tmp_path)
    assert spec.describe_windows() == "29 layers with a 1024-token window, 5 layers with full attention"
    assert spec.full_rope == {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    assert spec.window_rope == {"rope_type": "default", "rope_theta": 1e4}
    assert (spec.head_size, spec.checkpoint_dtype, spec.tied_embeddings) == (256, "bfloat16", True)
    assert read_stop_tokens(tmp_path) == (1, 106)


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("llama", {"model_type": "mamba"}, "model_type 'mamba' is not supported"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act = 'relu2'"),
        ("llama", {"rope_parameters": LONG_ROPE}, "rope_type = 'longrope'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 8}, "sliding_window = 8"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"hidden_size": "wide"}, "config.json is not valid.*hidden_size"),
        ("llama", {"intermediate_size": 96}, r"gate_proj.weight has shape \(88, 64\)"),
        ("llama", {"num_hidden_layers": 4}, "has no tensor layers.3"),
        ("llama", {"mlp_bias": False}, "down_proj.bias is not supported"),
        ("llama", {"dtype": "float64"}, "float64 is not supported; choose one with --dtype"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit = 5.0"),
        ("gpt-oss", {"num_experts_per_tok": 6}, "num_experts_per_tok = 6"),
        ("deepseek-v3", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq = 2"),
        ("deepseek-v3", {"n_group": 5}, "n_group = 5"),
        ("deepseek-v2", {"norm_topk_prob": True}, "norm_topk_prob = True"),
        ("gemma2", {"sliding_window": 0}, "sliding_window = 0"),
        ("qwen3", {"layer_types": ["linear_attention"] * 3}, "layer_types = 'linear_attention'"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tiny, tmp_path, name, fields, message):
    with pytest.raises(TransomError, match=message):
        Pair(edited_copy(tiny(name), tmp_path / "edited", **fields), backend="torch", dtype="auto")


def rewrite_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot read .*config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "not a valid safetensors file"),
        (
            lambda folder: rewrite_weights(folder, lambda old: {k: v.to(torch.int8) for k, v in old.items()}),
            "is I8; quantized weights are not supported",
        ),
    ],
)
def test_a_damaged_checkpoint_is_named(tiny, tmp_path, damage, message):
    damage(folder := shutil.copytree(tiny("mistral"), tmp_path / "damaged"))
    with pytest.raises(TransomError, match=message):
        Pair(folder)


def test_a_stored_head_overrides_a_tie_as_in_transformers(tiny, tmp_path):
    folder, prompt = edited_copy(tiny("mistral"), tmp_path / "tied", tie_word_embeddings=True), random_prompt(9)
    assert_right(folder, prompt, Pair(folder).answer(prompt))


def test_a_revision_of_a_folder_is_refused(tiny):
    with pytest.raises(TransomError, match="--revision is for models on the hub"):
        find_checkpoint(str(tiny("llama")), "main")
