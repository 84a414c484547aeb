"""Finds how much of a GPU is left for the KV cache, by running the step that needs the most memory."""

import math
from typing import NamedTuple

import numpy as np
import torch

from transom import TransomError
from transom.proto.generate import MAX_TOP_LOGPROBS, Sampling
from transom.proto.tokens import token_buffer
from transom.services.engine.execution.model_runner import ModelRunner
from transom.services.engine.scheduling.limits import Limits
from transom.services.engine.step import SampledRows, SlotSetup, Step, blank_batch
from transom.services.kvcache.layout import Layout

# What torch's allocator does not see: the CUDA context, loaded kernels, graphs and UCX.
UNTRACKED_BYTES = 1 << 30


class GpuMemory(NamedTuple):
    """A GPU's memory in bytes, after the profiling step."""

    total: int
    free: int
    own: int
    """Held by this process: its weights, and the room that a step needs."""


def trial_step(lengths: list[int], layout: Layout, kv_only: bool) -> Step:
    """Make a step for warm-up or profiling: sequences that share page 0 and slot 0, sampled the costliest way."""
    batch = blank_batch(lengths, layout, has_output=not kv_only)
    costliest = Sampling(
        seed=0, top_p=0.5, repetition_penalty=1.5, frequency_penalty=0.5, top_logprobs=MAX_TOP_LOGPROBS
    )
    slots = np.zeros(len(batch.output_rows), np.int64)
    sampled = SampledRows(slots, positions=np.ones(len(slots), np.int32), tenancies=slots)
    setups = [SlotSetup(0, costliest, token_buffer([0]), prompt_length=1)]
    return Step([], batch, [], sampled, setups, scored_tokens=np.empty(0, np.int32))


def fullest_batch(limits: Limits, longest: int) -> list[int]:
    """The lengths of the sequences in a step that reaches the limits on both tokens and sequences."""
    length = math.ceil(limits.tokens_per_step / limits.sequences)
    return [min(length, longest)] * limits.sequences


def longest_chunk(limits: Limits, longest: int) -> list[int]:
    """The same for a step of one prompt. That takes other kernels, and more memory, where MLA expands K and V."""
    return [min(limits.tokens_per_step, longest)]


def measure(runner: ModelRunner, steps: list[Step]) -> GpuMemory:
    """Run the profiling steps, and see what they leave."""
    torch.cuda.empty_cache()
    for step in steps:
        runner.run(step)
    # The allocator keeps what the steps needed, so that counts as taken.
    free, total = torch.cuda.mem_get_info(runner.pool.device)
    return GpuMemory(total, free, torch.cuda.memory_reserved(runner.pool.device))


def cache_bytes_left(memory: GpuMemory, fraction: float, ranks_on_gpu: int) -> int:
    """Work out how large this rank's KV cache can be.

    The ranks on a GPU split `fraction` of it equally, so the order in which they start does not matter.
    """
    share = int(memory.total * fraction / ranks_on_gpu)
    left = min(share - memory.own, memory.free) - UNTRACKED_BYTES
    if left <= 0:
        raise TransomError(
            f"no GPU memory is left for the KV cache: this worker may use {share / 2**30:.1f} GiB, its weights and "
            f"one step take {(memory.own + UNTRACKED_BYTES) / 2**30:.1f}, and {memory.free / 2**30:.1f} are free; "
            "raise --gpu-memory-fraction, or lower --max-num-tokens or --max-batch-size"
        )
    return left
