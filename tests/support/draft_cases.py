"""Batches with drafts, on which a backend's kernels must give what they give one token at a time."""

from dataclasses import replace

import numpy as np
import torch

from support import recurrent_cases
from transom.services.kernels.recurrent import DraftRuns, DraftUpdates, StateSlot

LAYERS = 2
# For each stream: its position, its drafts, and how many of those are accepted. The longest pass a whole tail.
STREAMS = ((9, 2, 0), (4, 0, 0), (0, 3, 1), (20, 6, 5), (7, 2, 2))
FEW_STREAMS = ((9, 1, 0), (0, 3, 2))


def as_drafts(batch):
    """Make every token of a batch of tensors a decode, and all but each sequence's first a draft."""
    sequences = batch.sequence_of_token.long()
    starts = torch.arange(len(sequences) + 1, dtype=torch.int32, device=sequences.device)
    return replace(
        batch,
        sequence_of_token=starts[:-1],
        query_starts=starts,
        table_offsets=batch.table_offsets[:, sequences].contiguous(),
        decodes=len(sequences),
        prefill_spans=(),
        draft_depths=starts[:-1] - batch.query_starts[sequences],
    )


def drafting_layers(shape, rows, dtype, device="cpu"):
    """The layers of one group, with room for the drafts in `rows` rows. `dtype` is the activations'."""
    tails, matrices = LAYERS * shape.key_heads, LAYERS * shape.value_heads
    slot = StateSlot(1, 0, 3, -(-matrices // 3), 0, 2)
    layers = [recurrent_cases.random_layer(shape, device) for _ in range(LAYERS)]

    def blank(*size, dtype=torch.float32):
        return torch.full((rows, *size), torch.nan, dtype=dtype, device=device)

    inputs = blank(tails, layers[0].tail_channels, dtype=dtype)
    keys, updates = blank(tails, shape.key_size), blank(matrices, shape.value_size)
    drafts = DraftUpdates(slot, shape.width - 1, inputs, keys, updates, blank(matrices))
    slots = [slot._replace(first_matrix=i * shape.value_heads, first_tail=i * shape.key_heads) for i in range(LAYERS)]
    return [replace(layer, slot=slot, drafts=drafts) for layer, slot in zip(layers, slots, strict=True)]


def check_recurrent_drafts(kernels, shape, dtype, streams=STREAMS, device="cpu", is_cpu_backend=False):
    """The cpu backend must give the same bits, and has a chunk after its drafts. The others have a row of padding."""
    torch.manual_seed(0)
    spans = [(start + depth, start + depth + 1) for start, drafts, _ in streams for depth in range(1 + drafts)]
    owners = [number for number, (_, drafts, _) in enumerate(streams) for _ in range(1 + drafts)]
    depths = [start - streams[owner][0] for (start, _), owner in zip(spans, owners, strict=True)]
    activations = torch.float32 if is_cpu_backend else dtype
    layers = drafting_layers(shape, len(spans) + 1, activations, device)
    pool, tables = recurrent_cases.blank_blocks(layers[-1], len(streams) + 1)
    for table, (start, _, _) in zip(tables, streams, strict=False):
        for layer in layers if start else []:
            for parts in recurrent_cases.state_of(pool, table, layer, dtype):
                for part in parts:
                    part.normal_()

    extra_span, extra_owner = ((0, 2), len(streams)) if is_cpu_backend else (spans[0], 0)
    batch = recurrent_cases.batch_of([*spans, extra_span], tables[[*owners, extra_owner]], device)
    batch = replace(batch, draft_depths=torch.tensor([*depths, 0], dtype=torch.int32, device=device))
    projected = (2 * torch.randn(LAYERS, len(batch.tokens), shape.projected_width, device=device)).to(activations)
    if not is_cpu_backend:
        batch.table_offsets[1, -1] = ~0
        projected[:, -1] = projected[:, 0]

    stepped, accepted = pool.clone(), pool.clone()
    outputs = [kernels.scan(rows, layer, batch, pool) for rows, layer in zip(projected, layers, strict=True)]
    first_rows = np.flatnonzero(np.array(depths) == 0).astype(np.int32)
    last_rows = first_rows + np.array([kept for _, _, kept in streams], np.int32)
    runs = DraftRuns(first_rows, tables[:-1]).converted(lambda array: torch.from_numpy(array).to(device))
    kernels.keep_drafts(layers[0].drafts, runs, torch.from_numpy(last_rows).to(device), pool)

    def assert_same(actual, expected):
        recurrent_cases.assert_close(actual, expected, dtype)
        assert actual.equal(expected) or not is_cpu_backend

    for row, (span, owner) in enumerate(zip(spans, owners, strict=True)):
        single = recurrent_cases.batch_of([span], tables[[owner]], device)
        for rows, layer, output in zip(projected, layers, outputs, strict=True):
            expected = kernels.scan(rows[row : row + 1], replace(layer, drafts=None), single, stepped)
            assert_same(output[row : row + 1], expected)
        if row == last_rows[owner]:
            accepted[tables[owner]] = stepped[tables[owner]]
    assert is_cpu_backend or all(output[-1].equal(output[0]) for output in outputs)

    for table in tables[:-1]:
        for layer in layers:
            ours, theirs = (recurrent_cases.state_of(each, table, layer, dtype)[0] for each in (pool, accepted))
            assert_same(torch.stack(ours), torch.stack(theirs))
            for matrix in (*ours, *theirs):
                matrix.zero_()
    # This compares the tails, and shows that nothing else was written.
    assert pool[tables[:-1].flatten()].equal(accepted[tables[:-1].flatten()])
