"""What committed transfers have moved, and what they were spared. Blocks are counted in the receiver's size."""

from collections.abc import Sequence

from transom.services.kvcache.layout import Layout
from transom.transceiver.slices import Sharding, Slice
from transom.transceiver.windows import live_blocks


class TransferTotals:
    def __init__(self, layout: Layout) -> None:
        self._groups = layout.groups
        self._head_token_bytes = layout.head_token_bytes
        self.blocks = [0] * len(layout.groups)
        self.bytes = [0] * len(layout.groups)
        self.bytes_outside_windows = 0
        self.bytes_already_cached = 0
        self.sending_seconds = 0.0

    def add(self, receiver: Sharding, moved: Sequence[Sequence[int]], slices: list[Slice], cached_tokens: int) -> None:
        for piece in slices:
            self.bytes[piece.group] += len(piece.heads) * len(piece.tokens) * self._head_token_bytes
        page_bytes = max(receiver.kv_heads, receiver.ranks) * receiver.tokens_per_block * self._head_token_bytes
        for index, (group, positions) in enumerate(zip(self._groups, moved, strict=True)):
            live = live_blocks(group.window, cached_tokens, receiver.tokens_per_block)
            self.blocks[index] += len(positions)
            block_bytes = group.pages_per_block * page_bytes
            self.bytes_outside_windows += len(set(range(live.start)).difference(positions)) * block_bytes
            self.bytes_already_cached += len(set(live).difference(positions)) * block_bytes
