"""GLM-5: DeepSeek V3.2, but the indexer's RoPE pairs neighbours, and a layer may share the choice of an earlier one."""

from dataclasses import replace
from typing import Any

from transom.services.models.families import deepseek, deepseek_v32
from transom.services.models.family import Config, Family, unsupported
from transom.services.models.layers.specs import DecoderSpec


def compose(config: Config) -> DecoderSpec:
    choosing = deepseek_v32.read_sparse_mla(config, is_indexer_interleaved=True)
    mixers = {"full": choosing, "shared": replace(choosing, indexer=None, shares_choice=True)}
    types = config.indexer_types
    if len(types) != config.num_hidden_layers or types[:1] == ["shared"] or not set(types) <= set(mixers):
        raise unsupported("indexer_types", types)
    return deepseek_v32.read_sparse_decoder(config, [mixers[each] for each in types])


def prepare_config(raw: dict[str, Any]) -> dict[str, Any]:
    """Of a pattern with another letter than F for full and S for shared, transformers would name only that letter."""
    pattern = raw.get("index_topk_pattern")
    if isinstance(pattern, str) and not set(pattern) <= set("FS"):
        raise unsupported("index_topk_pattern", pattern)
    return raw


FAMILY = Family(
    {"glm_moe_dsa": "GlmMoeDsaForCausalLM"},
    compose,
    deepseek.TENSOR_NAMES,
    prepare_config=prepare_config,
    mtp_layout="deepseek",
)
