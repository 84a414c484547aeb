"""MiniMax M2: full attention with partial RoPE and QK norms that span all heads, and experts chosen by sigmoid."""

from dataclasses import replace

from transom.services.models.families import mixtral
from transom.services.models.family import Config, Family, check_routing, require, unsupported
from transom.services.models.layers.specs import DecoderSpec, LayerSpec, MoeSpec, NormSpec
from transom.services.models.loading.names import TensorNames
from transom.services.models.readers import read_activation, read_attention, read_decoder, read_rope, read_rotary_size

TENSOR_NAMES = TensorNames(
    {**mixtral.TENSOR_NAMES.parts, "selection_bias": "e_score_correction_bias"},
    aliases={r"moe\.e_score": "moe.gate.e_score"},  # It is stored beside the router, and not in it.
)
_FULL_ATTENTION = 1


def compose(config: Config) -> DecoderSpec:
    # transformers ignores these fields, and always computes what their published values say.
    require(config, use_qk_norm=True, qk_norm_type="per_layer", sliding_window=None)
    require(config, scoring_func="sigmoid", use_routing_bias=True, shared_intermediate_size=0)
    attention_types = getattr(config, "attn_type_list", None) or []
    if any(each != _FULL_ATTENTION for each in attention_types):
        raise unsupported("attn_type_list", attention_types)

    norm = NormSpec(config.rms_norm_eps)
    attention = read_attention(
        config,
        window=None,
        rope=read_rope(config, is_windowed=False, handled=("partial_rotary_factor",)),
        rotary_size=read_rotary_size(config),
        joint_qk_norm=norm,
    )
    moe = MoeSpec(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.intermediate_size,
        activation=read_activation(config),
        renormalize=True,
        scoring="sigmoid",
    )
    check_routing(moe)
    layer = LayerSpec(mixer_norm=norm, mixer=attention, mlp_norm=norm, mlp=moe)
    decoder = read_decoder(config, [layer] * config.num_hidden_layers, final_norm=norm)
    return replace(decoder, draft_layers=getattr(config, "num_mtp_modules", 0))


FAMILY = Family({"minimax_m2": "MiniMaxM2ForCausalLM"}, compose, TENSOR_NAMES)
