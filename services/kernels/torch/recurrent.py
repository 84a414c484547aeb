"""Recurrent layers, one token at a time: the reference for the other backends."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from transom.services.kernels.batch import Batch
from transom.services.kernels.recurrent import L2NORM_EPSILON, DraftRuns, DraftUpdates, Recurrence


class _Updates(NamedTuple):
    """For each token, the rows of a DraftUpdates in one layer."""

    inputs: Tensor
    keys: Tensor
    updates: Tensor
    decays: Tensor


class TorchRecurrent:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def scan(self, projected: Tensor, layer: Recurrence[Tensor], batch: Batch[Tensor], pool: Tensor) -> Tensor:
        output = projected.new_empty(len(projected), layer.value_heads * layer.value_size)
        positions = batch.positions.tolist()
        offsets = batch.table_offsets[layer.slot.group].tolist()
        depths = [0] * len(offsets) if batch.draft_depths is None else batch.draft_depths.tolist()
        for offset, depth, (start, end) in zip(offsets, depths, pairwise(batch.query_starts.tolist()), strict=True):
            if offset < 0:
                output[start] = output[~offset]
                continue
            if depth == 0:
                table = batch.page_table[offset:]
                matrices = matrices_in(pool, table, layer)
                tails = tails_in(pool, table, layer, self._dtype)
            elif depth == 1:
                matrices = [matrix.clone() for matrix in matrices]
                tails = [tail.clone() for tail in tails]
            if positions[start] == 0:
                for part in (*matrices, *tails):
                    part.zero_()
            output[start:end], updates = _scan_sequence(projected[start:end], layer, matrices, tails)
            if depth:
                _note_draft(updates, layer, start)
        return output

    def keep_drafts(
        self, drafts: DraftUpdates[Tensor], runs: DraftRuns[Tensor], last_rows: Tensor, pool: Tensor
    ) -> None:
        for table, first_row, last_row in zip(runs.pages, runs.first_rows.tolist(), last_rows.tolist(), strict=False):
            for row in range(first_row + 1, last_row + 1):
                self._keep_draft(drafts, row, table, pool)

    def _keep_draft(self, drafts: DraftUpdates[Tensor], row: int, table: Tensor, pool: Tensor) -> None:
        slot = drafts.slot
        updates = drafts.updates[row]
        keys = drafts.keys[row].repeat_interleave(len(updates) // len(drafts.keys[row]), dim=0)
        for number, (decay, key, update) in enumerate(zip(drafts.decays[row], keys, updates, strict=True)):
            matrix = _item(pool, table, number, slot.matrices_per_page, (len(key), len(update)), torch.float32)
            matrix.copy_(decay * matrix + key.outer(update))
        for number, inputs in enumerate(drafts.inputs[row]):
            shape = (drafts.tail_tokens, len(inputs))
            tail = _item(pool, table[slot.tail_column :], number, slot.tails_per_page, shape, self._dtype)
            tail.copy_(torch.cat([tail, inputs[None]])[1:])


def _note_draft(draft: _Updates, layer: Recurrence[Tensor], row: int) -> None:
    drafts, slot = layer.drafts, layer.slot
    assert drafts is not None
    tails = slice(slot.first_tail, slot.first_tail + layer.key_heads)
    matrices = slice(slot.first_matrix, slot.first_matrix + layer.value_heads)
    drafts.inputs[row, tails] = draft.inputs[0]
    drafts.keys[row, tails] = draft.keys[0]
    drafts.updates[row, matrices] = draft.updates[0]
    drafts.decays[row, matrices] = draft.decays[0]


def matrices_in(pool: Tensor, table: Tensor, layer: Recurrence[Tensor]) -> list[Tensor]:
    """A view of each value head's matrix in the block whose pages `table` starts with."""
    slot = layer.slot
    numbers = range(slot.first_matrix, slot.first_matrix + layer.value_heads)
    shape = (layer.key_size, layer.value_size)
    return [_item(pool, table, number, slot.matrices_per_page, shape, torch.float32) for number in numbers]


def tails_in(pool: Tensor, table: Tensor, layer: Recurrence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The same for each key head's tail."""
    slot = layer.slot
    numbers = range(slot.first_tail, slot.first_tail + layer.key_heads)
    shape = (len(layer.convolution) - 1, layer.tail_channels)
    return [_item(pool, table[slot.tail_column :], number, slot.tails_per_page, shape, dtype) for number in numbers]


def _item(
    pool: Tensor, table: Tensor, number: int, items_per_page: int, shape: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    column, place = divmod(number, items_per_page)
    elements = shape[0] * shape[1]
    page = pool[int(table[column])].view(dtype)
    return page[place * elements : (place + 1) * elements].view(shape)


def _scan_sequence(
    projected: Tensor, layer: Recurrence[Tensor], matrices: list[Tensor], tails: list[Tensor]
) -> tuple[Tensor, _Updates]:
    """Returns the tokens' output, and what they did to the state."""
    channels = layer.convolution.shape[1]
    gates_start = channels + layer.value_heads * layer.value_size
    inputs, z, a, b = projected.float().tensor_split([channels, gates_start, gates_start + layer.value_heads], dim=1)
    q, k, v = _convolve(inputs, layer, tails)
    steps = functional.softplus(a + layer.step_bias)
    gates = functional.silu(z)
    state = torch.stack(matrices)
    if layer.rule == "delta":
        q = _l2norm(q) * layer.key_size**-0.5
        k = _l2norm(k)
        decays = (steps * layer.decay_rate).exp()
        y, updates = _delta_rule(state, q, k, v, decays, b.sigmoid())
        output = _normalized(y, layer.value_heads, layer) * gates
    else:
        steps = steps.clamp(min=layer.least_step)
        decays = (steps * layer.decay_rate).exp()
        updates = steps[:, :, None] * v
        y = _mamba2(state, q, k, v, decays, updates, layer.skip)
        output = _normalized(y * gates, layer.key_heads, layer)
    for matrix, advanced in zip(matrices, state, strict=True):
        matrix.copy_(advanced)
    return output, _Updates(inputs[:, _channels_of_tails(layer)], k[:, :: layer.heads_per_key], updates, decays)


def _channels_of_tails(layer: Recurrence[Tensor]) -> Tensor:
    """(key heads, a tail's channels): where those are in a projected row."""
    key_channels = layer.key_heads * layer.key_size
    channels = torch.arange(layer.convolution.shape[1], device=layer.convolution.device)
    parts = channels.tensor_split([key_channels, 2 * key_channels])
    return torch.cat([part.view(layer.key_heads, -1) for part in parts], dim=1)


def _convolve(inputs: Tensor, layer: Recurrence[Tensor], tails: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Advance the tails, and return q, k and v, each (tokens, value heads, its size)."""
    tokens, channels = inputs.shape
    key_channels = layer.key_heads * layer.key_size
    starts = [key_channels, 2 * key_channels]

    history = torch.cat([tails[0].new_empty(len(tails[0]), channels), inputs.to(tails[0].dtype)])
    for tail, own in zip(tails, _channels_of_tails(layer), strict=True):
        history[: len(tail), own] = tail
        tail.copy_(history[tokens:, own])

    windows = history.float().unfold(0, len(layer.convolution), 1)
    convolved = (windows * layer.convolution.T).sum(dim=-1)
    if layer.convolution_bias is not None:
        convolved += layer.convolution_bias
    q, k, v = functional.silu(convolved).tensor_split(starts, dim=1)
    q, k = (torch.unflatten(x, 1, (layer.key_heads, -1)).repeat_interleave(layer.heads_per_key, dim=1) for x in (q, k))
    return q, k, torch.unflatten(v, 1, (layer.value_heads, -1))


def _delta_rule(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decays: Tensor, betas: Tensor) -> tuple[Tensor, Tensor]:
    """Returns y, and each token's update."""
    y = torch.empty_like(v)
    updates = torch.empty_like(v)
    for token in range(len(v)):
        state *= decays[token, :, None, None]
        updates[token] = betas[token, :, None] * (v[token] - _read(state, k[token]))
        state += k[token, :, :, None] * updates[token, :, None, :]
        y[token] = _read(state, q[token])
    return y.flatten(1), updates


def _mamba2(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decays: Tensor, updates: Tensor, skip: Tensor | None
) -> Tensor:
    y = torch.empty_like(v)
    for token in range(len(v)):
        state *= decays[token, :, None, None]
        state += k[token, :, :, None] * updates[token, :, None, :]
        y[token] = _read(state, q[token])
    if skip is not None:
        y += skip[:, None] * v
    return y.flatten(1)


def _read(state: Tensor, keys: Tensor) -> Tensor:
    """Multiply each head's key by its matrix."""
    return (keys[:, None, :] @ state).squeeze(1)


def _l2norm(x: Tensor) -> Tensor:
    return x * (x.square().sum(dim=-1, keepdim=True) + L2NORM_EPSILON).rsqrt()


def _normalized(y: Tensor, heads: int, layer: Recurrence[Tensor]) -> Tensor:
    by_head = torch.unflatten(y, 1, (heads, -1))
    return functional.rms_norm(by_head, by_head.shape[-1:], None, layer.norm_epsilon).flatten(1) * layer.norm_weight
