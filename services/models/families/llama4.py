"""Llama 4: most layers attend within chunks and have RoPE, and the others see everything and have none.

Its MoE weights an expert's input, and has a shared expert. Of a multimodal model, only the text half runs.
"""

from transom.services.models.family import Config, Family, check_routing, unsupported
from transom.services.models.layers.specs import (
    AttentionSpec,
    DecoderSpec,
    LayerSpec,
    MlpSpec,
    MoeSpec,
    NormSpec,
    QueryScaling,
)
from transom.services.models.loading.names import StackedExperts, TensorNames
from transom.services.models.readers import read_activation, read_attention, read_decoder, read_rope, read_windows
from transom.transceiver.cache_specs import Window

TENSOR_NAMES = TensorNames(
    {"mlp": "feed_forward", "gate": "router"}, stacked_experts=StackedExperts(has_inputs_first=True)
)


def compose(config: Config) -> DecoderSpec:
    chunks = read_windows(config, size_field="attention_chunk_size", sliding="chunked_attention")
    if len(config.no_rope_layers) < len(chunks):
        raise unsupported("no_rope_layers", config.no_rope_layers)
    norm = NormSpec(config.rms_norm_eps)
    layers = []
    for index, chunk in enumerate(chunks):
        has_rope = config.no_rope_layers[index]  # despite its name
        attention = _read_with_rope(config, chunk) if has_rope else _read_without_rope(config, chunk)
        mlp = _read_moe(config) if index in config.moe_layers else _read_dense(config)
        layers.append(LayerSpec(mixer_norm=norm, mixer=attention, mlp_norm=norm, mlp=mlp))
    return read_decoder(config, layers, final_norm=norm)


def _read_with_rope(config: Config, chunk: Window) -> AttentionSpec:
    rope = read_rope(config, is_windowed=False)
    qk_norm = None
    if config.use_qk_norm:
        # It comes after RoPE. That is the same as before, unless RoPE changes a head's length, as YaRN does.
        if rope["rope_type"] == "yarn":
            raise unsupported("rope_type", "yarn")
        qk_norm = NormSpec(config.rms_norm_eps, has_weight=False)
    is_chunked = chunk is not None
    return read_attention(config, chunk, is_chunked=is_chunked, rope=rope, is_rope_interleaved=True, qk_norm=qk_norm)


def _read_without_rope(config: Config, chunk: Window) -> AttentionSpec:
    scaling = None
    if config.attn_temperature_tuning:
        if config.floor_scale < 1:
            raise unsupported("floor_scale", config.floor_scale)
        scaling = QueryScaling(float(config.attn_scale), config.floor_scale, offset=1)
    return read_attention(config, chunk, is_chunked=chunk is not None, rope=None, query_scaling=scaling)


def _read_dense(config: Config) -> MlpSpec:
    return MlpSpec(config.intermediate_size_mlp, read_activation(config))


def _read_moe(config: Config) -> MoeSpec:
    activation = read_activation(config)
    moe = MoeSpec(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.intermediate_size,
        activation=activation,
        renormalize=False,
        scoring="input_sigmoid",
        shared_expert=MlpSpec(config.intermediate_size, activation),
    )
    check_routing(moe)
    return moe


FAMILY = Family(
    {"llama4": "Llama4ForConditionalGeneration", "llama4_text": "Llama4ForCausalLM"},
    compose,
    TENSOR_NAMES,
    own_fields=("attention_chunk_size",),
    inherits_tie=True,
)
