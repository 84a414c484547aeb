"""Model configs as people and older libraries write them. Each must keep the identity that the release gave it."""

MODEL_TYPES = [
    *("deepseek_v2", "deepseek_v3", "gemma2", "gemma3", "gemma3_text", "gpt_neo", "gpt_oss"),
    *("llama", "ministral", "mistral", "qwen2", "qwen3"),
]
SHAPE = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
ORIGINAL = {"original_max_position_embeddings": 64}
LONG = {"max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL
YARN_IN_INTS = {"type": "yarn", "factor": 4, "beta_fast": 32, "beta_slow": 1} | ORIGINAL
DEEPSEEK = LONG | {"num_key_value_heads": 4, "n_routed_experts": 8, "num_experts_per_tok": 2, "rope_theta": 10000}
DEEPSEEK |= {"rope_scaling": YARN_IN_INTS | {"mscale": 0.7, "mscale_all_dim": 0.7}, "first_k_dense_replace": 1}
GEMMA3 = {"rope_theta": 500000.0, "rope_local_base_freq": 5000.0, "sliding_window": 16, "sliding_window_pattern": 2}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
QWEN_WINDOW = {"sliding_window": 16, "max_window_layers": 2}


def small(model_type, **fields):
    return {"model_type": model_type} | SHAPE | fields


# transformers' default DeepSeek V2 routes each token to no expert, and is refused.
NEEDED = {"deepseek_v2": {"num_experts_per_tok": 6}}
ALL_DEFAULTS = {f"{kind}-defaults": {"model_type": kind} | NEEDED.get(kind, {}) for kind in MODEL_TYPES}

OLDER_STYLE = {
    "llama-theta": small("llama", rope_theta=500000.0, rope_scaling=None, torch_dtype="float16"),
    "llama-scaling-llama3": small("llama", rope_theta=500000.0, rope_scaling=LLAMA3, torch_dtype="bfloat16"),
    "llama-scaling-linear": small("llama", rope_scaling={"type": "linear", "factor": 2.0}),
    "llama-scaling-dynamic": small("llama", rope_scaling={"type": "dynamic", "factor": 2.0}),
    "llama-yarn-without-original": small("llama", rope_scaling={"type": "yarn", "factor": 2.0}),
    "llama-yarn-with-nulls": small("llama", rope_scaling={"type": "yarn", "factor": 2.0, "attention_factor": None}),
    "llama-whole-rotary": small("llama", partial_rotary_factor=1.0, head_dim=32, tie_word_embeddings=True),
    "llama-nulls": small("llama", num_key_value_heads=None, head_dim=None, hidden_act="swish"),
    "mistral-without-window": small("mistral", sliding_window=None, rope_theta=1000000.0),
    "mistral-with-layer-types": small(
        "mistral", head_dim=16, sliding_window=16, layer_types=["sliding_attention", "full_attention"] * 2
    ),
    "qwen2-unused-window": small("qwen2", **QWEN_WINDOW, use_sliding_window=False, rope_theta=1000000.0),
    "qwen2-window": small("qwen2", **QWEN_WINDOW, use_sliding_window=True, attention_bias=True),
    "qwen3-scaling-yarn": small("qwen3", **LONG, rope_scaling={"rope_type": "yarn", "factor": 4.0} | ORIGINAL),
    "gemma2-without-caps": small("gemma2", attn_logit_softcapping=None, final_logit_softcapping=None),
    "gemma2-both-activations": small("gemma2", hidden_act="gelu", hidden_activation="gelu_pytorch_tanh"),
    "gemma3-pattern": small("gemma3_text", **GEMMA3),
    "gemma3-nested": {"model_type": "gemma3", "torch_dtype": "bfloat16", "text_config": small("gemma3_text", **GEMMA3)},
    "gpt-neo-own-mlp-size": {
        "model_type": "gpt_neo",
        "num_layers": 3,
        "intermediate_size": 100,
        "activation_function": "gelu_fast",
        "attention_types": [[["local"], 1], [["global"], 2]],
        "window_size": 16,
    },
    "gpt-oss-defaults-mxfp4": {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
    "deepseek-v3-draft-layer": small("deepseek_v3", **DEEPSEEK, n_group=2, topk_group=1, num_nextn_predict_layers=1),
    "deepseek-v3-all-dense": small("deepseek_v3", num_key_value_heads=4, first_k_dense_replace=4),
}

# Outside the RoPE fields, transformers refuses an int where it expects a float.
INTS_FOR_FLOATS = {
    "llama-int-theta": small("llama", rope_theta=10000),
    "llama-int-llama3": small(
        "llama", rope_scaling=LLAMA3 | {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    ),
    "llama-int-parameters": small("llama", rope_parameters={"rope_type": "linear", "rope_theta": 500, "factor": 2}),
    "gemma3-int-thetas": small("gemma3_text", **GEMMA3 | {"rope_theta": 500000, "rope_local_base_freq": 5000}),
    "gpt-oss-int-yarn": small("gpt_oss", **LONG, rope_theta=150000, rope_scaling=YARN_IN_INTS),
    "deepseek-v2-int-yarn": small("deepseek_v2", **DEEPSEEK, q_lora_rank=None),
}

WRITTEN_OUT = ALL_DEFAULTS | OLDER_STYLE | INTS_FOR_FLOATS
