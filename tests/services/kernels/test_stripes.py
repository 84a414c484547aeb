"""Attention over the stripes of context ranks, on the torch and cpu backends."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support import kernel_cases, sparse_cases, stripe_cases
from support.cpu_on_tensors import CpuOnTensors
from support.stripe_cases import STRIPED_ATTENDINGS, STRIPED_SHAPES
from transom.services.kernels.torch.backend import TorchBackend


@pytest.fixture(scope="module", params=["torch", "cpu"])
def backend(request):
    return CpuOnTensors() if request.param == "cpu" else TorchBackend(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("name", STRIPED_SHAPES)
def test_merged_stripes_give_attention_over_all_keys(name):
    stripe_cases.check_striped_attention(CpuOnTensors(), *STRIPED_SHAPES[name])


@pytest.mark.parametrize("name", STRIPED_ATTENDINGS)
def test_merged_stripes_give_sparse_attention_over_all_keys(name):
    stripe_cases.check_striped_sparse_attention(CpuOnTensors(), *STRIPED_ATTENDINGS[name])


def test_the_merge_takes_ranks_without_keys_and_huge_scores(backend):
    stripe_cases.check_merge(backend)


def test_a_rank_reads_only_its_share_of_the_entries_that_all_have(backend):
    """The token sees 6 entries, so the second of two ranks reads the last 3."""
    case = sparse_cases.ATTENDINGS["all-and-window"]
    arguments = sparse_cases.attend_inputs(backend, case, [(75, 76)])
    _, stripe = stripe_cases.stripes_of(case.tokens_per_block, 2)
    queries, layer, _, batch, pools = stripe_cases.striped_sparse_inputs(arguments, stripe)
    slot = layer.entries.slot

    def is_read(entry):
        block = ((entry + 1) * case.tokens_per_entry - 1) // case.tokens_per_block
        page = batch.page_table[batch.table_offsets[slot.group, 0] + block * slot.pages_per_block + slot.column]
        spoiled = [pool.clone() for pool in pools]
        spoiled[slot.group][page] = torch.nan
        return bool(backend.sparse.attend(queries, layer, None, batch, spoiled).isnan().any())

    assert list(filter(is_read, range(6))) == [3, 4, 5]


@pytest.mark.parametrize("name", ["single-tokens", "window-within-a-stripe", "short-chunks", "small-images"])
def test_a_partial_has_the_same_bits_in_any_chunks(name):
    shape, ranks = STRIPED_SHAPES[name]
    one_thread, two_threads = CpuOnTensors(), CpuOnTensors(threads=2)
    reference = kernel_cases.reference_for(one_thread)
    layer, batch, pool = kernel_cases.paged_inputs(shape, [(0, 300)], reference)
    queries = reference.store(kernel_cases.random(reference, 300, shape.qkv_width), layer, batch, pool).contiguous()

    def chunk(rows):
        ends = None if batch.visible_ends is None else batch.visible_ends[rows]
        starts = torch.tensor([0, rows.stop - rows.start], dtype=torch.int32)
        return replace(batch, positions=batch.positions[rows], query_starts=starts, visible_ends=ends)

    cuts = [0, 1, 2, 30, 57, 140, 281, 282, 300]
    for stripe in stripe_cases.stripes_of(shape.tokens_per_block, ranks):
        own_layer, own_pool = replace(layer, stripe=stripe), stripe_cases.cut(pool, stripe, shape.page_gap)
        whole = one_thread.attend(queries, own_layer, batch, own_pool)
        chunks = map(slice, cuts, cuts[1:])
        parts = [two_threads.attend(queries[rows], own_layer, chunk(rows), own_pool) for rows in chunks]
        np.testing.assert_array_equal(torch.cat(parts).view(torch.int32), whole.view(torch.int32))
