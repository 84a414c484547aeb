"""Inputs on which a backend's recurrent kernels are compared with the torch backend's, on any device."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from transom.services.kernels.batch import flat_batch
from transom.services.kernels.recurrent import Recurrence, StateSlot
from transom.services.kernels.torch.recurrent import TorchRecurrent, matrices_in, tails_in

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 1.5e-2}
# Decodes, one of them a new sequence. Then chunks: new, of one token, shorter than the tail, and of several tiles.
RAGGED = ((9, 10), (0, 1), (0, 37), (8, 9), (0, 2), (63, 65), (150, 281))


@dataclass(frozen=True)
class Shape:
    rule: str
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    width: int = 4

    @property
    def channels(self):
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def projected_width(self):
        return self.channels + self.value_heads * (self.value_size + (2 if self.rule == "delta" else 1))


SHAPES = {
    "delta": Shape("delta", 2, 4, 24, 40),
    "mamba2": Shape("mamba2", 2, 6, 20, 80),
    "tiny-delta": Shape("delta", 1, 1, 8, 4, width=2),
    "tiny-mamba2": Shape("mamba2", 1, 2, 4, 8, width=5),
}
PUBLISHED = {
    "qwen3.5-35b": Shape("delta", 16, 32, 128, 128),
    "qwen3.5-27b": Shape("delta", 16, 48, 128, 128),
    "qwen3.5-397b": Shape("delta", 16, 64, 128, 128),
    "nemotron-3-nano": Shape("mamba2", 8, 64, 128, 64),
    "nemotron-3-super": Shape("mamba2", 8, 128, 128, 64),
    "nemotron-h-56b": Shape("mamba2", 8, 256, 256, 64),
}


def random_layer(shape, device="cpu"):
    """Its matrices and tails start in the middle of a page. Its heads decay at rates from slow to very fast."""
    heads = shape.value_heads
    is_mamba = shape.rule == "mamba2"
    last_matrix_column = (4 + heads - 1) // 3
    return Recurrence(
        rule=shape.rule,
        slot=StateSlot(1, 4, 3, last_matrix_column + 1, 3, 2),
        key_heads=shape.key_heads,
        value_heads=heads,
        key_size=shape.key_size,
        value_size=shape.value_size,
        convolution=torch.randn(shape.width, shape.channels, device=device) / shape.width**0.5,
        convolution_bias=0.3 * torch.randn(shape.channels, device=device) if is_mamba else None,
        decay_rate=-torch.logspace(-2, 1.5, heads, device=device),
        step_bias=torch.randn(heads, device=device),
        least_step=0.2 if is_mamba else 0.0,
        skip=torch.randn(heads, device=device) if is_mamba else None,
        norm_weight=1 + 0.3 * torch.randn(heads * shape.value_size, device=device),
        norm_epsilon=1e-3,
    )


def blank_blocks(layer, sequences):
    """A pool that is NaN in every dtype, and a row of scattered pages for each sequence."""
    slot = layer.slot
    columns = slot.tail_column + (slot.first_tail + layer.key_heads - 1) // slot.tails_per_page + 1
    matrices = slot.matrices_per_page * layer.key_size * layer.value_size
    tails = slot.tails_per_page * (len(layer.convolution) - 1) * layer.tail_channels
    page_bytes = (4 * max(matrices, tails) // 16 + 1) * 16
    pool = torch.full((sequences * columns, page_bytes), 0xFF, dtype=torch.uint8, device=layer.convolution.device)
    return pool, np.random.default_rng(0).permutation(len(pool)).astype(np.int32).reshape(sequences, columns)


def batch_of(spans, tables, device="cpu"):
    starts, ends = np.array(list(spans), np.int32).T
    offsets = np.zeros((2, len(tables)), np.int32)
    offsets[1] = np.arange(len(tables)) * tables.shape[1]
    tokens = np.zeros((ends - starts).sum(), np.int32)
    batch = flat_batch(tokens, starts, ends - starts, np.empty(0, np.int32), offsets, tables.flatten())
    return batch.converted(lambda array: torch.from_numpy(array).to(device))


def state_of(pool, table, layer, dtype):
    """Views of one sequence's matrices, and of its tails."""
    table = torch.from_numpy(table)
    return matrices_in(pool, table, layer), tails_in(pool, table, layer, dtype)


def scan_inputs(shape, spans, dtype, device="cpu"):
    """The arguments of `scan`, and each sequence's pages. Only states that the batch may read are not NaN."""
    torch.manual_seed(0)
    layer = random_layer(shape, device)
    pool, tables = blank_blocks(layer, len(spans))
    for table, (start, _) in zip(tables, spans, strict=True):
        if start:
            matrices, tails = state_of(pool, table, layer, dtype)
            for part in (*matrices, *tails):
                part.normal_()
    batch = batch_of(spans, tables, device)
    projected = 2 * torch.randn(len(batch.tokens), shape.projected_width, device=device)
    return (projected.to(dtype), layer, batch, pool), tables


def with_a_repeated_token(projected, layer):
    """Equal keys that are written in full and hardly decay: the worst case for the delta rule's chunked form."""
    repeated = projected[:1].repeat(len(projected), 1)
    repeated[:, -layer.value_heads :] = 3
    return repeated, replace(layer, decay_rate=torch.full_like(layer.decay_rate, -1e-4))


def with_sudden_decays(projected, layer):
    """Most tokens keep the state, and some wipe it out, by far more than float32 can say."""
    first = projected.shape[1] - layer.value_heads * (2 if layer.rule == "delta" else 1)
    sudden = projected.clone()
    sudden[:, first : first + layer.value_heads] = -13
    sudden[3::29, first : first + layer.value_heads] = 2
    return sudden, replace(layer, decay_rate=torch.full_like(layer.decay_rate, -5000), least_step=0.0)


def assert_close(actual, expected, dtype):
    """Compare whole tokens or matrices. Among millions of single elements, a few would be outliers by chance."""
    errors = (actual.float() - expected.float()).flatten(1).norm(dim=1)
    sizes = expected.float().flatten(1).norm(dim=1)
    worst = (errors / (sizes + sizes.mean())).max().item()
    assert worst < TOLERANCES[dtype], f"a relative error is {worst}"


def check_scan(scan, shape, dtype, spans=RAGGED, device="cpu", alter=None):
    """Compare the output and the states. Every other byte of the pool must stay as it is."""
    (projected, layer, batch, pool), tables = scan_inputs(shape, spans, dtype, device)
    if alter:
        projected, layer = alter(projected, layer)
    own_pool = pool.clone()
    expected = TorchRecurrent(dtype).scan(projected, layer, batch, pool)
    assert_close(scan(projected, layer, batch, own_pool), expected, dtype)
    for table in tables:
        ours, theirs = (state_of(each, table, layer, dtype)[0] for each in (own_pool, pool))
        assert_close(torch.stack(ours), torch.stack(theirs), dtype)
        for matrix in (*ours, *theirs):
            matrix.zero_()
    assert own_pool.equal(pool)


def check_padding(scan, shape, dtype, device="cpu"):
    """Two rows that repeat the second of three sequences get its output, and change nothing."""
    spans = [(4, 5), (2, 3), (7, 8)]
    (projected, layer, batch, pool), tables = scan_inputs(shape, spans, dtype, device)
    sources = [0, 1, 2, 1, 1]
    padded = batch_of([spans[source] for source in sources], tables[sources], device)
    padded.table_offsets[layer.slot.group, 3:] = ~1
    padded_pool = pool.clone()
    expected = scan(projected, layer, batch, pool)
    assert scan(projected[sources], layer, padded, padded_pool).equal(expected[sources])
    assert padded_pool.equal(pool)
