"""Draws a token for each row that is not greedy, on the logits' device and without waiting for it.

Theory of operation. Put a row's tokens in order, the likeliest first and equals by id. top_k and top_p then follow one
rule: a token stays if the tokens before it weigh less than a budget. For top_k each token weighs 1, and for top_p its
probability. So what stays is all above some threshold, and the first few of the tokens that equal it.

The kernels find that threshold without sorting, by radix selection. The bits of a positive float, read as an integer,
have the float's own order. One pass adds up the weights by the leading digit of those bits, which shows under which
digit the budget runs out. Only the tokens with that digit go on to the next pass, for the next digit:

    leading digit     7     6     5     4     3
    weight          0.50  0.25  0.20  0.04  0.01      top_p = 0.9
                    └─ stay ─┘   │    └─ go ──┘
                                 └─ the next pass, with 0.75 before them

Weights are added in float64, where the order of a sum is all but invisible, and compared in float32.
"""

from typing import Protocol

import torch
from torch import Tensor


class SamplingKernels(Protocol):
    """What each backend's `sampling` module has. The `torch` backend's does sort."""

    def truncate(self, probabilities: Tensor, rows: Tensor, limits: Tensor, /) -> None:
        """Zero what top_k, then top_p, then min_p rule out in those rows, but never the likeliest token."""

    def draw(self, probabilities: Tensor, uniforms: Tensor, /) -> Tensor:
        """Return each row's token, for its uniform number. A row's sum may be below 1."""


def sampling_kernels(backend_name: str, device: torch.device) -> SamplingKernels:
    """Only the chosen ones are imported, since Triton and Numba are slow to import and Triton may be absent."""
    if backend_name == "torch":
        from transom.services.kernels.torch import sampling as by_sorting

        return by_sorting
    if device.type == "cpu":
        from transom.services.kernels.cpu import sampling as in_numba

        return in_numba
    from transom.services.kernels.triton import sampling as in_triton

    return in_triton


def sample_randomly(
    kernels: SamplingKernels,
    logits: Tensor,
    temperatures: Tensor,
    uniforms: Tensor,
    truncated_rows: Tensor | None,
    limits: Tensor | None,
) -> Tensor:
    """Find each row's uniform number in its cumulative distribution. May overwrite `logits`.

    `temperatures` and `uniforms` are float64 columns. `limits` has top_k, top_p and min_p for each of
    `truncated_rows`, with infinity for a top_k or a top_p that is off.
    """
    probabilities = logits.div_(temperatures.float()).softmax(dim=-1)
    if truncated_rows is not None and limits is not None:
        kernels.truncate(probabilities, truncated_rows.contiguous(), limits.contiguous())
    return kernels.draw(probabilities, uniforms[:, 0].contiguous())
