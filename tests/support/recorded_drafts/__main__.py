"""Records the drafts. The targets' features come from our transformers, and the heads run in the given Python."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from support.checkpoints import build_checkpoint
from support.recorded_drafts import CASES, RECORDED_LOGITS, RECORDING, TOKENS
from support.reference import reference_model


def _job(case, folder):
    folder.mkdir()
    target, eagle3 = case.build(
        lambda name, **fields: build_checkpoint(name, folder / "tiny", **fields), folder / "own"
    )
    model = reference_model(str(target))
    with torch.no_grad():
        states = model(torch.tensor([TOKENS[:-1]]), output_hidden_states=True, use_cache=False).hidden_states
    return {
        "folder": str(eagle3 or target),
        "is_mtp": eagle3 is None,
        "features": torch.cat([states[tap] for tap in case.taps or [-1]], dim=-1),
        "embedding": model.get_input_embeddings().weight.detach(),
        "output_head": model.get_output_embeddings().weight.detach(),
        "tokens": TOKENS,
        "drafts": case.drafts,
    }


def main(python):
    with tempfile.TemporaryDirectory() as scratch:
        jobs, results = Path(scratch, "jobs.pt"), Path(scratch, "results.pt")
        torch.save({name: _job(case, Path(scratch, name)) for name, case in CASES.items()}, jobs)
        subprocess.run([python, Path(__file__).with_name("run_speculators.py"), jobs, results], check=True)
        lines = []
        for name, (drafts, logits) in torch.load(results).items():
            rounded = logits[:, :RECORDED_LOGITS].double().round(decimals=5).tolist()
            lines.append(f'"{name}": {json.dumps({"drafts": drafts, "logits": rounded})}')
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


main(sys.argv[1])
