"""Pools in which every row, matrix and tail has bytes of its own, placed by the rules that the kernels follow."""

import numpy as np
import torch

from transom.kvcache import Layout
from transom.services.engine.execution.model_runner import view_of
from transom.transceiver.plan import Plan, Side
from transom.transceiver.sharding import Sharding

UNTOUCHED = 0xFF


class MarkedPools:
    """The pools of all ranks of a float16 worker that has the blocks of `length` tokens, in shuffled pages."""

    def __init__(self, caches, length, ranks, tokens_per_block, kv_element=None):
        self.caches, self.length = caches, length
        self.sharding = Sharding(ranks, tokens_per_block)
        self.layout = layout = Layout.for_caches(caches, ranks, 2, tokens_per_block, kv_element)
        self.positions = layout.all_blocks(length)
        page_count = layout.pages_in(self.positions)
        pages = iter(np.random.default_rng(page_count).permutation(page_count))
        self.tables = [
            {position: [next(pages) for _ in range(group.pages_per_block)] for position in positions}
            for group, positions in zip(layout.groups, self.positions, strict=True)
        ]
        self.pools = np.full((ranks, page_count, layout.page_bytes), UNTOUCHED, np.uint8)

    def mark(self, tokens_of_groups):
        """Write the state, and these tokens of each group of KV."""
        for rank, pool in enumerate(self.pools):
            for layer, (spec, slot) in enumerate(zip(self.caches, self.layout.slots, strict=True)):
                if spec is None:
                    continue
                first_head = rank * spec.heads // self.sharding.ranks
                heads = slice(first_head, first_head + max(1, spec.heads // self.sharding.ranks))
                random = np.random.default_rng(layer)
                if spec.can_rewind:
                    self._mark_kv(pool, spec, slot, heads, random, tokens_of_groups[slot.group])
                else:
                    self._mark_state(pool, spec, slot, heads, random)

    def _mark_kv(self, pool, spec, slot, heads, random, tokens):
        view = view_of(torch.from_numpy(pool), self.layout.groups[slot.group], torch.float16).numpy().view(np.uint8)
        *_, sides, _, row_bytes = view.shape
        block_size, rate = self.sharding.tokens_per_block, spec.tokens_per_row
        marks = random.integers(UNTOUCHED, size=(max(tokens, default=0) + 1, spec.heads, sides, row_bytes))
        for token in tokens:
            if (token + 1) % rate == 0:
                page = self.tables[slot.group][token // block_size][slot.column]
                view[page, :, slot.layer, :, token % block_size // rate] = marks[token, heads]

    def _mark_state(self, pool, spec, slot, heads, random):
        (pages,) = self.tables[slot.group].values()
        matrices = random.integers(UNTOUCHED, size=(spec.heads, spec.matrices_per_head, spec.matrix_bytes))
        tails = random.integers(UNTOUCHED, size=(spec.heads, 1, spec.tail_tokens * spec.tail_channels * 2))
        for marks, first, per_page, columns in (
            (matrices, slot.first_matrix, slot.matrices_per_page, pages),
            (tails, slot.first_tail, slot.tails_per_page, pages[slot.tail_column :]),
        ):
            size = marks.shape[-1]
            for number, item in enumerate(marks[heads].reshape(-1, size), first):
                start = number % per_page * size
                pool[columns[number // per_page], start : start + size] = item

    def plan(self, sender, receiver):
        wanted = receiver.layout.live_blocks(self.length)
        return Plan(self.layout.geometries, sender.sharding, receiver.sharding, wanted, self.length)

    def spans(self, sender, receiver, peer_addresses):
        """This end of a transfer of the live blocks."""
        plan, side, spans = self.plan(sender, receiver), Side(self is sender, peer_addresses), []
        for group, table in enumerate(self.tables):
            stretches = range(len(plan.stretches[group]))
            if stretches:
                pages = np.array([table[position] for position in plan.positions(side, group, stretches)])
                spans += plan.spans(side, group, stretches, pages)
        return tuple(spans)


def marked_ends(caches, length, sender_options, receiver_options):
    """A sender that has everything, a receiver that has nothing, and the pools that it should have afterwards."""
    sender = MarkedPools(caches, length, *sender_options)
    receiver, expected = (MarkedPools(caches, length, *receiver_options) for _ in range(2))
    block_size = receiver.sharding.tokens_per_block
    # The last block travels to the end of the smaller of the two sizes, but for compressed entries that are unfinished.
    end = length + -length % min(sender.sharding.tokens_per_block, block_size)
    sender.mark([range(end)] * len(sender.tables))
    live = receiver.layout.live_blocks(length)
    ends = [end if group.spec.tokens_per_row == 1 else length for group in receiver.layout.groups]
    expected.mark([range(blocks.start * block_size, end) for blocks, end in zip(live, ends, strict=True)])
    return sender, receiver, expected.pools
