"""Each head's drafts, several deep, against those of a reference implementation."""

import json

import pytest
import torch
from transformers.modeling_layers import MtpModel

from support.drafter_checkpoints import with_random_mtp
from support.head_rig import HeadRig
from support.recorded_drafts import CASES, RECORDED_LOGITS, RECORDING, TOKENS
from support.reference import TOLERANCE, reference_model

QUICK = {"authors", "speculators", "qwen3.5-mtp", "deepseek-v3"}


def cases(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.wide) for name in names]


@pytest.mark.parametrize("name", cases(CASES))
def test_a_head_drafts_as_speculators_does(tiny, tmp_path, name, backend):
    case = CASES[name]
    recorded = json.loads(RECORDING.read_text())[name]
    drafts, logits = HeadRig(*case.build(tiny, tmp_path), backend).drafts_after(TOKENS, case.drafts, chunk=13)
    assert drafts == recorded["drafts"]
    torch.testing.assert_close(logits[:, :RECORDED_LOGITS], torch.tensor(recorded["logits"]), atol=TOLERANCE, rtol=0)


@torch.no_grad()
def drafts_of_transformers(folder, count, monkeypatch):
    """Each draft is the last of a pass over the whole sequence, with one more of the head's own states."""
    model = reference_model(str(folder))
    config = model.config
    # It looks for the layer that follows the published model's last.
    monkeypatch.setattr(
        model, "_keys_to_ignore_on_load_unexpected", [rf"model\.layers\.{config.num_hidden_layers}\..*"]
    )
    config.num_mtp_layers = 1
    config.mtp_layer_types, config.mtp_mlp_layer_types = ["indexed_attention"], ["sparse"]
    head = MtpModel.from_pretrained(model).eval()
    if config.model_type == "glm_moe_dsa":  # whose layers also return their choice of tokens, which it does not expect
        head.layers[0].mtp_block.register_forward_hook(lambda module, inputs, outputs: outputs[0])

    states = model.model(torch.tensor([TOKENS[:-1]]), use_cache=False).last_hidden_state
    drafts, logits = [], []
    for _ in range(count):
        following = torch.tensor([TOKENS[1:] + drafts])
        positions = torch.arange(1, 1 + following.shape[1])[None]
        state = head.forward_layer(0, states, positions, None, input_ids=following)[:, -1:]
        states = torch.cat([states, state], dim=1)
        logits.append(head.shared_head(state)[0, 0])
        drafts.append(int(logits[-1].argmax()))
    return drafts, torch.stack(logits)


@pytest.mark.parametrize("name", cases(["deepseek-v3", "deepseek-v3.2", "glm-5", "kimi-k2"]))
def test_deepseeks_mtp_drafts_as_transformers_does(tiny, tmp_path, name, monkeypatch):
    folder = with_random_mtp(tiny(name), tmp_path)
    expected_drafts, expected_logits = drafts_of_transformers(folder, 4, monkeypatch)
    for backend in ("torch", "cpu"):
        drafts, logits = HeadRig(folder, None, backend).drafts_after(TOKENS, chunk=13)
        assert drafts == expected_drafts
        torch.testing.assert_close(logits, expected_logits, atol=TOLERANCE, rtol=0)
