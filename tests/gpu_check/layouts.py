"""Pairs of parallel layouts as real workers on NCCL, against transformers."""

import tempfile
import traceback
from pathlib import Path

import torch

from gpu_check.setting import remark, skipped
from support.checkpoints import build_checkpoint
from support.layout_checks import check_pair, options_of, started
from support.layout_pairs import PAIRS

ROLES = ("context", "generation")


def check_pairs(setting, pairs):
    """Without a GPU, check the smallest of all pairs instead, and skip the largest."""
    smallest = min(PAIRS, key=lambda pair: sum(ranks_of(pair)))
    devices = setting.pick(torch.cuda.device_count(), max(ranks_of(smallest)))
    rows, failed = [], []
    for pair in setting.pick(pairs, [smallest, max(PAIRS, key=gpus_needed)]):
        if gpus_needed(pair) > devices:
            row = skipped(str(pair), f"needs {gpus_needed(pair)} GPUs")
        elif passes(setting, pair, devices):
            row = remark(str(pair), f"passed on {setting.pick('NCCL', 'gloo')}")
        else:
            row = remark(str(pair), "FAILED")
            failed.append(str(pair))
        # A part that fails or runs out of time has no rows in the table.
        print(*row[:2], sep=": ", flush=True)
        rows.append(row)
    assert not failed, failed
    return rows


def ranks_of(pair):
    return [options_of(pair, role).degrees.ranks for role in ROLES]


def gpus_needed(pair):
    """NCCL needs a GPU for each rank of a worker, but the two workers can share theirs."""
    return max(ranks_of(pair))


def first_gpus(pair, gpus):
    """By role. The workers share as few as they can."""
    context_ranks, generation_ranks = ranks_of(pair)
    return {"context": 0, "generation": min(context_ranks, gpus - generation_ranks)}


def passes(setting, pair, gpus):
    """A failure is printed, so that the other pairs still run."""
    try:
        check(setting, pair, gpus)
    except Exception:
        traceback.print_exc()
        return False
    return True


def check(setting, pair, gpus):
    folder = Path(tempfile.mkdtemp(dir=setting.folder))
    model = build_checkpoint(pair.model, folder / "model")
    devices = {role: [f"--device={setting.pick(f'cuda:{gpu}', 'cpu')}"] for role, gpu in first_gpus(pair, gpus).items()}
    # The interpreter would take many minutes over these prompts.
    with started(pair, model, f"--backend={setting.pick('triton', 'torch')}", role_options=devices) as service:
        check_pair(pair, model, service, folder)
        for role in ROLES:
            worker = service.processes[role]
            assert "could not be captured" not in worker.output
            worker.terminate()
            assert worker.wait() == 0, f"the {role} worker did not exit on SIGTERM"
