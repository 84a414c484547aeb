"""Mistral 3: a multimodal wrapper, whose text half is Mistral or Ministral 3. Only the text half runs.

Ministral 3 is Mistral with queries that grow with their position. Its YaRN leaves the softmax's scale alone.
"""

from transom.services.models.family import Config, Family, unsupported
from transom.services.models.layers.specs import DecoderSpec, LayerSpec, NormSpec, QueryScaling
from transom.services.models.readers import read_attention, read_decoder, read_mlp, read_rope, read_uniform_window


def compose(config: Config) -> DecoderSpec:
    window = read_uniform_window(config)
    # transformers does not read the length that these parameters repeat.
    handled = ("llama_4_scaling_beta", "max_position_embeddings")
    rope = read_rope(config, is_windowed=window is not None, handled=handled)
    scaling = _read_query_scaling(config)
    attention = read_attention(config, window, rope=rope, query_scaling=scaling, qkv_bias=False, output_bias=False)
    norm = NormSpec(config.rms_norm_eps)
    layer = LayerSpec(mixer_norm=norm, mixer=attention, mlp_norm=norm, mlp=read_mlp(config))
    return read_decoder(config, [layer] * config.num_hidden_layers, final_norm=norm)


def _read_query_scaling(config: Config) -> QueryScaling:
    strength = config.rope_parameters.get("llama_4_scaling_beta")
    period = config.rope_parameters.get("original_max_position_embeddings")
    if not isinstance(strength, int | float):
        raise unsupported("RoPE field llama_4_scaling_beta", strength)
    if not (isinstance(period, int) and period > 0):
        raise unsupported("RoPE field original_max_position_embeddings", period)
    return QueryScaling(float(strength), period)


FAMILY = Family(
    {"mistral3": "Mistral3ForConditionalGeneration", "ministral3": "Ministral3ForCausalLM"},
    compose,
    inherits_tie=True,
)
