"""Drafts with speculators' own models. It runs in that library's environment, and imports nothing of Transom's."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from speculators.convert.mtp.converter import MTPConverter
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.models.mtp import MTPDraftModel, MTPSpeculatorConfig
from transformers import AutoConfig


def load(model, tensors):
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    assert not unexpected and all(name.startswith("verifier_") for name in missing), (missing, unexpected)
    return model.eval()


def eagle3_logits(job):
    """Its training pass drafts from every row at once, each draft given the tokens that follow in the input."""
    folder = Path(job["folder"])
    raw = json.loads((folder / "config.json").read_text())
    layers = AutoConfig.for_model(**raw.get("transformer_layer_config", raw), attn_implementation="eager")
    fields = {name: raw[name] for name in raw if name in Eagle3SpeculatorConfig.model_fields}
    model = Eagle3DraftModel(Eagle3SpeculatorConfig(**fields | {"transformer_layer_config": layers}))
    stored = {name.replace("midlayer.", "layers.0."): t for name, t in load_file(folder / "model.safetensors").items()}
    load(model, {"embed_tokens.weight": job["embedding"]} | stored)
    outputs = []
    model.lm_head.register_forward_hook(lambda module, inputs, output: outputs.append(output))

    drafts, logits = [], []
    for depth in range(job["drafts"]):
        following = torch.tensor([job["tokens"][1:] + drafts])
        features = torch.nn.functional.pad(job["features"], (0, 0, 0, depth))
        model(features, following, torch.zeros_like(following), ttt_steps=depth + 1)
        logits.append(outputs[-1][0, -1 - depth])
        best = int(logits[-1].argmax())
        drafts.append(best if model.d2t is None else best + int(model.d2t[best]))
    return drafts, torch.stack(logits)


def mtp_logits(job):
    """Its training pass keeps no KV between drafts. So each draft is the first of a sequence with one more state."""
    layers = AutoConfig.from_pretrained(job["folder"], attn_implementation="eager", experts_implementation="eager")
    greedy = {"proposal_type": "greedy", "speculative_tokens": 1}
    section = {"algorithm": "mtp", "proposal_methods": [greedy], "default_proposal_method": "greedy"}
    section["verifier"] = {"name_or_path": None, "architectures": []}
    model = MTPDraftModel(MTPSpeculatorConfig(transformer_layer_config=layers, speculators_config=section))
    ends = {"embed_tokens.weight": job["embedding"], "lm_head.weight": job["output_head"]}
    load(model, ends | MTPConverter().convert_to_state_dict(job["folder"]))
    outputs = []
    model.mtp_layers[0].register_forward_hook(lambda module, inputs, output: outputs.append(output))

    states, drafts, logits = job["features"], [], []
    for _ in range(job["drafts"]):
        # The last token is only a label.
        [all_logits], _, _ = model(torch.tensor([job["tokens"] + drafts + [0]]), states)
        logits.append(all_logits[0, -1])
        drafts.append(int(logits[-1].argmax()))
        states = torch.cat([states, outputs[-1][:, -1:]], dim=1)
    return drafts, torch.stack(logits)


if __name__ == "__main__":
    jobs = torch.load(sys.argv[1])
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        results = {name: (mtp_logits if job["is_mtp"] else eagle3_logits)(job) for name, job in jobs.items()}
    torch.save(results, sys.argv[2])
