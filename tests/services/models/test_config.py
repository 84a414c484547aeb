"""Reading a config, and the refusal of whatever the decoder would get wrong."""

import json

import pytest

from support.checkpoints import edited_copy
from support.pair import Pair
from transom import TransomError
from transom.services.models.config import read_spec, read_stop_tokens


def test_a_sparse_config_in_the_older_format_gets_its_defaults(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    config = {"model_type": "gemma3", "text_config": text, "torch_dtype": "bfloat16", "eos_token_id": [1, 106]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = read_spec(tmp_path)
    assert spec.describe_windows() == "29 layers with a 1024-token window, 5 layers with full attention"
    first, *_, sixth = spec.decoder.layers[:6]
    assert sixth.mixer.rope == {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    assert first.mixer.rope == {"rope_type": "default", "rope_theta": 1e4}
    assert (first.mixer.head_size, spec.checkpoint_dtype, spec.decoder.tied_embeddings) == (256, "bfloat16", True)
    assert read_stop_tokens(tmp_path) == (1, 106)


def test_the_text_model_of_a_multimodal_config_chooses_the_family(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": {"model_type": "gemma2"}}))
    identity = read_spec(tmp_path).identity()
    assert identity["model_type"] == "gemma2"
    assert "qk_norm" not in identity


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("llama", {"model_type": "mamba"}, "model_type 'mamba' is not supported"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ("llama", {"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ("llama", {"rope_parameters": LONG_ROPE}, "rope_type = 'longrope'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 8}, "sliding_window = 8"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"hidden_size": "wide"}, "config.json is not valid.*hidden_size"),
        ("llama", {"intermediate_size": 96}, r"gate_proj.weight has shape \(88, 64\)"),
        ("llama", {"num_hidden_layers": 4}, "has no tensor layers.3"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers = 0"),
        ("gpt-neo", {"intermediate_size": 96}, r"h.0.mlp.c_fc.weight has shape"),
        ("llama", {"mlp_bias": False}, "down_proj.bias is not supported"),
        ("llama", {"dtype": "float64"}, "float64 is not supported; choose one with --dtype"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit = 5.0"),
        ("gpt-oss", {"num_experts_per_tok": 6}, "num_experts_per_tok = 6"),
        ("deepseek-v3", {"quantization_config": {"quant_method": "mxfp4"}}, "mxfp4"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq = 2"),
        ("deepseek-v3", {"n_group": 5}, "n_group = 5"),
        ("deepseek-v2", {"norm_topk_prob": True}, "norm_topk_prob = True"),
        ("gemma2", {"sliding_window": 0}, "sliding_window = 0"),
        ("qwen3-next", {"rope_parameters": {"rope_type": "proportional"}}, "rope_type = 'proportional'"),
        ("qwen3", {"layer_types": ["linear_attention"] * 3}, "layer_types = 'linear_attention'"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tiny, tmp_path, name, fields, message):
    with pytest.raises(TransomError, match=message):
        Pair(edited_copy(tiny(name), tmp_path / "edited", **fields), backend="torch", dtype="auto")
