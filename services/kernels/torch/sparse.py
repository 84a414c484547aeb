"""The reference for sparse and compressed attention, which takes one sequence at a time."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from transom.services.kernels.batch import Batch
from transom.services.kernels.quantization import kv_rows
from transom.services.kernels.sparse import NO_ENTRY, Compressor, Entries, SparseAttention
from transom.services.kernels.stripes import Stripe
from transom.services.kernels.torch.stripes import is_in_stripe, softmax_and_log_sum

QUERIES_AT_ONCE = 64  # bounds the scores, and the rows that are gathered for each query


class _Run(NamedTuple):
    """Some consecutive tokens of one sequence."""

    sequence: int
    rows: slice
    positions: Tensor


def rotate(x: Tensor, head_size: int, rotation: Tensor, batch: Batch[Tensor]) -> None:
    heads = x.view(len(x), -1, head_size)
    heads.copy_(_rotated(heads.float(), rotation[batch.positions, None]))


def unrotate(x: Tensor, head_size: int, rotation: Tensor, batch: Batch[Tensor]) -> None:
    cos, sin = rotation[batch.positions, None].chunk(2, dim=-1)
    rotary = x.view(len(x), -1, head_size)[..., -rotation.shape[1] :]
    first, second = rotary.float().chunk(2, dim=-1)
    rotary.copy_(torch.stack([first * cos + second * sin, second * cos - first * sin], dim=-1).flatten(-2))


def compress(series: Tensor, layer: Compressor[Tensor], batch: Batch[Tensor], pools: Sequence[Tensor]) -> None:
    entries = layer.entries
    rate = entries.tokens_per_entry
    buffers = [entries._replace(slot=slot, tokens_per_entry=1, kv_format=None) for slot in layer.buffers]
    rounded = series.to(pools[layer.buffers[0].group].dtype).view(len(series), len(buffers), entries.size)

    for run in _runs(batch, len(series)):
        start = int(run.positions[0])
        finished = torch.arange(start // rate, (start + len(run.positions)) // rate, device=series.device)
        if len(finished):
            first_token = max(0, start // rate - layer.overlaps) * rate
            earlier = torch.arange(first_token, start, device=series.device)
            kept = torch.stack([_read(buffer, earlier, run.sequence, batch, pools) for buffer in buffers], dim=1)
            tokens = torch.cat([kept, rounded[run.rows].float()])
            _write(_pooled(tokens, first_token, finished, layer), entries, finished, run.sequence, batch, pools)
        for index, buffer in enumerate(buffers):
            _write(rounded[run.rows, index], buffer, run.positions, run.sequence, batch, pools)


def select(
    queries: Tensor, weights: Tensor, keys: Entries, top_k: int, batch: Batch[Tensor], pools: Sequence[Tensor]
) -> Tensor:
    chosen = torch.full((len(queries), top_k), NO_ENTRY, dtype=torch.int32, device=queries.device)
    heads = queries.view(len(queries), -1, keys.size)
    for run in _runs(batch, QUERIES_AT_ONCE):
        seen = (run.positions[:, None] + 1) // keys.tokens_per_entry
        numbers = torch.arange(int(seen[-1]), device=queries.device)
        products = heads[run.rows].float() @ _read(keys, numbers, run.sequence, batch, pools).T
        scores = (products.relu() * weights[run.rows, :, None].float()).sum(dim=1)
        scores = scores.masked_fill(numbers >= seen, -torch.inf)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k].sort().values
        chosen[run.rows, : best.shape[1]] = best.masked_fill(best >= seen, NO_ENTRY)
    return chosen


def attend(
    queries: Tensor,
    layer: SparseAttention[Tensor],
    chosen: Tensor | None,
    batch: Batch[Tensor],
    pools: Sequence[Tensor],
) -> Tensor:
    if layer.stripe is None:
        output = queries.new_empty(len(queries), layer.query_heads * layer.value_size)
    else:
        output = queries.new_empty(len(queries), layer.query_heads, layer.value_size + 1, dtype=torch.float32)
    heads = queries.view(len(queries), layer.query_heads, -1)
    for run in _runs(batch, QUERIES_AT_ONCE):
        seen = list(_seen(layer, chosen, run))
        if layer.stripe is not None:
            seen = [_own_share(entries, numbers, layer.stripe) for entries, numbers in seen]
        parts = [_visible_rows(entries, numbers, run, batch, pools) for entries, numbers in seen]
        rows = torch.cat([rows for rows, _ in parts])
        is_visible = torch.cat([is_visible for _, is_visible in parts], dim=1)
        scores = (heads[run.rows].float() @ rows.T * layer.scale).masked_fill(~is_visible[:, None], -torch.inf)
        if layer.stripe is not None:
            weights, log_sums = softmax_and_log_sum(scores)
            output[run.rows] = torch.cat([weights @ rows[:, : layer.value_size], log_sums], dim=-1)
            continue
        if layer.sinks is not None:
            scores = torch.cat([scores, layer.sinks[:, None].expand(len(scores), -1, 1)], dim=-1)
        weights = scores.softmax(dim=-1)[..., : len(rows)]
        output[run.rows] = (weights @ rows[:, : layer.value_size]).flatten(1)
    return output


def _runs(batch: Batch[Tensor], most_tokens: int) -> Iterator[_Run]:
    for sequence, (first, last) in enumerate(pairwise(batch.query_starts.tolist())):
        for start in range(first, last, most_tokens):
            rows = slice(start, min(last, start + most_tokens))
            yield _Run(sequence, rows, batch.positions[rows].long())


def _pooled(tokens: Tensor, first_token: int, numbers: Tensor, layer: Compressor[Tensor]) -> Tensor:
    """Make the entries with these numbers. `tokens` is (token, series, element), from `first_token` on."""
    rate = layer.entries.tokens_per_entry
    own = numbers[:, None] * rate + torch.arange(rate, device=tokens.device) - first_token
    bias = layer.position_bias.view(rate, -1, layer.entries.size)
    all_values, all_gates = tokens.chunk(2, dim=1)
    values = all_values[own, -1]
    gates = all_gates[own, -1] + bias[:, -1]
    if layer.overlaps:
        previous = (own - rate).clamp(min=0)
        previous_gates = (all_gates[previous, 0] + bias[:, 0]).masked_fill(numbers[:, None, None] == 0, -torch.inf)
        values = torch.cat([all_values[previous, 0], values], dim=1)
        gates = torch.cat([previous_gates, gates], dim=1)
    mean = (values * gates.softmax(dim=1)).sum(dim=1)
    normalized = functional.rms_norm(mean, mean.shape[-1:], layer.norm_weight, layer.norm_epsilon)
    return _rotated(normalized, layer.rotation[numbers * rate])


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    before, first, second = x.tensor_split([-2 * cos.shape[-1], -cos.shape[-1]], dim=-1)
    return torch.cat([before, first * cos - second * sin, second * cos + first * sin], dim=-1)


def _seen(layer: SparseAttention[Tensor], chosen: Tensor | None, run: _Run) -> Iterator[tuple[Entries, Tensor]]:
    """For each cache, the numbers of the entries that each query sees there, among which negative ones are none."""
    positions = run.positions[:, None]
    if layer.window is not None:
        distances = torch.arange(min(layer.window.tokens, int(positions[-1]) + 1), device=positions.device)
        yield layer.window.entries, positions - distances
    if layer.entries is None:
        return
    if chosen is not None:
        yield layer.entries, chosen[run.rows].long()
        return
    seen = (positions + 1) // layer.entries.tokens_per_entry
    numbers = torch.arange(int(seen[-1]), device=positions.device)
    yield layer.entries, numbers.where(numbers < seen, NO_ENTRY)


def _own_share(entries: Entries, numbers: Tensor, stripe: Stripe) -> tuple[Entries, Tensor]:
    """Leave of what `_seen` gives only a context rank's share. A cut cache becomes one of shorter blocks."""
    if entries.is_cut:
        is_own = (numbers >= 0) & is_in_stripe(numbers, stripe)
        keys = numbers // stripe.tokens_per_block * stripe.tokens + numbers % stripe.tokens
        return entries._replace(tokens_per_block=stripe.tokens), keys.where(is_own, NO_ENTRY)
    counts = (numbers >= 0).sum(dim=1, keepdim=True)
    places = torch.arange(numbers.shape[1], device=numbers.device)
    is_own = (places >= counts * stripe.rank // stripe.ranks) & (places < counts * (stripe.rank + 1) // stripe.ranks)
    return entries, numbers.where(is_own, NO_ENTRY)


def _visible_rows(
    entries: Entries, numbers: Tensor, run: _Run, batch: Batch[Tensor], pools: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Read the entries that some query sees, once each. Also return which of them each query sees."""
    queries, columns = torch.nonzero(numbers >= 0, as_tuple=True)
    needed, places = torch.unique(numbers[queries, columns], return_inverse=True)
    is_visible = torch.zeros(len(numbers), len(needed), dtype=torch.bool, device=numbers.device)
    is_visible[queries, places] = True
    return _read(entries, needed, run.sequence, batch, pools), is_visible


def _read(entries: Entries, numbers: Tensor, sequence: int, batch: Batch[Tensor], pools: Sequence[Tensor]) -> Tensor:
    pool = pools[entries.slot.group]
    pages, layers, rows, _ = _locate(entries, numbers, sequence, batch, pool)
    stored = pool[pages, 0, layers, 0, rows]
    return stored.float() if entries.kv_format is None else kv_rows.decode(stored, entries.kv_format)


def _write(
    values: Tensor, entries: Entries, numbers: Tensor, sequence: int, batch: Batch[Tensor], pools: Sequence[Tensor]
) -> None:
    """Write all but what would go to scratch."""
    pool = pools[entries.slot.group]
    pages, layers, rows, is_kept = _locate(entries, numbers, sequence, batch, pool)
    stored = values.to(pool.dtype) if entries.kv_format is None else kv_rows.encode(values, entries.kv_format, None)
    pool[pages[is_kept], 0, layers[is_kept], 0, rows[is_kept]] = stored[is_kept]


def _locate(
    entries: Entries, numbers: Tensor, sequence: int, batch: Batch[Tensor], pool: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Find each entry's page, its layer and row there, and whether that is a real page rather than scratch."""
    slot = entries.slot
    layers_in_page = pool.shape[2]
    last_tokens = (numbers + 1) * entries.tokens_per_entry - 1
    blocks = last_tokens // entries.tokens_per_block
    pages = batch.page_table[batch.table_offsets[slot.group, sequence] + blocks * slot.pages_per_block + slot.column]
    places = torch.where(pages < 0, ~pages, pages * layers_in_page + slot.layer)
    rows = last_tokens % entries.tokens_per_block // entries.tokens_per_entry
    return places // layers_in_page, places % layers_in_page, rows, pages >= 0
