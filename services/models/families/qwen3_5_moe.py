"""Qwen3.5's MoE models: Qwen3.5 with Qwen3-Next's MoE in every layer."""

from transom.services.models.families import qwen3_next
from transom.services.models.family import Config, Family
from transom.services.models.layers.specs import DecoderSpec


def compose(config: Config) -> DecoderSpec:
    """As in transformers, Qwen3-Next's `norm_topk_prob`, `mlp_only_layers` and `decoder_sparse_step` mean nothing."""
    moe = qwen3_next.read_moe(config, renormalize=True)
    return qwen3_next.compose_around(config, [moe] * config.num_hidden_layers, "separate")


FAMILY = Family(
    {"qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM"},
    compose,
    mtp_layout="qwen",
)
