"""What one rank of eight reads and holds while it loads an MoE from a cold disk, and what the fingerprint costs."""

import os
import re
import resource
import tempfile
import time
from pathlib import Path

import torch

from support import noise
from transom.services.engine.options import Share, WorkerOptions
from transom.services.engine.startup import devices, sizing
from transom.services.models.config import read_spec
from transom.services.models.decoder import load_decoder
from transom.services.models.loading.files.fingerprint import Fingerprinter
from transom.services.models.loading.shard import Shard
from transom.services.models.loading.weights import Weights
from transom.services.models.ranks import Ranks

RANKS = Ranks(4, 8)
OPTIONS = WorkerOptions(tensor_parallel_size=RANKS.count)


def load(model):
    """Without the other ranks, which loading does not talk to."""
    spec = read_spec(model)
    layout = sizing.capacity_for(spec, OPTIONS, None, 64 << 20, False).layout
    cores = devices.choose_cores(1, Share(0, "cpu"), Ranks())
    backend = devices.create_backend("cpu", torch.device("cpu"), torch.bfloat16, cores)
    weights = Weights([model / "model.safetensors"], spec.tensor_names, spec.quantization)
    shard = Shard(weights, backend, torch.bfloat16, RANKS, spec.decoder.hidden_size, OPTIONS.tokens_per_block)
    return load_decoder(shard, spec.decoder, layout.slots, spec.max_positions, kv_only=False)


def own_figure(file, name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self", file).read_text())[1])


def evict(path):
    with path.open() as file:
        os.fdatasync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(model):
    path = model / "model.safetensors"
    _compiled = load(model)  # It is kept, so that the next load cannot reuse its memory.
    evict(path)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    read, held = own_figure("io", "read_bytes"), own_figure("status", "VmRSS")
    faults, started_at = resource.getrusage(resource.RUSAGE_SELF).ru_majflt, time.process_time()
    load(model)
    share = sizing.weight_bytes(read_spec(model), OPTIONS)
    print(f"File: {path.stat().st_size / 1e6:.0f} MB; the rank's share in memory: {share / 1e6:.0f} MB")
    print(f"Read from the disk: {(own_figure('io', 'read_bytes') - read) / 1e6:.0f} MB")
    print(f"Page faults that waited for the disk: {resource.getrusage(resource.RUSAGE_SELF).ru_majflt - faults}")
    print(f"Growth of the peak resident memory: {(own_figure('status', 'VmHWM') - held) * 1024 / 1e6:.0f} MB")
    print(f"CPU time: {time.process_time() - started_at:.1f} s")

    started_at = time.process_time()
    with Fingerprinter() as fingerprinter:
        fingerprinter.start([path])
        fingerprinter.result()
    print(f"Hashing: {fingerprinter.total_bytes / (time.process_time() - started_at) / 1e9:.1f} GB for a CPU second")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        measure(noise.moe_checkpoint(Path(folder), 256, 768, noise.fp8))
