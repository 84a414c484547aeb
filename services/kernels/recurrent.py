"""Recurrent layers: the gated delta rule, and Mamba-2.

Both keep a matrix S of (key size, value size) for each value head. Several value heads share the query and the key of
one key head. Mamba-2 calls the query C, the key B, the value x, and a key head a group. For each token:

    q, k, v = silu(causal convolution of the projected q, k, v)
    step    = softplus(a + step_bias)
    S       = S * exp(step * decay_rate)

    the delta rule                                  Mamba-2
    q, k = l2norm(q) / sqrt(key size), l2norm(k)    step = max(step, least_step), before the decay
    S   += outer(k, sigmoid(b) * (v - k @ S))       S   += outer(k, step * v)
    y    = q @ S                                    y    = q @ S + skip * v
    out  = norm(y) * silu(z), by value head         out  = norm(y * silu(z)), by key head

A sequence has one block in the layer's group, which every step overwrites. Its pages hold all layers' matrices, and
then their tails, and neither is ever split between pages:

    column       0               1               2               3
           | S0 S1 S2 . |  | S3 S4 S5 . |  | S6 S7 .    |  | T0 T1 T2 T3 . |

A tail is a key head's last inputs to the convolution: (width - 1, its q, k and v channels), oldest first, in the
model's dtype. An input is rounded to that dtype before the convolution reads it, so chunking changes nothing.

A CUDA graph's batch may end with rows that pad it by repeating one sequence, r. Their entry of `table_offsets` is ~r.
They leave its state alone, but get its output, since attention layers write their KV over r's. The `cpu` backend has no
graphs, and is never given such rows.

A state cannot be rewound, so drafts do not change it until they are accepted. Under either rule a token comes down to

    S = decay * S + outer(key, update)

`scan` stores a stream's state and tail after its own row. It takes a copy on through the drafts, and notes each one's
decay, key and update. After sampling, `keep_drafts` applies those of the accepted ones, to all layers in one launch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Protocol

from transom.services.kernels.batch import Array, Batch, Other

L2NORM_EPSILON = 1e-6


class StateSlot(NamedTuple):
    """Where one layer's state is within a block. With `table = page_table[table_offsets[group, s]:]` for sequence s:

    value head h's matrix is number i = first_matrix + h, at byte (i % matrices_per_page) * its size of page
    table[i // matrices_per_page]

    key head h's tail is number i = first_tail + h, at byte (i % tails_per_page) * its size of page
    table[tail_column + i // tails_per_page]
    """

    group: int
    first_matrix: int
    matrices_per_page: int
    tail_column: int
    first_tail: int
    tails_per_page: int


@dataclass(frozen=True)
class DraftUpdates(Generic[Array]):
    """What the last step's drafts would do to their states. Its memory is fixed, so that graphs may write to it.

    Each array has a row for every decode row of the batch. Tails and matrices are numbered as in a block.
    """

    slot: StateSlot
    """Of the first layer."""
    tail_tokens: int
    inputs: Array
    """(rows, tails, a tail's channels), in the activations' dtype: what the convolution was given."""
    keys: Array
    """(rows, tails, key size). This and the rest are float32."""
    updates: Array
    """(rows, matrices, value size)"""
    decays: Array
    """(rows, matrices)"""


@dataclass(frozen=True)
class DraftRuns(Generic[Array]):
    """A step's first streams, up to the last that has drafts. Both arrays are int32."""

    first_rows: Array
    """Each one's own row in the batch, which its drafts follow."""
    pages: Array
    """(streams, pages of a block): where its state is."""

    def converted(self, convert: Callable[[Array], Other]) -> "DraftRuns[Other]":
        return DraftRuns(convert(self.first_rows), convert(self.pages))


@dataclass(frozen=True)
class Recurrence(Generic[Array]):
    """One rank's part of a recurrent layer. All arrays are float32."""

    rule: Literal["delta", "mamba2"]
    slot: StateSlot
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution: Array
    """(width, channels of q, k and v), with the weights for the oldest input first."""
    convolution_bias: Array | None
    decay_rate: Array
    """(value heads,), negative: -exp(A_log)."""
    step_bias: Array
    """(value heads,)"""
    least_step: float
    skip: Array | None
    """(value heads,): Mamba-2's D."""
    norm_weight: Array
    """(value heads * value size,)"""
    norm_epsilon: float
    drafts: DraftUpdates[Array] | None = None
    """Only on a worker that verifies drafts. All layers have the same."""

    @property
    def heads_per_key(self) -> int:
        """How many value heads share a key head."""
        return self.value_heads // self.key_heads

    @property
    def tail_channels(self) -> int:
        return 2 * self.key_size + self.heads_per_key * self.value_size


class RecurrentKernels(Protocol[Array]):
    """What a backend's `recurrent` has."""

    def scan(self, projected: Array, layer: Recurrence[Array], batch: Batch[Array], pool: Array) -> Array:
        """Take each sequence's state through its tokens, in place. Returns (tokens, value heads * value size).

        A row of `projected` has all heads of q, then of k, v, z, a, and for the delta rule b. `pool` is bytes, (pages,
        bytes of a page). A sequence that is at position 0 starts from zeros, whatever its pages hold.
        """

    def keep_drafts(self, drafts: DraftUpdates[Array], runs: DraftRuns[Array], last_rows: Array, pool: Array) -> None:
        """Take each stream's state, in every layer, through the rows after its first, up to and with its last row."""
