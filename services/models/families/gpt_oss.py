"""gpt-oss: attention with sinks, and in every layer an MoE with biases and a clamped SwiGLU."""

from transom.services.kernels.activations import CLAMPED_LIMIT, CLAMPED_SLOPE
from transom.services.models.family import Config, Family, check_routing, require
from transom.services.models.layers.specs import DecoderSpec, LayerSpec, MoeSpec, NormSpec
from transom.services.models.loading.names import StackedExperts, TensorNames
from transom.services.models.readers import read_activation, read_attention, read_declaring_decoder, read_windows

_EXPERTS = StackedExperts(has_inputs_first=True, is_interleaved=True, is_mxfp4_only=True)
TENSOR_NAMES = TensorNames({"gate": "router"}, stacked_experts=_EXPERTS)


def compose(config: Config) -> DecoderSpec:
    read_activation(config)  # the experts do not use it, but an unknown one means an unknown model
    require(config, swiglu_alpha=CLAMPED_SLOPE, swiglu_limit=CLAMPED_LIMIT)
    moe = MoeSpec(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.intermediate_size,
        activation="clamped",
        has_bias=True,
        renormalize=True,
    )
    check_routing(moe)

    norm = NormSpec(config.rms_norm_eps)
    attentions = [read_attention(config, window, has_sinks=True) for window in read_windows(config)]
    layers = [LayerSpec(mixer_norm=norm, mixer=attention, mlp_norm=norm, mlp=moe) for attention in attentions]
    return read_declaring_decoder(config, layers, final_norm=norm)


FAMILY = Family({"gpt_oss": "GptOssForCausalLM"}, compose, TENSOR_NAMES)
