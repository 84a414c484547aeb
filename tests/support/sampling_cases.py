"""Inputs on which the sampling kernels are compared with sorting, which is what the first release does."""

from itertools import product
from math import inf

import torch

from transom.services.engine.execution.sampling.random_sampling import sample_randomly
from transom.services.kernels.torch import sampling as by_sorting

# top_k, top_p and min_p. The largest top_p that is not off rounds to 1 in float32.
LIMITS = [
    *product([inf, 1, 2, 50, 700], [inf, 0.3, 0.9], [0.0]),
    *[(inf, top_p, 0.0) for top_p in (0.0, 1e-30, 0.25, 0.5, 0.999, 1 - 1e-12)],
    *[(inf, inf, min_p) for min_p in (1e-30, 0.05, 1.0)],
    (2**31 - 1, inf, 0.0),
    (40, 1 - 1e-12, 0.0),
    (40, 0.95, 0.1),
]


def masked(logits, allowed_share):
    is_allowed = torch.rand(logits.shape) < allowed_share
    is_allowed[:, len(logits[0]) // 2] = True
    return logits.masked_fill(~is_allowed, -inf)


DISTRIBUTIONS = {
    "peaked": lambda normal: 4 * normal,
    "flat": lambda normal: normal / 1000,
    "uniform": torch.zeros_like,
    "bfloat16": lambda normal: (3 * normal).bfloat16().float(),
    "few-values": torch.round,
    "underflowing": lambda normal: 60 * normal,
    "half-masked": lambda normal: masked(2 * normal, 0.5),
    "mostly-masked": lambda normal: masked(normal.round(), 0.005),
}


def sample_by_sorting(logits, *settings):
    return sample_randomly(by_sorting, logits.clone(), *settings)


def random_uniforms(rows):
    return 1 - torch.rand(rows, 1, dtype=torch.float64)


def check_sampling(kernels, distribution, vocabulary, limits=LIMITS, device="cpu", seed=0):
    """Check that a module's `truncate` keeps exactly the tokens that sorting keeps, and that `draw` draws the same.

    The reference runs on the CPU, where torch adds float32 in float64. Row 0 has no limits.
    """
    torch.manual_seed(seed)
    limits = torch.tensor(limits, dtype=torch.float32)
    rows = 1 + torch.randperm(len(limits))
    expected = DISTRIBUTIONS[distribution](torch.randn(1 + len(limits), vocabulary)).softmax(dim=-1)
    actual = expected.to(device, copy=True)
    by_sorting.truncate(expected, rows, limits)
    kernels.truncate(actual, rows.to(device), limits.to(device))
    is_wrong = (actual.cpu() != expected).any(dim=1)
    assert not is_wrong.any(), f"{distribution}: other tokens are kept with {limits[is_wrong[rows]].tolist()}"

    uniforms = random_uniforms(len(expected))
    tokens = kernels.draw(actual, uniforms[:, 0].to(device))
    assert tokens.tolist() == by_sorting.draw(expected, uniforms[:, 0]).tolist()


def check_extreme_draws(kernels, vocabulary, device="cpu"):
    """The least and the greatest uniform number give a token that is possible, and a row of NaN gives some token."""
    probabilities = torch.zeros(3, vocabulary, device=device)
    possible = [3, vocabulary // 2, vocabulary - 4]
    probabilities[:, possible] = torch.tensor([0.1, 0.7, 0.2], device=device)
    probabilities[2] = torch.nan
    kernels.truncate(probabilities, torch.tensor([2], device=device), torch.tensor([[5, 0.5, 0.1]], device=device))
    tokens = kernels.draw(probabilities, torch.tensor([2.0**-53, 1, 0.5], dtype=torch.float64, device=device))
    assert tokens.tolist() == [possible[0], possible[-1], vocabulary - 1]
