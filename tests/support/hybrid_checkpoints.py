"""Tiny configs of the families with recurrent layers.

Each has several value heads to a key head, and keys of another size than values, so that no mix-up of them goes unseen.
"""

import transformers as hf

_COMMON = {"vocab_size": 300, "hidden_size": 64, "max_position_embeddings": 256, "intermediate_size": 88}
_COMMON |= {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
_COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}

RECURRENT, FULL = "linear_attention", "full_attention"
# The last layer is recurrent here and attends in Qwen3-Next, since a decoder treats its last layer apart.
_QWEN = _COMMON | {"num_hidden_layers": 4, "layer_types": [RECURRENT, RECURRENT, FULL, RECURRENT]}
_QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
_QWEN |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
_ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
_MROPE = _ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
_QWEN_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
_QWEN_MOE |= {"shared_expert_intermediate_size": 26}

_NEMOTRON = _COMMON | {"n_groups": 2, "mamba_num_heads": 6, "ssm_state_size": 16, "mamba_head_dim": 8, "chunk_size": 16}
_NEMOTRON |= {"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 26, "routed_scaling_factor": 1.5}


def qwen3_5(**fields):
    return hf.Qwen3_5TextConfig(**_QWEN | {"rope_parameters": dict(_MROPE)} | fields)


def qwen3_5_moe(**fields):
    shape = _QWEN | _QWEN_MOE | {"rope_parameters": dict(_MROPE)} | fields
    del shape["intermediate_size"]
    return hf.Qwen3_5MoeTextConfig(**shape)


def qwen3_next(**fields):
    layers = {"layer_types": [RECURRENT] * 3 + [FULL], "mlp_only_layers": [1]}
    return hf.Qwen3NextConfig(**_QWEN | _QWEN_MOE | layers | {"rope_parameters": dict(_ROPE)} | fields)


def nemotron_h(pattern="M-M*-ME", **fields):
    return hf.NemotronHConfig(**_NEMOTRON | fields, hybrid_override_pattern=pattern)


HYBRIDS = {
    "qwen3.5": qwen3_5,
    "qwen3.5-moe": qwen3_5_moe,
    "qwen3-next": qwen3_next,
    "nemotron-h": nemotron_h,
    "nemotron-h-latent": lambda: nemotron_h("ME*EM", moe_latent_size=24, n_group=3, topk_group=2),
}


def scaled_in_a_hybrid(model_type, key, noise):
    """Scale unit noise for a tensor that the usual scaling does not suit. None for any other."""
    if key.endswith("A_log"):
        # With steps near 1, a state loses a few hundredths with each token. So it remembers dozens of them.
        return 0.7 * noise - 4
    if key.endswith("mixer.D"):
        return 0.3 * noise + 1
    adds_one_itself = model_type.startswith(("qwen3_5", "qwen3_next")) and "linear_attn" not in key
    if adds_one_itself and key.endswith("norm.weight"):
        return 0.3 * noise
    return None
