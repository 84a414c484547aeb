"""Pools in which every row, matrix and tail has bytes of its own, placed by the rules that the kernels follow."""

from itertools import pairwise, product, zip_longest

import numpy as np
import torch

from transom.kvcache import Layout
from transom.services.engine.execution.model_runner import view_of
from transom.transceiver.cache_specs import KvSpec
from transom.transceiver.plan import Plan, Side
from transom.transceiver.sharding import Sharding

UNTOUCHED = 0xFF


class MarkedPools:
    """The pools of all ranks of a float16 worker that has the blocks of `length` tokens, in shuffled pages.

    Which rank has what is worked out here, and not asked of the transceiver.
    """

    def __init__(
        self, caches, length, tensor, tokens_per_block, kv_element=None, context=1, stage_starts=(0,), draft=()
    ):
        caches = [*caches, *draft]
        self.caches, self.length, self.draft = caches, length, draft
        self.sharding = Sharding(tensor, tokens_per_block, context, stage_starts)
        self.layout = layout = Layout.for_sharding(caches, self.sharding, 2, kv_element)
        stages = [range(start, stop) for start, stop in pairwise([*stage_starts, len(caches)])]
        self.places = list(product(reversed(stages), range(context), range(tensor)))
        self.positions = layout.all_blocks(length)
        page_count = layout.pages_in(self.positions)
        pages = iter(np.random.default_rng(page_count).permutation(page_count))
        self.tables = [
            {position: [next(pages) for _ in range(group.pages_per_block)] for position in positions}
            for group, positions in zip(layout.groups, self.positions, strict=True)
        ]
        self.pools = np.full((len(self.places), page_count, layout.page_bytes), UNTOUCHED, np.uint8)

    def mark(self, tokens_of_groups):
        """Write these tokens of each group of KV, and each state that has any."""
        tensor_ranks = self.sharding.tensor_ranks
        for pool, (layers, context, tensor) in zip(self.pools, self.places, strict=True):
            for layer in layers:
                spec, slot = self.caches[layer], self.layout.slots[layer]
                if spec is None or not tokens_of_groups[slot.group]:
                    continue
                first_head = tensor * spec.heads // tensor_ranks
                heads = slice(first_head, first_head + max(1, spec.heads // tensor_ranks))
                random = np.random.default_rng(layer)
                if spec.can_rewind:
                    self._mark_kv(pool, spec, slot, heads, context, random, np.array(tokens_of_groups[slot.group]))
                else:
                    self._mark_state(pool, spec, slot, heads, random)

    def _mark_kv(self, pool, spec, slot, heads, context, random, tokens):
        view = view_of(torch.from_numpy(pool), self.layout.groups[slot.group], torch.float16).numpy().view(np.uint8)
        *_, sides, rows_per_page, row_bytes = view.shape
        block_size, rate = self.sharding.tokens_per_block, spec.tokens_per_row
        marks = random.integers(UNTOUCHED, size=(tokens.max() + 1, spec.heads, sides, row_bytes))
        rows = tokens % block_size // rate
        is_here = (tokens + 1) % rate == 0
        if isinstance(spec, KvSpec):
            owners, rows = np.divmod(rows, block_size // self.sharding.context_ranks)
            is_here &= owners == context
            assert rows_per_page * self.sharding.context_ranks == block_size
        for token, row in zip(tokens[is_here].tolist(), rows[is_here].tolist(), strict=True):
            page = self.tables[slot.group][token // block_size][slot.column]
            view[page, :, slot.layer, :, row] = marks[token, heads]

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

    def plan(self, sender, receiver, wanted=None):
        """Of the live blocks, unless others are wanted."""
        wanted = travelling_blocks(sender, receiver, wanted)
        return Plan(self.layout.geometries[: len(wanted)], sender.sharding, receiver.sharding, wanted, self.length)

    def spans(self, sender, receiver, peer_addresses):
        """This end of a transfer of the live blocks."""
        plan, side = self.plan(sender, receiver), Side(self is sender, peer_addresses)
        return self.spans_of(plan, side, [range(len(stretches)) for stretches in plan.stretches])

    def spans_of(self, plan, side, stretches_of_groups, stage=None):
        spans = []
        for group, stretches in enumerate(stretches_of_groups):
            table = self.tables[group]
            if stretches:
                pages = np.array([table[position] for position in plan.positions(side, group, stretches)])
                spans += plan.spans(side, group, stretches, pages, stage)
        return tuple(spans)


def travelling_blocks(sender, receiver, wanted=None):
    """Those of the target's groups, and of a drafter's if both have the same."""
    layout = receiver.layout
    groups = layout.groups if sender.draft == receiver.draft else layout.target_groups
    return (wanted or layout.live_blocks(receiver.length))[: len(groups)]


def marked_ends(caches, length, sender_options, receiver_options, wanted=None):
    """A sender that has everything, a receiver that has nothing, and the pools that it should have afterwards."""
    sender = MarkedPools(caches, length, *sender_options)
    receiver, expected = (MarkedPools(caches, length, *receiver_options) for _ in range(2))
    block_size = receiver.sharding.tokens_per_block
    end = length + -length % min(sender.sharding.tokens_per_block, block_size)
    sender.mark([range(end)] * len(sender.tables))
    # Under plain tensor parallelism the last block travels to the end of the smaller of the two sizes, but for
    # compressed entries that are unfinished.
    is_plain = all(len(each.places) == each.sharding.tensor_ranks for each in (sender, receiver))
    ends = [end if is_plain and group.spec.tokens_per_row == 1 else length for group in receiver.layout.groups]
    groups = zip_longest(travelling_blocks(sender, receiver, wanted), ends, fillvalue=())
    expected.mark([[token for token in range(end) if token // block_size in blocks] for blocks, end in groups])
    return sender, receiver, expected.pools
