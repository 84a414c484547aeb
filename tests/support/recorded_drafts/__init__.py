"""What the speculators library drafts with seeded EAGLE-3 heads and with Qwen's MTP layers.

It needs an older transformers than ours, so its drafts are recorded in `drafts.json`. After a change to the cases or to
their checkpoints, record them again:

    python3 -m venv /tmp/speculators && /tmp/speculators/bin/pip install speculators==0.9.0
    cd tests && ../.venv/bin/python -m support.recorded_drafts /tmp/speculators/bin/python
"""

from pathlib import Path
from typing import NamedTuple

from support.checkpoints import SLIDING, random_prompt
from support.drafter_checkpoints import random_eagle3, with_random_mtp

RECORDING = Path(__file__).with_name("drafts.json")
TOKENS = random_prompt(38)
RECORDED_LOGITS = 8


class Case(NamedTuple):
    target: str
    eagle3: dict | None = None
    """The arguments of `random_eagle3`. None for the target's MTP layer."""
    taps: tuple[int, ...] = ()
    """The layers whose inputs the config must be understood to mean."""
    drafts: int = 4

    def build(self, tiny, folder):
        """Return the folders of the target and of any EAGLE-3 head."""
        if self.eagle3 is None:
            return with_random_mtp(tiny(self.target), folder), None
        # Only the hybrids take fields, and the usual taps need seven layers.
        deep = {"pattern": "M-M*-ME-*-"} if self.target == "nemotron-h" else {}
        target = tiny(self.target, **deep)
        return target, random_eagle3(target, folder, **self.eagle3)


def _speculators(**fields):
    return {"layout": "speculators"} | fields


_QWEN3_LAYERS = {"model_type": "qwen3", "num_hidden_layers": 2, "attention_bias": True}
_LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SCALED = {"rope_scaling": _LLAMA3_ROPE | {"original_max_position_embeddings": 16}}
CASES = {
    "authors": Case("gemma3", {}, (0, 3, 5)),
    "authors-usual-taps": Case("nemotron-h", {"has_embedding": True, "layers": _SCALED}, (2, 5, 7)),
    "speculators": Case("deepseek-v3", _speculators(norm_before_residual=True, has_embedding=True), (0, 1, 2)),
    "norm-before-fc": Case("gpt-oss", _speculators(norm_before_residual=True, norm_before_fc=True), (0, 2, 3)),
    "eagle-3.1": Case("qwen3.5", _speculators(fc_norm=True, norm_output=True, draft_vocab_size=300), (0, 2, 3)),
    # Gemma 4's last two layers write no KV.
    "late-taps": Case("gemma4", _speculators(eagle_aux_hidden_state_layer_ids=[1, 5], layers=_QWEN3_LAYERS), (1, 5)),
    # In training, which is all that speculators runs, a window does not slide on for later drafts.
    "windowed": Case(
        "llama", _speculators(layers={"sliding_window": 7, "layer_types": [SLIDING]}), (0, 1, 2), drafts=1
    ),
    "qwen3-next-mtp": Case("qwen3-next"),
    "qwen3.5-mtp": Case("qwen3.5"),
    "qwen3.5-moe-mtp": Case("qwen3.5-moe"),
}
