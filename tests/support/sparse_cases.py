"""Inputs on which a backend's sparse kernels are compared with the torch backend's, on any device.

A backend needs only `device`, `dtype` and a `sparse` that takes tensors. Rows that a step must not read are NaN.
The checks of `select` and `attend` return the arguments that they made.
"""

from dataclasses import dataclass

import numpy as np
import torch

from support.draft_cases import as_drafts
from support.kernel_cases import assert_close, assert_same_kv, random, reference_for, spread_out
from transom.services.kernels.batch import LayerSlot, flat_batch
from transom.services.kernels.quantization import kv_rows
from transom.services.kernels.quantization.kv_format import KvFormat
from transom.services.kernels.sparse import NO_ENTRY, Compressor, Entries, SparseAttention, Window

# Decodes: a new sequence, one that finishes an entry of 3, 4 or 12 tokens, and two that do not. Then chunks: a new
# prompt, one token, several tiles from the middle of an entry, and a short one that crosses an entry's end.
RAGGED = ((0, 1), (71, 72), (72, 73), (298, 299), (0, 37), (8, 9), (149, 290), (58, 62))
# The same kinds in few tokens, for the interpreter.
FEW = ((0, 1), (71, 72), (198, 199), (0, 5), (141, 146))
# One long context among short ones, all decoding.
LOPSIDED = ((3, 4), (2999, 3000), (130, 131), (700, 701))
_PAGES_PER_BLOCK = 3
_LAYERS_IN_PAGE = 2


@dataclass(frozen=True, kw_only=True)
class Case:
    size: int
    tokens_per_entry: int = 1
    tokens_per_block: int = 8
    kv_element: str | None = None
    page_gap: int = 0
    """Items between the pools' pages."""
    uses_scratch: bool = False
    """Then some of a window's or a buffer's blocks are scratch."""


@dataclass(frozen=True, kw_only=True)
class Compression(Case):
    rope_size: int
    overlaps: bool = False
    is_indexer: bool = False
    """Then 8-bit rows have no wide tail."""


@dataclass(frozen=True, kw_only=True)
class Selection(Case):
    heads: int
    top_k: int
    scores: str = "random"
    """Or else "whole": small whole numbers, which tie exactly. Or "periodic": also, every fourth key is the same."""


@dataclass(frozen=True, kw_only=True)
class Attending(Case):
    heads: int
    rope_size: int
    value_size: int | None = None
    """If not the whole row."""
    has_entries: bool = True
    top_k: int | None = None
    """If some entries are chosen."""
    window: int | None = None
    has_sinks: bool = False


COMPRESSIONS = {
    "overlap": Compression(size=24, rope_size=8, tokens_per_entry=4, overlaps=True, uses_scratch=True),
    "rate-3-in-blocks-of-4": Compression(size=40, rope_size=12, tokens_per_entry=3, tokens_per_block=4, overlaps=True),
    "longer-than-a-block": Compression(size=32, rope_size=8, tokens_per_entry=12, page_gap=16, uses_scratch=True),
    "longer-than-a-tile": Compression(size=16, rope_size=16, tokens_per_entry=72, tokens_per_block=32),
    "fp8": Compression(size=42, rope_size=8, tokens_per_entry=4, overlaps=True, kv_element="fp8", page_gap=16),
    "int8-indexer": Compression(size=32, rope_size=8, tokens_per_entry=3, kv_element="int8", is_indexer=True),
}
SELECTIONS = {
    "every-token": Selection(size=32, heads=4, top_k=16),
    "rate-3-in-blocks-of-4": Selection(size=24, heads=3, top_k=7, tokens_per_entry=3, tokens_per_block=4, page_gap=16),
    "longer-than-a-block": Selection(size=16, heads=2, top_k=5, tokens_per_entry=12),
    "ties": Selection(size=8, heads=2, top_k=21, scores="whole"),
    # Half of the scores are zero, and they are -0 and the best for a token whose weight is negative.
    "zeros": Selection(size=8, heads=1, top_k=10, tokens_per_entry=4, scores="whole"),
    "periodic": Selection(size=16, heads=4, top_k=12, scores="periodic"),
    "only-the-best": Selection(size=16, heads=20, top_k=1, tokens_per_block=64),
    "more-than-there-are": Selection(size=16, heads=2, top_k=400),
    "fp8": Selection(size=32, heads=4, top_k=9, tokens_per_entry=4, kv_element="fp8", page_gap=16),
    "int8-ties": Selection(size=18, heads=2, top_k=12, kv_element="int8", scores="whole"),
}
_WINDOWED = {"rope_size": 8, "window": 10, "has_sinks": True}
ATTENDINGS = {
    "chosen-latents": Attending(size=48, heads=4, rope_size=8, value_size=40, top_k=21),
    "many-chosen": Attending(size=40, heads=20, rope_size=8, value_size=32, top_k=150, page_gap=16),
    "window-only": Attending(size=32, heads=2, has_entries=False, uses_scratch=True, **_WINDOWED),
    "chosen-and-window": Attending(size=24, heads=3, top_k=7, tokens_per_entry=3, tokens_per_block=4, **_WINDOWED),
    "all-and-window": Attending(size=32, heads=4, tokens_per_entry=12, page_gap=16, uses_scratch=True, **_WINDOWED),
    "wide-window": Attending(size=16, heads=1, rope_size=8, tokens_per_entry=4, tokens_per_block=32, window=100),
    "all-and-sinks": Attending(size=16, heads=2, rope_size=8, tokens_per_entry=3, has_sinks=True),
    "fp8-latents": Attending(size=50, heads=4, rope_size=8, value_size=42, top_k=21, kv_element="fp8"),
    "int8-and-window": Attending(size=40, heads=2, top_k=7, tokens_per_entry=4, kv_element="int8", **_WINDOWED),
    "fp8-all": Attending(size=32, heads=2, tokens_per_entry=12, kv_element="fp8", page_gap=16, **_WINDOWED),
}

_V4 = {"size": 512, "rope_size": 64, "tokens_per_block": 32}
_V4_ATTENTION = {"heads": 64, "window": 128, "has_sinks": True, **_V4}
PUBLISHED_COMPRESSIONS = {
    "v4-rate-4": Compression(tokens_per_entry=4, overlaps=True, **_V4),
    "v4-rate-128": Compression(tokens_per_entry=128, **_V4),
    "v4-indexer": Compression(tokens_per_entry=4, overlaps=True, is_indexer=True, **_V4 | {"size": 128}),
}
PUBLISHED_SELECTIONS = {
    "v3.2": Selection(size=128, heads=64, top_k=2048, tokens_per_block=32),
    "glm-5": Selection(size=128, heads=32, top_k=2048, tokens_per_block=32),
    "v4": Selection(size=128, heads=64, top_k=512, tokens_per_entry=4, tokens_per_block=32),
}
PUBLISHED_ATTENDINGS = {
    "v3.2": Attending(size=576, heads=128, rope_size=64, value_size=512, top_k=2048, tokens_per_block=32),
    "v4-window": Attending(has_entries=False, **_V4_ATTENTION),
    "v4-rate-4": Attending(tokens_per_entry=4, top_k=512, **_V4_ATTENTION),
    "v4-rate-128": Attending(tokens_per_entry=128, **_V4_ATTENTION),
}


class Caches:
    """The pools and the page table of one step. Each group has a pool of its own, whose pages are scattered."""

    def __init__(self, backend, case, spans):
        self._backend, self._case = backend, case
        self.starts, self.ends = np.array(list(spans), np.int32).T
        # Group 0 is some other layer's.
        self.pools = [torch.empty(0, dtype=backend.dtype, device=backend.device)]
        self._tables = [np.zeros(0, np.int32)]
        self._offsets = [np.zeros(len(self.ends), np.int32)]

    def add_group(self, tokens_per_entry, kv_format, first_tokens=None, slots=1):
        """Make a pool of NaN, with pages for each sequence from its first token on. Return each slot's `Entries`."""
        case = self._case
        block = case.tokens_per_block
        first_blocks = np.zeros_like(self.ends) if first_tokens is None else first_tokens // block
        counts = (self.ends - 1) // block + 1 - first_blocks
        table = np.random.default_rng(len(self.pools)).permutation(counts.sum() * _PAGES_PER_BLOCK).astype(np.int32)
        earlier_entries = sum(map(len, self._tables))
        self._offsets.append(earlier_entries + (counts.cumsum() - counts - first_blocks) * _PAGES_PER_BLOCK)
        self._tables.append(table)

        rows = -(-block // tokens_per_entry)
        items, blank, dtype = (kv_format.row_bytes, 0xFF, torch.uint8) if kv_format else (case.size, torch.nan, None)
        shape = (len(table), 1, _LAYERS_IN_PAGE, 1, rows, items)
        pool = torch.full(shape, blank, dtype=dtype or self._backend.dtype, device=self._backend.device)
        self.pools.append(spread_out(pool, case.page_gap))
        places = [divmod(place, _LAYERS_IN_PAGE) for place in range(_PAGES_PER_BLOCK * _LAYERS_IN_PAGE)[-slots:]]
        group = len(self.pools) - 1
        sizes = (case.size, tokens_per_entry, block, kv_format, int(self.ends.max()))
        return [Entries(LayerSlot(group, _PAGES_PER_BLOCK, column, layer), *sizes) for column, layer in places]

    def fill(self, entries, sequence, numbers, values=None, scale=None):
        """Write some entries, by default random ones of several sizes. Return what they read back as."""
        if values is None:
            values = random(self._backend, len(numbers), entries.size)
            values *= 0.5 + torch.rand_like(values[:, :1])
        slot, kv_format = entries.slot, entries.kv_format
        blocks, rows = np.divmod((numbers + 1) * entries.tokens_per_entry - 1, entries.tokens_per_block)
        pages = self._tables[slot.group][self._table_index(slot.group, sequence, blocks) + slot.column]
        stored = kv_rows.encode(values, kv_format, scale) if kv_format else values
        self.pools[slot.group][pages, 0, slot.layer, 0, rows // entries.tokens_per_entry] = stored
        return kv_rows.decode(stored, kv_format) if kv_format else stored.float()

    def name_as_scratch(self, slot, sequence, blocks):
        """Have the page table name these blocks as scratch slots, in the place where `slot`'s rows are."""
        table = self._tables[slot.group]
        index = self._table_index(slot.group, sequence, blocks)[:, None]
        places = table[index + slot.column] * _LAYERS_IN_PAGE + slot.layer
        table[index + np.arange(_PAGES_PER_BLOCK)] = ~places

    def batch(self):
        lengths = self.ends - self.starts
        tokens, no_rows = np.zeros(lengths.sum(), np.int32), np.empty(0, np.int32)
        offsets, table = np.array(self._offsets, np.int32), np.concatenate(self._tables)
        batch = flat_batch(tokens, self.starts, lengths, no_rows, offsets, table)
        return batch.converted(lambda array: torch.from_numpy(array).to(self._backend.device))

    def copy_of_pools(self):
        return [self.pools[0], *(spread_out(pool, self._case.page_gap) for pool in self.pools[1:])]

    def _table_index(self, group, sequence, blocks):
        return self._offsets[group][sequence] - sum(map(len, self._tables[:group])) + blocks * _PAGES_PER_BLOCK


def random_rotation(backend, positions, rope_size):
    angles = 3 * torch.randn(positions, rope_size // 2, device=backend.device)
    return torch.cat([angles.cos(), angles.sin()], 1)


def check_rotations(backend, heads=3, head_size=20, rope_size=12, spans=FEW):
    reference = reference_for(backend)
    caches = Caches(backend, Case(size=head_size), spans)
    batch, rotation = caches.batch(), random_rotation(backend, caches.ends.max(), rope_size)
    for name in ("rotate", "unrotate"):
        ours = random(backend, len(batch.tokens), heads * head_size)
        theirs = ours.clone()
        getattr(backend.sparse, name)(ours, head_size, rotation, batch)
        getattr(reference.sparse, name)(theirs, head_size, rotation, batch)
        assert_close(ours, theirs)


def compress_inputs(backend, case, spans):
    """The series, the layer and the caches. The buffers have only the tokens that are live before the step."""
    rate, block, count = case.tokens_per_entry, case.tokens_per_block, 4 if case.overlaps else 2
    caches = Caches(backend, case, spans)
    kv_format = case.kv_element and KvFormat(case.kv_element, case.size, 0 if case.is_indexer else case.rope_size)
    [entries] = caches.add_group(rate, kv_format)

    def first_live(tokens):
        return np.maximum(tokens // rate - case.overlaps, 0) * rate

    buffers = caches.add_group(1, None, first_live(caches.starts), slots=count)
    for sequence, (start, end) in enumerate(spans):
        for buffer in buffers:
            caches.fill(buffer, sequence, np.arange(first_live(start), start))
        if case.uses_scratch:
            caches.name_as_scratch(buffers[0].slot, sequence, np.arange(-(-start // block), first_live(end) // block))

    bias = torch.randn(rate, count // 2 * case.size, device=backend.device)
    weight = 1 + 0.3 * torch.randn(case.size, device=backend.device)
    rotation = random_rotation(backend, caches.ends.max(), case.rope_size)
    layer = Compressor(entries, tuple(buffer.slot for buffer in buffers), bias, weight, 1e-2, rotation)
    return 2 * random(backend, (caches.ends - caches.starts).sum(), count * case.size), layer, caches


def check_compress(backend, case, spans=RAGGED, has_drafts=False):
    reference = reference_for(backend)
    series, layer, caches = compress_inputs(backend, case, spans)
    batch, ours, theirs = caches.batch(), caches.copy_of_pools(), caches.pools
    reference.sparse.compress(series, layer, batch, theirs)
    backend.sparse.compress(series, layer, as_drafts(batch) if has_drafts else batch, ours)
    entries, buffers = layer.entries.slot.group, layer.buffers[0].group
    assert_same_kv(ours[entries], theirs[entries], layer.entries.kv_format, backend.dtype)
    torch.testing.assert_close(ours[buffers], theirs[buffers], atol=0, rtol=0, equal_nan=True)


def select_inputs(backend, case, spans):
    """The arguments of `select`, and each sequence's keys."""

    def numbers_like(*size):
        if case.scores == "random":
            return random(backend, *size)
        return torch.randint(-2, 3, size, device=backend.device).to(backend.dtype)

    caches = Caches(backend, case, spans)
    [entries] = caches.add_group(case.tokens_per_entry, case.kv_element and KvFormat(case.kv_element, case.size))
    keys = []
    for sequence, end in enumerate(caches.ends):
        numbers = np.arange(end // case.tokens_per_entry)
        values = numbers_like(len(numbers), case.size)
        if case.scores == "periodic":
            values[::4] = 8 * numbers_like(case.size)
        keys.append(caches.fill(entries, sequence, numbers, values, scale=None if case.scores == "random" else 0.25))
    batch = caches.batch()
    queries, weights = (numbers_like(len(batch.tokens), case.heads * size) for size in (case.size, 1))
    return (queries, weights, entries, case.top_k, batch, caches.pools), keys


def check_select(backend, case, spans=RAGGED):
    """Whole numbers must give the same choice. Others may differ only in entries that rounding could have swapped."""
    reference = reference_for(backend)
    arguments, keys = select_inputs(backend, case, spans)
    queries, weights, _, _, batch, _ = arguments
    ours, theirs = backend.sparse.select(*arguments), reference.sparse.select(*arguments)
    assert ours.dtype == torch.int32 and ours.shape == theirs.shape
    for token in (ours != theirs).any(dim=1).nonzero()[:, 0].tolist():
        our_choice, their_choice = ours[token].tolist(), theirs[token].tolist()
        assert case.scores == "random" and NO_ENTRY not in our_choice + their_choice, (token, our_choice, their_choice)
        assert our_choice == sorted(set(our_choice))
        products = queries[token].view(case.heads, -1).double() @ keys[batch.sequence_of_token[token]].double().T
        scores = (weights[token].double() @ products.relu())[: (batch.positions[token] + 1) // case.tokens_per_entry]
        disputed = scores[list(set(our_choice) ^ set(their_choice))]
        assert disputed.max() - disputed.min() < 1e-5 * scores.abs().max()
    return arguments


def random_choice(backend, case, positions):
    """What `select` could have returned. A third of the entries are chosen only if they must be."""
    chosen = np.full((len(positions), case.top_k), NO_ENTRY, np.int32)
    generator = np.random.default_rng(0)
    for row, seen in zip(chosen, (positions + 1) // case.tokens_per_entry, strict=True):
        ranks = generator.random(seen) + (np.arange(seen) % 3 == 1)
        row[: min(seen, case.top_k)] = np.sort(ranks.argsort()[: case.top_k])
    return torch.from_numpy(chosen).to(backend.device)


def attend_inputs(backend, case, spans):
    """The arguments of `attend`. Entries that no token has chosen are NaN."""
    caches = Caches(backend, case, spans)
    kv_format = case.kv_element and KvFormat(case.kv_element, case.size, case.rope_size)
    entries = window = chosen = None
    if case.window:
        first_tokens = np.maximum(caches.starts + 1 - case.window, 0)
        window = Window(*caches.add_group(1, kv_format, first_tokens), case.window)
        for sequence, (first, end) in enumerate(zip(first_tokens, caches.ends, strict=True)):
            caches.fill(window.entries, sequence, np.arange(first, end))
            if case.uses_scratch:
                blocks = np.arange(first // case.tokens_per_block, end // case.tokens_per_block, 2)
                caches.name_as_scratch(window.entries.slot, sequence, blocks)
    if case.has_entries:
        [entries] = caches.add_group(case.tokens_per_entry, kv_format)
    batch = caches.batch()
    if case.top_k:
        chosen = random_choice(backend, case, batch.positions.cpu().numpy())
    for sequence, end in enumerate(caches.ends if case.has_entries else []):
        numbers = np.arange(end // case.tokens_per_entry)
        if case.top_k:
            numbers = np.intersect1d(numbers, chosen[batch.sequence_of_token == sequence].cpu().numpy())
        caches.fill(entries, sequence, numbers)

    sinks = 3 * torch.randn(case.heads, device=backend.device) if case.has_sinks else None
    layer = SparseAttention(case.heads, case.value_size or case.size, 1.5 * case.size**-0.5, entries, window, sinks)
    return random(backend, len(batch.tokens), case.heads * case.size), layer, chosen, batch, caches.pools


def check_attend(backend, case, spans=RAGGED):
    reference = reference_for(backend)
    arguments = attend_inputs(backend, case, spans)
    assert_close(backend.sparse.attend(*arguments), reference.sparse.attend(*arguments))
    return arguments
