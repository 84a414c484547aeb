"""The kernels of sparse and of compressed attention, in which all heads read one row for each entry.

An entry stands for `tokens_per_entry` tokens, and is finished by the last of them. So the token at position p sees the
first (p + 1) // tokens_per_entry entries. An entry lies in the block of its last token, so that no block depends on
what follows it. With entries of 3 tokens in blocks of 4:

    token    |  0  1  2  3 |  4  5  6  7 |  8  9 10 11 |
    entry    |        0    |     1       |  2        3 |
    row      |        0    |     0       |  0        1 |      (last token % block size) // tokens_per_entry

The pools have the axes that `batch` describes, with one head, only K, and a row for each entry that a block can have.
RoPE rotates the last elements of a row, and pairs their two halves. No operation reads a value back from the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol

from transom.services.kernels.batch import Array, Batch, LayerSlot
from transom.services.kernels.quantization.kv_format import KvFormat
from transom.services.kernels.stripes import Stripe

NO_ENTRY = -1


class Entries(NamedTuple):
    """Where one layer's entries are."""

    slot: LayerSlot
    size: int
    """Of an entry, in elements."""
    tokens_per_entry: int
    tokens_per_block: int
    kv_format: KvFormat | None
    """Set if the pool holds 8-bit rows."""
    most_tokens: int
    """In a sequence. It bounds the scratch of a step whose lengths are not known when it is launched."""
    is_cut: bool = False
    """The pool has only the layer's stripe of each block, with an entry for each token. Else it has every entry."""


class Window(NamedTuple):
    """The rows that `Backend.store` has written for the last tokens."""

    entries: Entries
    tokens: int
    """How many a query sees, counting its own."""


@dataclass(frozen=True)
class SparseAttention(Generic[Array]):
    """One softmax over some entries, a window and a sink. A layer has entries or a window, or both of one size."""

    query_heads: int
    value_size: int
    """V is that many of a row's first elements."""
    scale: float
    entries: Entries | None
    window: Window | None = None
    sinks: Array | None = None
    """Float32, for each query head: the score of one more key, whose value is zero."""
    stripe: Stripe | None = None
    """Set on a context rank. Its window is then cut, and its entries may be if they are always chosen."""


@dataclass(frozen=True)
class Compressor(Generic[Array]):
    """Makes an entry from the tokens that it stands for.

    Each token brings series of `entries.size` elements: values, and then as many of gates. Each element of an entry is
    the mean of its tokens' values, weighted by the softmax of their gates plus `position_bias`. The entry is then RMS
    normalized, and rotated to the position of its first token.

    With two series of each, entries overlap: an entry takes the second series of its own tokens, and the first series
    of the previous entry's tokens, if there is a previous entry.
    """

    entries: Entries
    buffers: tuple[LayerSlot, ...]
    """A slot for each series, all of one group, which has a row for each token and is never 8-bit."""
    position_bias: Array
    """Float32, (tokens per entry, all series of gates)."""
    norm_weight: Array
    """Float32."""
    norm_epsilon: float
    rotation: Array
    """As in `Attention`."""

    @property
    def overlaps(self) -> bool:
        return len(self.buffers) == 4


class SparseKernels(Protocol[Array]):
    """What a backend's `sparse` has. Rows of a pool that a token does not see may hold anything, even NaN."""

    def rotate(self, x: Array, head_size: int, rotation: Array, batch: Batch[Array], /) -> None:
        """Rotate each head of x, which is (tokens, heads * head size), to its token's position, in place."""

    def unrotate(self, x: Array, head_size: int, rotation: Array, batch: Batch[Array], /) -> None:
        """Undo `rotate` in place, and leave each rotated pair as neighbours, which is how checkpoints order them."""

    def compress(self, series: Array, layer: Compressor[Array], batch: Batch[Array], pools: Sequence[Array], /) -> None:
        """Write the entries that the step finishes, and keep the series of its tokens for later steps.

        `series` is (tokens, buffers * entry size). The step's own tokens are read from there, rounded as the pool would
        round them, and only earlier ones from the buffers. So nothing is written to scratch, where all of a layer's
        series would have the same slot.
        """

    def select(
        self,
        queries: Array,
        weights: Array,
        keys: Entries,
        top_k: int,
        batch: Batch[Array],
        pools: Sequence[Array],
        /,
    ) -> Array:
        """The indexer: choose each token's `top_k` best entries of those that it sees, or all if it sees no more.

        An entry scores the sum over heads of weight * ReLU(query . key), in float32. Among equal scores, such as 0 and
        -0, the earlier entry wins. `queries` is (tokens, heads * entry size), and `weights` is (tokens, heads).

        Returns int32, (tokens, top_k): the entries' numbers in rising order, and then NO_ENTRY.
        """

    def attend(
        self,
        queries: Array,
        layer: SparseAttention[Array],
        chosen: Array | None,
        batch: Batch[Array],
        pools: Sequence[Array],
        /,
    ) -> Array:
        """Attend to the entries that `select` has chosen, and read no others. Without `chosen`, attend to all.

        (tokens, query heads * entry size) -> (tokens, query heads * value size).

        With a stripe it returns the partial that the `stripes` module describes. Of a cache that is cut, it reads the
        rows that it has. Other entries are on every rank, so the ranks share them out: of a token's n entries in rising
        order, it reads those from n * rank // ranks up to n * (rank + 1) // ranks.
        """
