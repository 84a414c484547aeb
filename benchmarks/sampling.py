"""Sampling by radix selection, against sorting the vocabulary as the first release does."""

import time
from functools import partial
from math import inf

import torch

from support import sampling_cases as cases
from transom.services.engine.execution.sampling.random_sampling import sample_randomly
from transom.services.kernels.cpu import sampling as cpu_kernels
from transom.services.kernels.torch import sampling as by_sorting

ROWS = 8
VOCABULARY = 262_144
LIMITS = {"top_p 0.95": (inf, 0.95, 0), "top_k 64, top_p 0.95": (64, 0.95, 0), "min_p 0.05": (inf, inf, 0.05)}


def sampling(setup):
    """Processor time on one thread, from the logits to the token. `make gpu-check` times 256 rows on a GPU."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for distribution in ("bfloat16", "flat"):
        logits = cases.DISTRIBUTIONS[distribution](torch.randn(ROWS, VOCABULARY))
        for name, limits in [*LIMITS.items(), ("no limits", None)]:
            truncation = (torch.arange(ROWS), torch.tensor([limits] * ROWS)) if limits else (None, None)
            settings = (torch.ones(ROWS, 1, dtype=torch.float64), cases.random_uniforms(ROWS), *truncation)
            ours, tokens = least_seconds(partial(sample_randomly, cpu_kernels), logits, settings)
            theirs, expected = least_seconds(partial(sample_randomly, by_sorting), logits, settings)
            assert tokens.equal(expected), "the two ways drew different tokens"
            print(
                f"Sampling {VOCABULARY:,} {distribution} logits, {name}: {ours / ROWS * 1e3:.2f} ms a row, "
                f"{ours / theirs:.3f} of the first release's {theirs / ROWS * 1e3:.2f} ms"
            )
    torch.set_num_threads(threads)


def least_seconds(sample, logits, settings):
    times = []
    for _ in range(3):
        own_logits = logits.clone()
        started_at = time.process_time()
        tokens = sample(own_logits, *settings)
        times.append(time.process_time() - started_at)
    return min(times), tokens
