"""DeepSeek V2 and V3: MLA in every layer, and after a few dense layers an MoE with a shared expert."""

import math
from dataclasses import replace

from transom.services.models.family import Config, Family, check_routing, require, unsupported
from transom.services.models.layers.specs import DecoderSpec, LayerSpec, MlaSpec, MlpSpec, MoeSpec, NormSpec
from transom.services.models.loading.names import TensorNames
from transom.services.models.readers import read_declaring_decoder, read_mlp, read_rope, read_windows

TENSOR_NAMES = TensorNames({"shared_expert": "shared_experts", "selection_bias": "e_score_correction_bias"})


def compose(config: Config) -> DecoderSpec:
    windows = read_windows(config)
    require(config, moe_layer_freq=1, sliding_window=None, num_key_value_heads=config.num_attention_heads)
    is_v3 = config.model_type == "deepseek_v3"
    norm = NormSpec(config.rms_norm_eps)
    mla = read_mla(config, is_rope_interleaved=bool(config.rope_interleave) if is_v3 else True)
    dense = read_mlp(config)
    moe = read_v3_moe(config, dense) if is_v3 else _read_v2_moe(config, dense)

    first_moe_layer = config.first_k_dense_replace
    if first_moe_layer < len(windows):
        check_routing(moe)
    layers = []
    for index in range(len(windows)):
        mlp = dense if index < first_moe_layer else moe
        layers.append(LayerSpec(mixer_norm=norm, mixer=mla, mlp_norm=norm, mlp=mlp))

    decoder = read_declaring_decoder(config, layers, final_norm=norm)
    return replace(
        decoder,
        draft_layers=getattr(config, "num_nextn_predict_layers", 0),
        declared=replace(decoder.declared, first_moe_layer=first_moe_layer),
    )


def read_mla(config: Config, is_rope_interleaved: bool) -> MlaSpec:
    return MlaSpec(
        query_heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent_size=config.kv_lora_rank,
        rope_size=config.qk_rope_head_dim,
        nope_size=config.qk_nope_head_dim,
        value_size=config.v_head_dim,
        window=None,
        rope=read_rope(config, is_windowed=False),
        is_rope_interleaved=is_rope_interleaved,
        scale=_softmax_scale(config),
        norm_epsilon=1e-6,  # whatever the config says of the other norms
        has_bias=bool(config.attention_bias),
    )


def _softmax_scale(config: Config) -> float:
    """YaRN's `mscale_all_dim` scales the whole query and key, and so the scores by its square."""
    scale: float = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    rope = config.rope_parameters
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        magnitude = 1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))
        scale *= magnitude**2
    return scale


def _read_v2_moe(config: Config, dense: MlpSpec) -> MoeSpec:
    require(config, scoring_func="softmax", norm_topk_prob=False)
    if config.topk_method not in ("greedy", "group_limited_greedy"):
        raise unsupported("topk_method", config.topk_method)
    moe = _read_ungrouped_moe(config, dense)
    if config.topk_method == "greedy":
        return moe
    return replace(moe, groups=config.n_group, top_groups=config.topk_group)


def read_v3_moe(config: Config, dense: MlpSpec) -> MoeSpec:
    require(config, scoring_func="sigmoid", topk_method="noaux_tc")
    moe = _read_ungrouped_moe(config, dense)
    return replace(moe, scoring="sigmoid", groups=config.n_group, top_groups=config.topk_group)


def _read_ungrouped_moe(config: Config, dense: MlpSpec) -> MoeSpec:
    shared_size = config.moe_intermediate_size * config.n_shared_experts
    return MoeSpec(
        experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.moe_intermediate_size,
        activation=dense.activation,
        renormalize=bool(config.norm_topk_prob),
        routed_scale=float(config.routed_scaling_factor),
        shared_expert=replace(dense, size=shared_size) if shared_size else None,
    )


FAMILY = Family(
    {"deepseek_v2": "DeepseekV2ForCausalLM", "deepseek_v3": "DeepseekV3ForCausalLM"},
    compose,
    TENSOR_NAMES,
    mtp_layout="deepseek",
)
