"""Attention under context parallelism, where a rank has only a stripe of every block's tokens.

With two ranks and blocks of 4:

    token            |  0  1  2  3 |  4  5  6  7 |  8  9
    rank 0's key     |  0  1       |  2  3       |  4  5
    rank 1's key     |        0  1 |        2  3 |

A rank's keys are in order, and its pool has a row for each, so it is an ordinary pool with shorter blocks. What a query
sees of it is one run of those keys, which may be empty. The page table, masks and RoPE go by the whole sequence.

Attention over a stripe gives a *partial*: float32, (tokens, query heads, value size + 1). A head has the softmax's mean
of the stripe's values, and then the natural log of the sum of exp(score), after the scale and any soft cap. Sinks are
left out. For a query that sees none of the stripe, it has zeros and -inf. `merge_partials` completes the attention.
"""

from typing import NamedTuple


class Stripe(NamedTuple):
    """Which of each block's tokens a context rank has."""

    rank: int
    ranks: int
    """A power of two."""
    tokens: int
    """How many of each block, from number `rank * tokens` on. It is a power of two, and may be 1."""

    @property
    def tokens_per_block(self) -> int:
        return self.ranks * self.tokens
