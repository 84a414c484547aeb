"""How a model's layers map onto equal pages, and how many pages a sequence needs."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import gcd, inf, prod

from transom.services.kernels.batch import LayerSlot
from transom.transceiver.windows import Window, live_blocks, window_label


@dataclass(frozen=True)
class Group:
    """The layers that share a window. One block holds `tokens_per_block` tokens of all of them."""

    window: Window
    layers: int
    pages_per_block: int

    @property
    def label(self) -> str:
        return window_label(self.window)


class Layout:
    """All groups draw pages of one size, so no share of the pool is tied to one window."""

    def __init__(
        self,
        windows: Sequence[Window],
        kv_heads: int,
        head_size: int,
        item_bytes: int,
        tokens_per_block: int,
        *,
        is_latent: bool = False,
    ) -> None:
        """With `is_latent`, a head has one row for each token rather than K and V."""
        if (
            not windows
            or min(kv_heads, head_size, item_bytes, tokens_per_block, *(w for w in windows if w is not None)) < 1
        ):
            raise ValueError("a layout needs a layer, and its sizes and windows must be positive")
        counts = Counter(windows)
        order = sorted(counts, key=lambda window: window or inf)
        layers_per_page = gcd(*counts.values())
        self.tokens_per_block = tokens_per_block
        self.groups = tuple(Group(window, counts[window], counts[window] // layers_per_page) for window in order)
        self.page_shape = (kv_heads, layers_per_page, 1 if is_latent else 2, tokens_per_block, head_size)
        self.page_bytes = prod(self.page_shape) * item_bytes
        self.head_token_bytes = self.page_bytes // (kv_heads * tokens_per_block)
        """What one token of one head takes of a page."""
        self._offsets_before_change = {-1, *(window - 2 for window in counts if window is not None)}
        self.slots: list[LayerSlot] = []
        for layer, window in enumerate(windows):
            group = order.index(window)
            column, layer_in_page = divmod(windows[:layer].count(window), layers_per_page)
            self.slots.append(LayerSlot(group, self.groups[group].pages_per_block, column, layer_in_page))

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.tokens_per_block)

    def live_blocks(self, cached_tokens: int) -> list[range]:
        """For each group, the blocks that the next token reads."""
        return [live_blocks(group.window, cached_tokens, self.tokens_per_block) for group in self.groups]

    def all_blocks(self, cached_tokens: int) -> list[range]:
        return [range(self.blocks_for(cached_tokens))] * len(self.groups)

    def pages_in(self, blocks: Sequence[Sequence[int]]) -> int:
        """Pages in the given blocks of each group."""
        return sum(len(some) * group.pages_per_block for some, group in zip(blocks, self.groups, strict=True))

    def peak_pages(self, tokens: int) -> int:
        """The most pages that a sequence holds on its way to `tokens`, in chunks of one token."""
        pages = 0
        for group in self.groups:
            # A window spans the most blocks when it ends on the first token of one.
            blocks = self.blocks_for(tokens)
            if group.window is not None:
                blocks = min(blocks, self.blocks_for(group.window - 1) + 1)
            pages += blocks * group.pages_per_block
        return pages

    def prefill_pages(self, tokens: int, chunk: int, has_scratch: bool) -> int:
        """Pages that are enough for a sequence to reach `tokens` in chunks of `chunk`."""
        pages = slots = 0
        for group in self.groups:
            blocks = self.blocks_for(tokens)
            if group.window is not None:
                blocks = min(blocks, self.blocks_for(group.window + chunk - 2) + 1)
                # The old window, the new one, and two blocks before it that are kept for the next turn.
                if has_scratch and blocks > (real := 2 * self.blocks_for(group.window - 1) + 4):
                    blocks, slots = real, max(slots, min(blocks, self.blocks_for(chunk) + 1))
            pages += blocks * group.pages_per_block
        plain = self.prefill_pages(tokens, chunk, False) if has_scratch else pages
        return min(plain, pages + self.scratch_pages(slots))

    def scratch_pages(self, slots: int) -> int:
        """A scratch slot holds a block of one layer, and all layers use it in turn."""
        return -(-slots // self.page_shape[1])

    def scratch_slots(self, pages: Iterable[int]) -> list[int]:
        layers = self.page_shape[1]
        return [~(page * layers + layer) for page in pages for layer in range(layers)]

    def next_change(self, tokens: int) -> int:
        """The next length at which a block fills up or leaves a window."""
        return tokens + min((offset - tokens) % self.tokens_per_block for offset in self._offsets_before_change) + 1

    def longest_sequence(self, pages: int, limit: int) -> int:
        """The most tokens, up to `limit`, that a sequence alone can reach in a pool of `pages`."""
        return bisect_right(range(1, limit + 1), pages, key=self.peak_pages)
