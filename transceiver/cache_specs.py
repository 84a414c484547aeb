"""What a layer keeps of a sequence, and which of that the next token needs.

A layer may keep several caches, and caches with equal specs form a group. The arena, reuse, eviction, scratch, the
tiers, transfers, routing, metrics and `transom plan` ask a group's spec, and never test which kind it is. With 14
tokens cached in blocks of 4, the next token (*) reads these:

    block      |      0      |      1      |      2      |      3      |
    token      |  0  1  2  3 |  4  5  6  7 |  8  9 10 11 | 12 13  *    |
    full          <-----------------------------------------------*        blocks 0 to 3
    window 6                                     <----------------*        blocks 2 and 3
    chunks of 6                                             <-----*        block 3
    recurrent                                                 [S] *        one state, which counts as block 3
    entries of 3        e          e          e        e          *        blocks 0 to 3
    their buffer                                            <-----*        block 3
    with overlap                                 <----------------*        blocks 2 and 3
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from math import inf
from typing import ClassVar, Self

Window = int | None
"""It counts the current token. None is full attention."""


@dataclass(frozen=True)
class _Owned:
    is_draft: bool = field(default=False, kw_only=True, repr=False)
    """Whether the cache is a drafter's, rather than the target's. The two never share a group."""

    def as_draft(self) -> Self:
        return replace(self, is_draft=True)


class CacheSpec(_Owned, ABC):
    """Sizes are those of the whole model, not of a rank."""

    can_rewind: ClassVar[bool]
    """Whether a block that was written for some tokens also serves any fewer.

    One that cannot is overwritten by every token, so it can be reused only at the very length at which it was copied,
    and is final only once the whole prompt has been computed.
    """
    is_cut_by_position: ClassVar[bool] = False
    """Whether context ranks split its tokens. If not, each has a copy."""
    heads: int
    """The equal parts that ranks share out."""

    @property
    def label(self) -> str:
        """Names the group in messages and metrics."""
        return f"draft-{self._kind}" if self.is_draft else self._kind

    @property
    @abstractmethod
    def _kind(self) -> str: ...

    @property
    @abstractmethod
    def most_live_tokens(self) -> int | None:
        """The most tokens whose entries one token reads, itself included. None if it reads all."""

    @property
    @abstractmethod
    def entry_shape(self) -> tuple[int, ...]:
        """All that decides the size of an entry, with the heads first."""

    @property
    def tokens_per_row(self) -> int:
        """How many tokens a row of a page stands for. The last of them finishes it."""
        return 1

    @property
    def keeps_all(self) -> bool:
        return self.most_live_tokens is None

    @abstractmethod
    def first_live_token(self, cached_tokens: int) -> int:
        """The first token whose entry the next token, or any later one, reads. It never falls as a sequence grows."""

    @abstractmethod
    def last_live_length(self, token: int) -> int | None:
        """The most cached tokens with which a token's entry is still live. None if it always is."""

    @abstractmethod
    def all_blocks(self, cached_tokens: int, tokens_per_block: int) -> range:
        """The positions of the blocks that a sequence would have if it freed none."""

    @abstractmethod
    def peak_blocks(self, tokens: int, step_tokens: int, tokens_per_block: int) -> int:
        """How many blocks are enough for any one step of `step_tokens`, in a sequence of `tokens`."""

    def rows_per_block(self, tokens_per_block: int) -> int:
        """The most rows that a block's tokens can finish."""
        return -(-tokens_per_block // self.tokens_per_row)

    def live_blocks(self, cached_tokens: int, tokens_per_block: int) -> range:
        """The positions of the cached blocks that the next token reads."""
        first_token = self.first_live_token(cached_tokens)
        last_token = cached_tokens - 1
        return range(first_token // tokens_per_block, last_token // tokens_per_block + 1)


class RowSpec(CacheSpec):
    """A cache that grows by rows, each of which is written once. It has a block for every block of tokens."""

    can_rewind = True

    def all_blocks(self, cached_tokens: int, tokens_per_block: int) -> range:
        return range(-(-cached_tokens // tokens_per_block))

    def peak_blocks(self, tokens: int, step_tokens: int, tokens_per_block: int) -> int:
        blocks = -(-tokens // tokens_per_block)
        window = self.most_live_tokens
        if window is None:
            return blocks
        # The tokens that a step attends to span the most blocks when the last of them begins a block.
        attended_tokens = window - 1 + step_tokens
        return min(blocks, -(-(attended_tokens - 1) // tokens_per_block) + 1)


@dataclass(frozen=True)
class KvSpec(RowSpec):
    """Attention's keys and values, with an entry for each token."""

    is_cut_by_position = True

    heads: int
    head_size: int
    window: Window = None
    is_chunked: bool = False
    """The window does not slide: a token sees back to the last multiple of `window`."""
    is_latent: bool = False
    """With MLA, a head has one row for each token, rather than K and V."""
    rope_size: int = 0
    """With MLA, the end of a row, which stays wide in 8-bit KV."""

    @property
    def _kind(self) -> str:
        if self.window is None:
            return "full"
        return f"chunk-{self.window}" if self.is_chunked else str(self.window)

    @property
    def most_live_tokens(self) -> int | None:
        return self.window

    @property
    def entry_shape(self) -> tuple[int, ...]:
        return (self.heads, self.is_latent, self.head_size, self.rope_size)

    def first_live_token(self, cached_tokens: int) -> int:
        if self.window is None:
            return 0
        if self.is_chunked:
            return cached_tokens - cached_tokens % self.window
        return max(0, cached_tokens + 1 - self.window)

    def last_live_length(self, token: int) -> int | None:
        if self.window is None:
            return None
        start = token - token % self.window if self.is_chunked else token
        return start + self.window - 1


@dataclass(frozen=True)
class EntrySpec(RowSpec):
    """An indexer's keys, or compressed KV: one row for every `tokens_per_entry` tokens, which all ranks copy.

    An entry lies in the block of its last token, as kernels/sparse.py pictures.
    """

    heads = 1

    size: int
    tokens_per_entry: int = 1
    rope_size: int = 0
    """The end of a row that stays wide in 8-bit KV."""
    is_indexer: bool = False

    @property
    def _kind(self) -> str:
        if not self.is_indexer:
            return f"compressed-{self.tokens_per_entry}"
        return "indexer" if self.tokens_per_entry == 1 else f"indexer-{self.tokens_per_entry}"

    @property
    def most_live_tokens(self) -> None:
        return None

    @property
    def entry_shape(self) -> tuple[int, ...]:
        return (self.heads, self.size, self.rope_size, self.tokens_per_entry)

    @property
    def tokens_per_row(self) -> int:
        return self.tokens_per_entry

    def first_live_token(self, cached_tokens: int) -> int:
        return 0

    def last_live_length(self, token: int) -> None:
        return None


@dataclass(frozen=True)
class BufferSpec(RowSpec):
    """One series of a compressor, with a row for each token that an unfinished entry needs. It is never 8-bit."""

    heads = 1

    size: int
    tokens_per_entry: int
    overlaps: bool = False
    """An entry also takes in the tokens of the one before it."""
    is_indexer: bool = False

    @property
    def _kind(self) -> str:
        return f"indexer-buffer-{self.tokens_per_entry}" if self.is_indexer else f"buffer-{self.tokens_per_entry}"

    @property
    def most_live_tokens(self) -> int:
        return self.tokens_per_entry + self._overlap_tokens

    @property
    def entry_shape(self) -> tuple[int, ...]:
        return (self.heads, self.size)

    def first_live_token(self, cached_tokens: int) -> int:
        return max(0, self._start_of_entry(cached_tokens) - self._overlap_tokens)

    def last_live_length(self, token: int) -> int:
        return self._start_of_entry(token) + self.most_live_tokens - 1

    @property
    def _overlap_tokens(self) -> int:
        return self.tokens_per_entry if self.overlaps else 0

    def _start_of_entry(self, token: int) -> int:
        return token - token % self.tokens_per_entry


@dataclass(frozen=True)
class StateSpec(CacheSpec):
    """A recurrent layer's state, with one entry for all tokens.

    A head is a key head of the delta rule, or a group of Mamba-2. It has a float32 matrix for each of its value heads,
    and one convolution tail in the model's dtype.
    """

    can_rewind = False

    heads: int
    matrices_per_head: int
    key_size: int
    value_size: int
    tail_tokens: int
    """One fewer than the convolution's width."""

    @property
    def _kind(self) -> str:
        return "state"

    @property
    def matrix_bytes(self) -> int:
        return self.key_size * self.value_size * 4

    @property
    def tail_channels(self) -> int:
        """A head's query, its key, and its values."""
        return 2 * self.key_size + self.matrices_per_head * self.value_size

    @property
    def most_live_tokens(self) -> int:
        return 1

    @property
    def entry_shape(self) -> tuple[int, ...]:
        return (self.heads, self.matrices_per_head, self.key_size, self.value_size, self.tail_tokens)

    def first_live_token(self, cached_tokens: int) -> int:
        return max(0, cached_tokens - 1)

    def last_live_length(self, token: int) -> int:
        return token + 1

    def all_blocks(self, cached_tokens: int, tokens_per_block: int) -> range:
        return self.live_blocks(cached_tokens, tokens_per_block)

    def peak_blocks(self, tokens: int, step_tokens: int, tokens_per_block: int) -> int:
        return 1


def have_one_shape(specs: Iterable[CacheSpec]) -> bool:
    """Whether they differ in nothing but their windows, and so fill pages alike whatever a worker's options are."""
    return len({(type(spec), spec.entry_shape) for spec in specs}) == 1


def labelled(caches: Iterable[CacheSpec | None]) -> dict[str, CacheSpec]:
    """The specs of a model's groups by label, in the groups' order.

    The target's come before a drafter's, and within each those that read the fewest tokens are first.
    """
    specs = {spec for spec in caches if spec is not None}
    # Messages, metrics and routers know a group only by its label.
    for label, count in Counter(spec.label for spec in specs).items():
        if count > 1:
            raise ValueError(f"the layers whose cache is '{label}' have {count} different shapes, and must have one")
    ordered = sorted(specs, key=lambda spec: (spec.is_draft, spec.most_live_tokens or inf, spec.label))
    return {spec.label: spec for spec in ordered}
