"""DeepSeek V3.2: V3 with an indexer in every layer, which chooses the tokens that MLA attends to."""

from collections.abc import Sequence
from dataclasses import replace

from transom.services.models.families import deepseek
from transom.services.models.family import Config, Family, check_routing, require, require_at_least, unsupported
from transom.services.models.layers.specs import (
    DecoderSpec,
    IndexerSpec,
    LayerSpec,
    MlaSpec,
    MlpSpec,
    MoeSpec,
    NormSpec,
)
from transom.services.models.readers import read_decoder, read_mlp

_KEY_NORM = NormSpec(1e-6, is_layer_norm=True)  # whatever the config says of the other norms


def compose(config: Config) -> DecoderSpec:
    # With these, other servers let V3.2's layers share a choice, as GLM-5's do. transformers ignores them here.
    require(config, index_topk_freq=1, index_topk_pattern=None, indexer_types=["full"] * config.num_hidden_layers)
    mla = read_sparse_mla(config, is_indexer_interleaved=False)
    return read_sparse_decoder(config, [mla] * config.num_hidden_layers)


def read_sparse_mla(config: Config, is_indexer_interleaved: bool) -> MlaSpec:
    require(config, sliding_window=None, num_key_value_heads=config.num_attention_heads)
    # transformers ignores these two, but other servers do not, so a model that sets them would be computed wrongly.
    require(config, rope_interleave=True, indexer_rope_interleave=is_indexer_interleaved)
    require_at_least(config, q_lora_rank=1, kv_lora_rank=1, qk_nope_head_dim=1, qk_rope_head_dim=2, v_head_dim=1)
    require_at_least(config, index_topk=1, index_n_heads=1, index_head_dim=config.qk_rope_head_dim + 1)
    for layer_type in config.layer_types:
        if layer_type != "indexed_attention":
            raise unsupported("layer_types", layer_type)
    indexer = IndexerSpec(
        heads=config.index_n_heads,
        head_size=config.index_head_dim,
        top_k=config.index_topk,
        is_rope_interleaved=is_indexer_interleaved,
        key_norm=_KEY_NORM,
    )
    return replace(deepseek.read_mla(config, is_rope_interleaved=True), indexer=indexer)


def read_sparse_decoder(config: Config, mixers: Sequence[MlaSpec]) -> DecoderSpec:
    """Put V3's MLPs and experts around each layer's attention."""
    require(config, moe_layer_freq=1, mlp_bias=False)
    dense = read_mlp(config)
    moe = deepseek.read_v3_moe(config, dense)
    mlps: dict[str, MlpSpec | MoeSpec] = {"dense": dense, "sparse": moe}
    mlp_types = config.mlp_layer_types
    if len(mlp_types) != len(mixers) or not set(mlp_types) <= set(mlps):
        raise unsupported("mlp_layer_types", mlp_types)
    if "sparse" in mlp_types:
        check_routing(moe)

    norm = NormSpec(config.rms_norm_eps)
    layers = [
        LayerSpec(mixer_norm=norm, mixer=mixer, mlp_norm=norm, mlp=mlps[mlp_type])
        for mixer, mlp_type in zip(mixers, mlp_types, strict=True)
    ]
    decoder = read_decoder(config, layers, final_norm=norm)
    return replace(decoder, draft_layers=getattr(config, "num_nextn_predict_layers", 0))


FAMILY = Family({"deepseek_v32": "DeepseekV32ForCausalLM"}, compose, deepseek.TENSOR_NAMES, mtp_layout="deepseek")
