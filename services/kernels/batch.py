"""One step's tokens, flat across sequences, and where their KV lives in the pool.

The pool's axes are (page, KV head, layer within the page, K or V, token within the block, head size).
Pages may lie further apart than their size, but each is dense within.
With MLA the pool has only K. With 8-bit KV its last axis is the bytes of a row, which `KvFormat` describes.
Under context parallelism it has only some tokens of each block, as `stripes` describes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = TypeVar("Array")
Other = TypeVar("Other")
Indices = NDArray[np.int32]

NO_ADAPTER = -1
_NOT_ALWAYS_ARRAYS = frozenset({"decodes", "prefill_spans", "visible_ends", "draft_depths", "adapter_slots"})


class LayerSlot(NamedTuple):
    """Where one layer's KV is within a block.

    A block of `group` has `pages_per_block` pages, and this layer is number `layer` in page `column`.
    """

    group: int
    pages_per_block: int
    column: int
    layer: int


@dataclass(frozen=True)
class Batch(Generic[Array]):
    """What the kernels need to know of one step. All arrays are int32.

    For a layer's slot, block b of sequence s is in page

    page_table[table_offsets[group, s] + b * pages_per_block + column]

    Only blocks that this step reads or writes have an entry. A negative entry is a scratch slot, the same for every
    layer: its page, and the layer within that, are divmod(~entry, layers in a page).
    """

    tokens: Array
    positions: Array
    sequence_of_token: Array
    """These three have an element for each token."""
    query_starts: Array
    """Sequence s has the rows from query_starts[s] up to query_starts[s + 1]."""
    output_rows: Array
    """The rows whose final hidden state is wanted. They are in order if every sequence has a single token."""
    table_offsets: Array
    """(groups, sequences): where in `page_table` the entries of block 0 are, or would be."""
    page_table: Array
    """Last, since in a batch of decodes it alone varies in length."""
    decodes: int
    """How many of the first sequences have a single token."""
    prefill_spans: tuple[tuple[int, int], ...] = ()
    """For each of the others, its first position in the step and the one after its last. This stays on the host."""
    visible_ends: Array | None = None
    """Only in a step where some tokens see later ones: for each token, the position after the last that it sees.

    Within a sequence it never falls, nor goes beyond the tokens of this step. A window still counts back from the
    token's own position.
    """
    draft_depths: Array | None = None
    """Only on a worker that verifies drafts. For each sequence: j if it is a stream's j-th draft, and otherwise 0.

    Each draft is a decode of its own, right behind the row of the token before it, and has that row's block table.
    A layer writes all rows' KV before any attends, so a draft sees those before it. A rejected one's KV is overwritten.
    """
    adapter_slots: Array | None = None
    """Only in a step where some token has a LoRA adapter. For each token: its adapter's slot, or NO_ADAPTER."""

    def arrays(self) -> dict[str, Array]:
        arrays = {name: value for name, value in vars(self).items() if name not in _NOT_ALWAYS_ARRAYS}
        if self.visible_ends is not None:
            arrays["visible_ends"] = self.visible_ends
        if self.draft_depths is not None:
            # In front, since the page table must stay last.
            arrays = {"draft_depths": self.draft_depths, **arrays}
        if self.adapter_slots is not None:
            arrays = {"adapter_slots": self.adapter_slots, **arrays}
        return arrays

    def converted(self, convert: Callable[[Array], Other]) -> "Batch[Other]":
        arrays = {name: convert(array) for name, array in self.arrays().items()}
        return Batch(**arrays, decodes=self.decodes, prefill_spans=self.prefill_spans)


def flat_batch(
    tokens: Indices,
    starts: Indices,
    lengths: Indices,
    output_rows: Indices,
    table_offsets: Indices,
    page_table: Indices,
) -> Batch[Indices]:
    """Build a step's Batch from each sequence's first position in the step, and its number of tokens there."""
    query_starts = np.concatenate(([0], lengths.cumsum()), dtype=np.int32)
    position_minus_row = starts - query_starts[:-1]
    ends = starts + lengths
    is_all_decodes = len(tokens) == len(lengths)
    decodes = len(lengths) if is_all_decodes else int((lengths > 1).argmax())
    return Batch(
        tokens=tokens,
        positions=np.arange(len(tokens), dtype=np.int32) + position_minus_row.repeat(lengths),
        sequence_of_token=np.arange(len(lengths), dtype=np.int32).repeat(lengths),
        query_starts=query_starts,
        output_rows=output_rows,
        table_offsets=table_offsets,
        page_table=page_table,
        decodes=decodes,
        prefill_spans=tuple(zip(starts[decodes:].tolist(), ends[decodes:].tolist(), strict=True)),
    )
