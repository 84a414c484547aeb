"""Qwen3.5's dense models: Qwen3-Next with plain MLPs. Of a multimodal model, only the text half runs."""

from transom.services.models.families import qwen3_next
from transom.services.models.family import Config, Family
from transom.services.models.layers.specs import DecoderSpec
from transom.services.models.readers import read_mlp


def compose(config: Config) -> DecoderSpec:
    return qwen3_next.compose_around(config, [read_mlp(config)] * config.num_hidden_layers, "separate")


FAMILY = Family(
    {"qwen3_5": "Qwen3_5ForConditionalGeneration", "qwen3_5_text": "Qwen3_5ForCausalLM"}, compose, mtp_layout="qwen"
)
