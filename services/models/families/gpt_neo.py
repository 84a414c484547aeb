"""GPT-Neo: learned positions, layer norms, an ungated MLP, and attention that does not scale its scores."""

from transom.services.models.family import Config, Family
from transom.services.models.layers.specs import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec, NormSpec
from transom.services.models.loading.names import TensorNames
from transom.services.models.readers import read_activation, read_windows

_OUTSIDE_LAYERS = {"embed_tokens": "wte", "embed_positions": "wpe", "layers": "h", "norm": "ln_f"}
_ATTENTION = {"attention_norm": "ln_1", "self_attn": "attn.attention", "o_proj": "out_proj"}
_MLP = {"mlp_norm": "ln_2", "up_proj": "c_fc", "down_proj": "c_proj"}
_STORED_MASKS = r"\.(attn|attention)\.(masked_)?bias$"
TENSOR_NAMES = TensorNames(_OUTSIDE_LAYERS | _ATTENTION | _MLP, ignored=(_STORED_MASKS,))


def compose(config: Config) -> DecoderSpec:
    norm = NormSpec(config.layer_norm_epsilon, is_layer_norm=True)
    mlp = MlpSpec(
        size=config.intermediate_size or 4 * config.hidden_size,
        activation=read_activation(config, "activation_function"),
        is_gated=False,
        has_bias=True,
    )
    layers = []
    for window in read_windows(config, "attention_layers", "window_size", full="global", sliding="local"):
        attention = AttentionSpec(
            query_heads=config.num_heads,
            kv_heads=config.num_heads,
            head_size=config.hidden_size // config.num_heads,
            scale=1.0,
            window=window,
            rope=None,
            output_bias=True,
        )
        layers.append(LayerSpec(mixer_norm=norm, mixer=attention, mlp_norm=norm, mlp=mlp))
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=config.max_position_embeddings,
        learned_positions=True,
        layers=tuple(layers),
        final_norm=norm,
        tied_embeddings=config.tie_word_embeddings,
    )


FAMILY = Family({"gpt_neo": "GPTNeoForCausalLM"}, compose, TENSOR_NAMES)
