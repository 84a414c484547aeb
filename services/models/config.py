"""Reads config.json into a ModelSpec, and refuses by name whatever the decoder would get wrong."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from transom import TransomError
from transom.services.kernels.activations import CLAMPED_LIMIT, CLAMPED_SLOPE, Activation
from transom.services.models.spec import Experts, Latent, ModelSpec, RopeParameters
from transom.transceiver.windows import Window

ARCHITECTURES = {
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma3_text": "Gemma3ForCausalLM",
    "gpt_neo": "GPTNeoForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "llama": "LlamaForCausalLM",
    "ministral": "MinistralForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# Fields that must be absent, null or false.
_UNSUPPORTED = (
    "quantization_config",
    "quantization",
    "per_layer_config",
    "use_bidirectional_attention",
    "rope_interleaved",
    "attention_chunk_size",
    "add_cross_attention",
)
_ROPE_FIELDS = {
    "default": set(),
    "linear": {"factor"},
    # Dynamic scaling only starts past max_position_embeddings, which no request may exceed.
    "dynamic": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise TransomError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise TransomError(f"{path} does not hold a JSON object")
    return content


def read_spec(folder: Path, by_type_alone: bool = False) -> ModelSpec:
    """`by_type_alone` is for sizing, which does not depend on the class of the head or the form of the weights."""
    raw = read_json(folder / "config.json")
    quantization = raw.get("quantization_config")
    is_mxfp4 = isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"
    if by_type_alone or (is_mxfp4 and raw.get("model_type") == "gpt_oss"):
        raw["quantization_config"] = None
    _check_architecture(raw | {"architectures": None} if by_type_alone else raw)
    try:
        outer: Any = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config = outer.get_text_config()
        dtype = str(outer.dtype or config.dtype or ("bfloat16" if is_mxfp4 else "float32")).removeprefix("torch.")
        if config.model_type == "gpt_neo":
            return _gpt_neo(config, dtype)
        return _rotary_decoder(config, dtype, bool(outer.tie_word_embeddings))
    except TransomError:
        raise
    except Exception as error:  # transformers raises many types for a bad value
        raise TransomError(f"{folder / 'config.json'} is not valid: {' '.join(str(error).split())}") from None


def _check_architecture(raw: dict[str, Any]) -> None:
    model_type = str(raw.get("model_type"))
    if model_type not in ARCHITECTURES:
        raise TransomError(f"model_type {model_type!r} is not supported; these are: {', '.join(ARCHITECTURES)}")
    for architecture in raw.get("architectures") or []:
        if architecture != ARCHITECTURES[model_type]:
            raise TransomError(f"architecture {architecture} is not supported, only {ARCHITECTURES[model_type]}")
    for section in (raw, raw.get("text_config") or {}):
        for name in _UNSUPPORTED:
            if section.get(name):
                raise TransomError(f"the config's {name} is not supported")
        if section.get("is_causal") is False:
            raise _unsupported("is_causal", False)


def _unsupported(name: str, value: object) -> TransomError:
    return TransomError(f"the config's {name} = {value!r} is not supported")


def _activation(config: Any, name: str) -> Activation:
    if (activation := getattr(config, name)) not in _ACTIVATIONS:
        raise _unsupported(name, activation)
    return _ACTIVATIONS[activation]


def _windows(config: Any, kinds_name: str, full: str, sliding: str, size_name: str) -> tuple[Window, ...]:
    size = getattr(config, size_name, None)
    kinds = getattr(config, kinds_name, None) or [full if size is None else sliding] * config.num_hidden_layers
    for kind in kinds:
        if kind not in (full, sliding):
            raise _unsupported(kinds_name, kind)
    if sliding in kinds and not (isinstance(size, int) and size > 0):
        raise _unsupported(size_name, size)
    return tuple(None if kind == full else size for kind in kinds)


def _rope(parameters: dict[str, Any]) -> RopeParameters:
    kind = parameters["rope_type"]
    if kind not in _ROPE_FIELDS:
        raise _unsupported("rope_type", kind)
    known = _ROPE_FIELDS[kind] | {"rope_type", "rope_theta", "original_max_position_embeddings"}
    for name, value in parameters.items():
        if name not in known and name != "type" and (name, value) != ("partial_rotary_factor", 1):
            raise _unsupported(f"RoPE field {name}", value)
    # 10000 and 10000.0 must give one identity.
    return {name: float(v) if type(v) is int else v for name, v in parameters.items() if name in known}


def _rotary_decoder(config: Any, dtype: str, tied_embeddings: bool) -> ModelSpec:
    kind = config.model_type
    is_gemma = kind.startswith("gemma")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    windows = _windows(config, "layer_types", "full_attention", "sliding_attention", "sliding_window")
    if kind == "llama" and any(windows):
        raise _unsupported("sliding_window", config.sliding_window)
    if kind != "gemma2" and getattr(config, "attn_logit_softcapping", None):
        raise _unsupported("attn_logit_softcapping", config.attn_logit_softcapping)
    if config.num_attention_heads % config.num_key_value_heads:
        raise _unsupported("num_key_value_heads", config.num_key_value_heads)
    ropes = config.rope_parameters
    attention_bias = bool(getattr(config, "attention_bias", False)) and kind != "qwen2"
    spec = ModelSpec(
        model_type=kind,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        max_positions=config.max_position_embeddings,
        windows=windows,
        attention_scale=head_size**-0.5,
        norm_epsilon=config.rms_norm_eps,
        activation=_activation(config, "hidden_activation" if is_gemma else "hidden_act"),
        tied_embeddings=tied_embeddings,
        checkpoint_dtype=dtype,
        full_rope=_rope(ropes.get("full_attention", ropes)),
        window_rope=_rope(ropes.get("sliding_attention", ropes)),
        qkv_bias=attention_bias or kind == "qwen2",
        output_bias=attention_bias,
        mlp_bias=bool(getattr(config, "mlp_bias", False)),
        qk_norm=kind in ("qwen3", "gemma3_text"),
    )
    if kind == "gpt_oss":
        return _gpt_oss(config, spec)
    if kind.startswith("deepseek"):
        return _deepseek(config, spec)
    if not is_gemma:
        return spec
    return replace(
        spec,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        norm_offset=1.0,
        post_norms=True,
        embedding_scale=config.hidden_size**0.5,
        attention_soft_cap=config.attn_logit_softcapping,
        logit_soft_cap=config.final_logit_softcapping,
    )


def _require(config: Any, **values: object) -> None:
    """Each field must have its value, or be absent."""
    for name, value in values.items():
        if (given := getattr(config, name, value)) != value:
            raise _unsupported(name, given)


def _checked(experts: Experts) -> Experts:
    if experts.count % experts.groups or not 0 < experts.chosen_groups <= experts.groups:
        raise _unsupported("n_group", experts.groups)
    if not 0 < (experts.chosen or 0) <= experts.count // experts.groups * experts.chosen_groups:
        raise _unsupported("num_experts_per_tok", experts.chosen)
    return experts


def _gpt_oss(config: Any, spec: ModelSpec) -> ModelSpec:
    _require(config, swiglu_alpha=CLAMPED_SLOPE, swiglu_limit=CLAMPED_LIMIT)
    experts = Experts(config.num_local_experts, config.num_experts_per_tok, spec.mlp_size, is_normalized=True)
    return replace(spec, activation="clamped", has_sinks=True, experts=_checked(experts))


def _deepseek(config: Any, spec: ModelSpec) -> ModelSpec:
    _require(config, moe_layer_freq=1, sliding_window=None, num_key_value_heads=spec.query_heads)
    if is_v3 := spec.model_type == "deepseek_v3":
        _require(config, scoring_func="sigmoid", topk_method="noaux_tc")
    else:
        _require(config, scoring_func="softmax", norm_topk_prob=False)
        if config.topk_method not in ("greedy", "group_limited_greedy"):
            raise _unsupported("topk_method", config.topk_method)
    has_groups = is_v3 or config.topk_method != "greedy"
    experts = Experts(
        count=config.n_routed_experts,
        chosen=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        is_normalized=bool(config.norm_topk_prob),
        scoring="sigmoid" if is_v3 else "softmax",
        scale=float(config.routed_scaling_factor),
        groups=config.n_group if has_groups else 1,
        chosen_groups=config.topk_group if has_groups else 1,
        shared_size=config.moe_intermediate_size * config.n_shared_experts,
        first_layer=config.first_k_dense_replace,
    )
    latent = Latent(
        size=config.kv_lora_rank,
        rotary_size=config.qk_rope_head_dim,
        key_size=config.qk_nope_head_dim,
        value_size=config.v_head_dim,
        query_rank=config.q_lora_rank,
        is_interleaved=not is_v3 or bool(config.rope_interleave),
    )
    scale, rope = (latent.key_size + latent.rotary_size) ** -0.5, config.rope_parameters
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    return replace(
        spec,
        kv_heads=1,
        head_size=latent.size + latent.rotary_size,
        attention_scale=scale,
        latent=latent,
        experts=_checked(experts) if experts.first_layer < len(spec.windows) else None,
        draft_layers=getattr(config, "num_nextn_predict_layers", 0),
    )


def _gpt_neo(config: Any, dtype: str) -> ModelSpec:
    return ModelSpec(
        model_type=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size or 4 * config.hidden_size,
        query_heads=config.num_heads,
        kv_heads=config.num_heads,
        head_size=config.hidden_size // config.num_heads,
        max_positions=config.max_position_embeddings,
        windows=_windows(config, "attention_layers", "global", "local", "window_size"),
        attention_scale=1.0,
        norm_epsilon=config.layer_norm_epsilon,
        activation=_activation(config, "activation_function"),
        tied_embeddings=config.tie_word_embeddings,
        checkpoint_dtype=dtype,
        gated_mlp=False,
        output_bias=True,
        mlp_bias=True,
        layer_norm=True,
    )


def read_stop_tokens(folder: Path) -> tuple[int, ...]:
    """Every end-of-sequence id that the generation config or the model's config names."""
    config = read_json(folder / "config.json")
    sections = [config, config.get("text_config") or {}]
    if (generation := folder / "generation_config.json").exists():
        sections.append(read_json(generation))
    named = [section.get("eos_token_id") for section in sections]
    ids = {token for some in named for token in (some if isinstance(some, list) else [some])}
    return tuple(sorted(token for token in ids if isinstance(token, int)))
