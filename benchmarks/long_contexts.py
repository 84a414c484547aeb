"""How much a long context slows a decode step with sparse attention, against dense MLA of the same shape."""

import time
from dataclasses import replace
from itertools import accumulate
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers as hf

from support.checkpoints import save_checkpoint
from transom.services.engine.execution.rendezvous import Rendezvous
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup.loading import load_rank
from transom.services.engine.startup.memory import trial_step
from transom.services.engine.startup.task import Task
from transom.services.kernels.batch import flat_batch
from transom.services.models.loading.checkpoint import find_checkpoint

CONTEXTS = (4000, 40000)
STEPS = 15
GOAL = 0.5
# Only attention has its real width, so that nothing else hides its growth.
SMALL = {"num_hidden_layers": 2, "intermediate_size": 256, "vocab_size": 258, "max_position_embeddings": 65536}
MLA = SMALL | {"first_k_dense_replace": 2, "kv_lora_rank": 512, "qk_rope_head_dim": 64}


def mla_shape(hidden_size, heads, query_rank, nope_size, value_size):
    sizes = {"q_lora_rank": query_rank, "qk_nope_head_dim": nope_size, "v_head_dim": value_size}
    return MLA | sizes | {"hidden_size": hidden_size, "num_attention_heads": heads, "num_key_value_heads": heads}


def twins():
    """Each sparse model's name and config, and the config of dense MLA with the same shape."""
    v3 = mla_shape(7168, heads=128, query_rank=1536, nope_size=128, value_size=128)
    glm = mla_shape(6144, heads=64, query_rank=2048, nope_size=192, value_size=256)
    indexer = {"index_head_dim": 128, "index_topk": 2048}
    yield "DeepSeek V3.2", hf.DeepseekV32Config(**v3, **indexer, index_n_heads=64), hf.DeepseekV3Config(**v3)
    yield "GLM-5", hf.GlmMoeDsaConfig(**glm, **indexer, index_n_heads=32), hf.DeepseekV3Config(**glm)


def deepseek_v4():
    """A layer of each compression rate, in V4-Flash's shape. No dense MLA has that shape."""
    attention = {"hidden_size": 4096, "num_attention_heads": 64, "head_dim": 512, "qk_rope_head_dim": 64}
    attention |= {"q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128}
    indexer = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512}
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128, "num_hash_layers": 0}
    return hf.DeepseekV4Config.from_dict(SMALL | attention | indexer | experts | {"compress_ratios": [4, 128]})


def sparse(setup):
    """Processor time of one stream's steps on one thread, which is all that dense MLA can use for its attention."""
    threads = torch.get_num_threads()
    for name, sparse_config, dense_config in twins():
        short, long = measure(setup, name, sparse_config)
        dense_short, dense_long = measure(setup, "Dense MLA of that shape", dense_config)
        by_factor = (long / short) / (dense_long / dense_short)
        by_time = (long - short) / (dense_long - dense_short)
        print(f"  So {by_factor:.2f} of its factor, and {by_time:.2f} of its added time (goal: at most {GOAL} of each)")
    measure(setup, "DeepSeek V4", deepseek_v4())
    torch.set_num_threads(threads)  # Loading a rank has changed it.


def measure(setup, name, config):
    """Print and return the median seconds of a decode step in each context. The contexts take turns."""
    loaded = load(setup, config)
    layout = loaded.capacity.layout
    # Prefill would take hours. With random rows, the indexer's choices are scattered all over the context.
    loaded.runner.pool.view(torch.bfloat16).normal_()
    times = {context: [] for context in CONTEXTS}
    for step_number in range(STEPS):
        for context in CONTEXTS:
            step = decode_step(context + step_number, layout, loaded.capacity.pages)
            started_at = time.process_time()
            loaded.runner.run(step)
            times[context].append(time.process_time() - started_at)

    short, long = (median(times[context]) for context in CONTEXTS)
    print(
        f"{name}, {config.num_hidden_layers} layers: {short * 1e3:.1f} ms a step after {CONTEXTS[0]:,} tokens and "
        f"{long * 1e3:.1f} ms after {CONTEXTS[1]:,}, which is {long / short:.2f}x or {(long - short) * 1e3:.1f} ms more"
    )
    return short, long


def load(setup, config):
    options = WorkerOptions(device="cpu", backend="cpu", dtype="bfloat16", threads=1, kv_cache_size="1GiB")
    with TemporaryDirectory(dir=setup.folder) as folder:
        save_checkpoint(config, folder)
        return load_rank(Task("generation", find_checkpoint(folder, None), options), Rendezvous())


def decode_step(position, layout, pages):
    """A step for one sequence, which has a page of its own for each block of each group, in a random order."""
    table_lengths = [layout.blocks_for(position + 1) * group.pages_per_block for group in layout.groups]
    *offsets, needed = accumulate(table_lengths, initial=0)
    assert needed <= pages
    table = np.random.default_rng(0).permutation(pages)[:needed].astype(np.int32)
    zero = np.zeros(1, np.int32)
    batch = flat_batch(zero, zero + position, zero + 1, zero, np.array(offsets, np.int32)[:, None], table)
    return replace(trial_step([1], layout, kv_only=False), batch=batch)
