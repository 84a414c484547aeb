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

from collections.abc import Callable

import torch
from torch import Tensor

Truncate = Callable[[Tensor, Tensor, Tensor], None]
"""Takes probabilities, rows and limits. Zeroes what top_k, then top_p, then min_p rule out, but never the likeliest."""
Draw = Callable[[Tensor, Tensor], Tensor]
"""Takes probabilities, whose sum may be below 1, and a uniform number for each row. Returns the rows' tokens."""


def sample_randomly(
    logits: Tensor, temperatures: Tensor, uniforms: Tensor, truncated_rows: Tensor | None, limits: Tensor | None
) -> Tensor:
    """Find each row's uniform number in its cumulative distribution. May overwrite `logits`.

    `temperatures` and `uniforms` are float64 columns. `limits` has top_k, top_p and min_p for each of
    `truncated_rows`, with infinity for a top_k or a top_p that is off.
    """
    truncate, draw = _kernels_for(logits.device)
    probabilities = logits.div_(temperatures.float()).softmax(dim=-1)
    if truncated_rows is not None and limits is not None:
        truncate(probabilities, truncated_rows.contiguous(), limits.contiguous())
    return draw(probabilities, uniforms[:, 0].contiguous())


def _kernels_for(device: torch.device) -> tuple[Truncate, Draw]:
    """Only one of Triton and Numba is imported, since both are slow to import and Triton may be absent."""
    if device.type == "cpu":
        from transom.services.kernels.cpu.sampling import draw, truncate
    else:
        from transom.services.kernels.triton.sampling import draw, truncate
    return truncate, draw
