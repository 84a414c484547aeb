"""Finds how much of a GPU is left for the KV cache, by running the step that needs the most memory."""

from typing import NamedTuple

import torch

from transom import TransomError
from transom.proto.generate import MAX_TOP_LOGPROBS, Sampling
from transom.proto.tokens import token_buffer
from transom.services.engine.execution.model_runner import ModelRunner
from transom.services.engine.execution.sampling_metadata import SampleRow
from transom.services.engine.scheduler import Limits
from transom.services.engine.step import Step, blank_batch
from transom.services.kvcache.layout import Layout

# What torch's allocator does not see: the CUDA context, loaded kernels, graphs and UCX.
UNTRACKED_BYTES = 1 << 30


class GpuMemory(NamedTuple):
    total: int
    free: int
    own: int
    """Held by this process: its weights, and the room that a step needs."""


def trial_step(lengths: list[int], layout: Layout, kv_only: bool) -> Step:
    """Sequences of the given lengths that share page 0, each sampled in the costliest way."""
    draw = SampleRow(Sampling(seed=0, top_p=0.5, top_logprobs=MAX_TOP_LOGPROBS), token_buffer([0]), 1, 1)
    return Step([], blank_batch(lengths, layout, has_output=not kv_only), [] if kv_only else [draw] * len(lengths), [])


def fullest_batch(limits: Limits, longest: int) -> list[int]:
    return [min(longest, -(-limits.tokens_per_step // limits.sequences))] * limits.sequences


def measure(runner: ModelRunner, step: Step) -> GpuMemory:
    torch.cuda.empty_cache()
    runner.run(step)
    # The allocator keeps what the step needed, so that counts as taken.
    free, total = torch.cuda.mem_get_info(runner.pool.device)
    return GpuMemory(total, free, torch.cuda.memory_reserved(runner.pool.device))


def cache_bytes_left(memory: GpuMemory, fraction: float, workers: int) -> int:
    """`workers` split `fraction` of the GPU equally, so the order in which they start does not matter."""
    share = int(memory.total * fraction / workers)
    if (left := min(share - memory.own, memory.free) - UNTRACKED_BYTES) <= 0:
        raise TransomError(
            f"no GPU memory is left for the KV cache: this worker may use {share / 2**30:.1f} GiB, its weights and "
            f"one step take {(memory.own + UNTRACKED_BYTES) / 2**30:.1f}, and {memory.free / 2**30:.1f} are free; "
            "raise --gpu-memory-fraction, or lower --max-num-tokens or --max-batch-size"
        )
    return left
