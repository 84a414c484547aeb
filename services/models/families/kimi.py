"""Kimi K2, which is DeepSeek V3 by another name, and Kimi K2.5, which wraps it. Only the text half of that runs."""

from dataclasses import replace
from typing import Any

from transom.services.models.families import deepseek
from transom.services.models.family import Family

# When transformers saves K2.5, it renames the text model's layers along with the vision tower's.
TENSOR_NAMES = replace(deepseek.TENSOR_NAMES, aliases={r"^blocks\.": "layers."})


def prepare_config(raw: dict[str, Any]) -> dict[str, Any]:
    """transformers knows `kimi_k2` only inside K2.5. On its own, it would ask to run the checkpoint's code."""
    return raw | {"model_type": "deepseek_v3"} if raw["model_type"] == "kimi_k2" else raw


FAMILY = Family(
    {
        "kimi_k2": "DeepseekV3ForCausalLM",
        "kimi_k25": ("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration"),
    },
    tensor_names=TENSOR_NAMES,
    prepare_config=prepare_config,
)
