"""Prints each checkpoint's answers on the cpu backend, and the KV that it leaves on disk.

The argument is a folder of checkpoints. `support` is that of the tree under test.
"""

import hashlib
import json
import random
import sys
import tempfile
from pathlib import Path

from support.pair import Pair

DTYPES = ["float32", "bfloat16"]
FEWEST_FILES = 40
MOST_PROMPTS = 500


def prompt(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def answers(model, dtype):
    pair = Pair(model, backend="cpu", dtype=dtype, max_num_tokens=16)
    found = {
        "greedy": pair.answer(prompt(70), max_tokens=12),
        "sampled": pair.answer(prompt(23, seed=1), max_tokens=12, temperature=0.9, seed=7),
    }
    return {name: {"tokens": each.tokens, "logprobs": each.logprobs} for name, each in found.items()}


def disk_files(model, dtype):
    """Digests by path, of the first blocks that a context worker evicts."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"kv_cache_size": "96KiB", "disk_cache_size": "16MiB"}
        pair = Pair(model, backend="cpu", dtype=dtype, disk_cache_path=folder, **sizes)
        for seed in range(MOST_PROMPTS):
            # A context worker computes all but the last token. That fills whole blocks, so every byte is defined.
            pair.answer(prompt(33, seed), max_tokens=1)
            files = list(Path(folder).glob("*/context-0/*.kv"))
            if len(files) >= FEWEST_FILES:
                break
        return {str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


found = {"answers": {}, "disk files": {}}
for model in sorted(Path(sys.argv[1]).iterdir()):
    for dtype in DTYPES:
        found["answers"][f"{model.name} as {dtype}"] = answers(model, dtype)
        found["disk files"][f"{model.name} as {dtype}"] = disk_files(model, dtype)
print(json.dumps(found))
