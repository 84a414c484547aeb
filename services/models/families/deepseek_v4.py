"""DeepSeek V4: compressed attention and an MoE in every layer, on a residual of several streams."""

import math
from dataclasses import replace
from typing import Any

from transom.services.models.family import Config, Family, check_routing, require, require_at_least, unsupported
from transom.services.models.layers.specs import (
    CompressedAttentionSpec,
    CompressorSpec,
    DecoderSpec,
    EntryIndexerSpec,
    HyperConnectionSpec,
    LayerSpec,
    MlpSpec,
    MoeSpec,
    NormSpec,
)
from transom.services.models.loading.names import TensorNames
from transom.services.models.readers import read_activation, read_decoder, read_rope_parameters

_SLIDING = "sliding_attention"
_SPARSE = "compressed_sparse_attention"

# From transformers' own names to the published ones. `save_pretrained` keeps a few of its own, or if asked all of them.
_ALIASES = {
    r"^embed_tokens\.": "embed.",
    r"^lm_head\.": "head.",
    r"^hc_head\.hc_": "hc_head_",
    r"\.(attn|ffn)_hc\.": r".hc_\1_",
    r"\.input_layernorm\.": ".attn_norm.",
    r"\.post_attention_layernorm\.": ".ffn_norm.",
    r"\.self_attn\.": ".attn.",
    r"\.attn\.norm\.": ".attn.kv_norm.",
    r"\.([qo]_[ab]|kv)_proj\.": r".w\1.",
    r"\.q_a_norm\.": ".q_norm.",
    r"\.sinks$": ".attn_sink",
    r"\.compressor\.indexer\.(?:scorer\.)?(wq_b|weights_proj)\.": r".indexer.\1.",
    r"\.compressor\.indexer\.": ".indexer.compressor.",
    r"\.compressor\.kv_norm\.": ".compressor.norm.",
    r"\.compressor\.gate_proj\.": ".compressor.wgate.",
    r"\.position_bias$": ".ape",
    r"\.mlp\.": ".ffn.",
    r"\.e_score_correction_bias$": ".bias",
    r"\.gate_proj\b": ".w1",
    r"\.up_proj\b": ".w3",
    r"\.down_proj\b": ".w2",
}

TENSOR_NAMES = TensorNames(
    {
        "embed_tokens": "embed",
        "lm_head": "head",
        "attention_norm": "attn_norm",
        "self_attn": "attn",
        "mlp_norm": "ffn_norm",
        "mlp": "ffn",
        "gate_proj": "w1",
        "up_proj": "w3",
        "down_proj": "w2",
        "shared_expert": "shared_experts",
        "selection_bias": "bias",
        "token_experts": "tid2eid",
    },
    aliases=_ALIASES,
)


def prepare_config(raw: dict[str, Any]) -> dict[str, Any]:
    """The published config gives each layer's type by its rate, and transformers knows only these."""
    ratios = raw.get("compress_ratios")
    if ratios is None or raw.get("layer_types") is not None:
        return raw
    # Any further entries are those of the MTP layers.
    if len(ratios) < raw.get("num_hidden_layers", 0) or not set(ratios) <= {0, 4, 128}:
        raise unsupported("compress_ratios", ratios)
    return raw


def compose(config: Config) -> DecoderSpec:
    norm = NormSpec(config.rms_norm_eps)
    moe = _read_moe(config)
    layers = []
    for layer_type, mlp_type in zip(config.layer_types, config.mlp_layer_types, strict=True):
        mlp = replace(moe, is_hashed=mlp_type == "hash_moe")
        layers.append(LayerSpec(mixer_norm=norm, mixer=_read_attention(config, layer_type), mlp_norm=norm, mlp=mlp))
    decoder = read_decoder(config, layers, final_norm=norm)
    return replace(decoder, hyper_connections=_read_hyper_connections(config))


def _read_attention(config: Config, layer_type: str) -> CompressedAttentionSpec:
    require(config, num_key_value_heads=1, attention_bias=False)
    require_at_least(config, num_attention_heads=1, q_lora_rank=1, sliding_window=1, o_groups=1, o_lora_rank=1)
    if config.num_attention_heads % config.o_groups:
        raise unsupported("o_groups", config.o_groups)
    rope_parameters = config.rope_parameters["main" if layer_type == _SLIDING else "compress"]
    return CompressedAttentionSpec(
        query_heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        head_size=config.head_dim,
        rope_size=_read_rope_size(config),
        window=config.sliding_window,
        rope=read_rope_parameters(rope_parameters, handled=["partial_rotary_factor"]),
        output_groups=config.o_groups,
        output_rank=config.o_lora_rank,
        norm_epsilon=config.rms_norm_eps,
        compressor=None if layer_type == _SLIDING else _read_compressor(config, layer_type),
        indexer=_read_indexer(config) if layer_type == _SPARSE else None,
    )


def _read_rope_size(config: Config) -> int:
    """Each of the two RoPEs says how much it rotates. They must agree, since all layers' windows share pages."""
    main, compress = (config.rope_parameters[name].get("partial_rotary_factor", 1) for name in ("main", "compress"))
    if main != compress:
        raise unsupported("RoPE field partial_rotary_factor", [main, compress])
    size = int(config.head_dim * main)
    if size % 2 or not 0 < size < config.head_dim:
        raise unsupported("qk_rope_head_dim", size)
    return size


def _read_compressor(config: Config, layer_type: str) -> CompressorSpec:
    """The rates must differ, since a cache is known by its rate."""
    rates = config.compress_rates
    rate = rates.get(layer_type)
    if not isinstance(rate, int) or rate < 2 or list(rates.values()).count(rate) > 1:
        raise unsupported("compress_rates", rates)
    return CompressorSpec(rate, overlaps=layer_type == _SPARSE)


def _read_indexer(config: Config) -> EntryIndexerSpec:
    require_at_least(config, index_n_heads=1, index_head_dim=_read_rope_size(config), index_topk=1)
    return EntryIndexerSpec(config.index_n_heads, config.index_head_dim, config.index_topk)


def _read_moe(config: Config) -> MoeSpec:
    """transformers ignores several of these fields, and computes what the published values say."""
    require(config, scoring_func="sqrtsoftplus", topk_method="noaux_tc", norm_topk_prob=True)
    require(config, n_shared_experts=1, mlp_bias=False)
    if read_activation(config) != "silu":
        raise unsupported("hidden_act", config.hidden_act)
    # A limit of 0 is no limit to DeepSeek's code, and clamps all to 0 in transformers.
    limit = float(config.swiglu_limit)
    if not 0 < limit < math.inf:
        raise unsupported("swiglu_limit", config.swiglu_limit)
    moe = MoeSpec(
        experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.moe_intermediate_size,
        activation="silu",
        activation_limit=limit,
        renormalize=True,
        scoring="sqrt_softplus",
        routed_scale=float(config.routed_scaling_factor),
        shared_expert=MlpSpec(config.moe_intermediate_size, "silu", activation_limit=limit),
    )
    check_routing(moe)
    return moe


def _read_hyper_connections(config: Config) -> HyperConnectionSpec:
    require_at_least(config, hc_mult=1, hc_sinkhorn_iters=1)
    return HyperConnectionSpec(config.hc_mult, config.hc_sinkhorn_iters, config.hc_eps, config.rms_norm_eps)


FAMILY = Family({"deepseek_v4": "DeepseekV4ForCausalLM"}, compose, TENSOR_NAMES, prepare_config=prepare_config)
