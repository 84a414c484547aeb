"""The cpu backend's sparse kernels: against the torch backend's, and for the same bits however the work is cut."""

import tracemalloc
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from support import sparse_cases as cases
from support.cpu_on_tensors import CpuOnTensors, on_arrays
from support.kernel_cases import LATENT_VARIANTS, check_store, reference_for
from transom.services.kernels.cpu.backend import CpuBackend
from transom.services.kernels.cpu.cores import FixedCores
from transom.services.kernels.sparse import SparseAttention

CUTS = [0, 1, 2, 3, 30, 57, 140, 141, 143, 281, 282, 300]
WHOLE = [(0, CUTS[-1])]
HALF_TYPES = [pytest.param(dtype, marks=pytest.mark.wide, id=str(dtype)) for dtype in (torch.bfloat16, torch.float16)]


def each_of(named_cases, published):
    """8-bit rows take another compilation, and real shapes take long in the reference."""
    return [
        pytest.param(case, id=name, marks=[pytest.mark.wide] if case.kv_element or name in published else [])
        for name, case in (named_cases | published).items()
    ]


def seeded(threads=1):
    torch.manual_seed(0)
    return CpuOnTensors(threads)


def steps_of(batch):
    """Cut the batch of a single sequence at CUTS. Yields each step's rows, and its batch."""
    for start, end in pairwise(CUTS):
        rows = slice(start, end)
        own = {"positions": batch.positions[rows], "sequence_of_token": batch.sequence_of_token[rows]}
        yield rows, replace(batch, query_starts=torch.tensor([0, end - start], dtype=torch.int32), **own)


@pytest.mark.parametrize("shape", each_of(LATENT_VARIANTS, {}))
def test_windows_and_indexer_keys_are_stored_as_torch_stores_them(shape):
    check_store(CpuOnTensors(threads=2), shape)


def test_rotations_match_torch():
    cases.check_rotations(CpuOnTensors(threads=2))
    cases.check_rotations(CpuOnTensors(), heads=1, head_size=64, rope_size=64)


@pytest.mark.parametrize("case", each_of(cases.COMPRESSIONS, cases.PUBLISHED_COMPRESSIONS))
def test_compression_matches_torch(case):
    cases.check_compress(CpuOnTensors(threads=2), case)


def test_a_draft_reads_the_rows_before_it_from_the_step():
    """Another thread may not have kept them yet. Here their blocks are scratch, so that they never are."""
    cases.check_compress(CpuOnTensors(threads=2), cases.COMPRESSIONS["overlap"], [(6, 29)], has_drafts=True)


@pytest.mark.parametrize("case", each_of(cases.SELECTIONS, cases.PUBLISHED_SELECTIONS))
def test_selection_matches_torch(case):
    cases.check_select(CpuOnTensors(threads=2), case, cases.RAGGED + cases.LOPSIDED)


@pytest.mark.parametrize("case", each_of(cases.ATTENDINGS, cases.PUBLISHED_ATTENDINGS))
def test_attention_matches_torch(case):
    for spans in (cases.FEW if case.size > 100 else cases.RAGGED, [(2999, 3000)]):
        cases.check_attend(CpuOnTensors(threads=3), case, spans)


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, id="float32"), *HALF_TYPES])
def test_entries_have_the_same_bits_from_the_step_as_from_the_buffers(dtype):
    for name in ("rate-3-in-blocks-of-4", "longer-than-a-tile"):
        series, layer, caches = cases.compress_inputs(seeded(), cases.COMPRESSIONS[name], WHOLE)
        batch = caches.batch()
        expected, whole, in_steps = ([pool.to(dtype, copy=True) for pool in caches.pools] for _ in range(3))
        backend = CpuOnTensors(threads=2)
        reference_for(backend).sparse.compress(series, layer, batch, expected)
        CpuOnTensors().sparse.compress(series, layer, batch, whole)
        for rows, step in steps_of(batch):
            backend.sparse.compress(series[rows], layer, step, in_steps)
        torch.testing.assert_close(whole, expected, equal_nan=True)
        torch.testing.assert_close(in_steps, whole, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_pools_of_16_bits_are_read_as_their_float32_twins(dtype):
    backend = seeded()
    *selecting, key_pools = cases.select_inputs(backend, cases.SELECTIONS["every-token"], cases.FEW)[0]
    *attending, pools = cases.attend_inputs(backend, cases.ATTENDINGS["chosen-and-window"], cases.FEW)
    for run, arguments, own in (
        (backend.sparse.select, selecting, key_pools),
        (backend.sparse.attend, attending, pools),
    ):
        narrow = [pool.to(dtype) for pool in own]
        assert run(*arguments, narrow).equal(run(*arguments, [pool.float() for pool in narrow]))


@pytest.mark.parametrize("name", ["many-chosen", "chosen-and-window", "wide-window"])
def test_attention_has_the_same_bits_in_any_chunks_threads_and_blocks(name):
    case = cases.ATTENDINGS[name]
    whole = CpuOnTensors().sparse.attend(*cases.attend_inputs(seeded(), case, WHOLE))
    backend = seeded(threads=3)
    queries, layer, chosen, batch, pools = cases.attend_inputs(backend, replace(case, tokens_per_block=5), WHOLE)
    for rows, step in steps_of(batch):
        own_choice = None if chosen is None else chosen[rows]
        assert backend.sparse.attend(queries[rows], layer, own_choice, step, pools).equal(whole[rows])


def test_near_ties_fall_the_same_way_in_any_chunks_and_threads():
    """The keys differ only in their last bits, so the order of any sum would show in the choice."""
    backend = seeded(threads=3)
    case = cases.Selection(size=40, heads=13, top_k=20)
    (queries, weights, keys, top_k, batch, pools), _ = cases.select_inputs(backend, case, WHOLE)
    pool = pools[keys.slot.group]
    pool.copy_(torch.randn(case.size) * (1 + 1e-7 * pool))
    whole = CpuOnTensors().sparse.select(queries, weights, keys, top_k, batch, pools)
    assert whole[-1].tolist() != list(range(top_k))
    for rows, step in steps_of(batch):
        assert backend.sparse.select(queries[rows], weights[rows], keys, top_k, step, pools).equal(whole[rows])


@pytest.mark.parametrize("spoiler", [torch.nan, -torch.nan, torch.inf, -torch.inf], ids=["nan", "-nan", "inf", "-inf"])
def test_scores_that_are_not_finite_are_ranked_as_torch_ranks_them(spoiler):
    backend = seeded()
    arguments, _ = cases.select_inputs(backend, cases.SELECTIONS["ties"], cases.LOPSIDED)
    queries, weights, keys, _, _, pools = arguments
    pools[keys.slot.group][::5, ..., 3, 0] = spoiler
    queries[2, 0] = weights[3, 0] = spoiler
    assert backend.sparse.select(*arguments).equal(reference_for(backend).sparse.select(*arguments))


def test_a_decode_reads_the_chosen_latents_and_no_others():
    backend = seeded(threads=2)
    case = cases.ATTENDINGS["many-chosen"]
    *_, pools = arguments = cases.attend_inputs(backend, case, [(3999, 4000)])
    is_number = ~pools[1][..., 0].isnan()
    assert is_number.sum() == case.top_k
    assert backend.sparse.attend(*arguments).isfinite().all()
    pools[1][*is_number.nonzero()[-1]] = torch.nan
    assert backend.sparse.attend(*arguments).isnan().all()


def test_the_scores_of_a_long_chunk_are_not_all_held_at_once():
    backend = seeded()
    case = cases.Selection(size=4, heads=1, top_k=2, tokens_per_block=64)
    cases.check_select(backend, case, cases.FEW)  # so that the compiler's memory is not counted
    tokens, context = 1000, 8000
    arguments, _ = cases.select_inputs(backend, case, [(context - tokens, context)])
    tracemalloc.start()
    try:
        backend.sparse.select(*arguments)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 4 * context < peak_bytes < 4 * context * tokens / 10


def test_replays_follow_a_context_past_top_k_and_past_the_room_for_scores():
    case = cases.Selection(size=16, heads=2, top_k=1010)
    (queries, weights, keys, top_k, whole, pools), _ = cases.select_inputs(seeded(), case, [(1000, 1060)] * 2)
    queries, weights, whole, pools = on_arrays([queries, weights, whole, pools])
    backend = CpuBackend(torch.float32, FixedCores(2))
    launched = []

    def layers(x, head_weights, batch, pools):
        launched.append(batch)
        chosen = backend.sparse.select(x, head_weights, keys, top_k, batch, pools)
        return backend.sparse.attend(x, SparseAttention(case.heads, case.size, 0.25, keys), chosen, batch, pools)

    replayed = backend.replaying(layers)
    streams = np.arange(2, dtype=np.int32)
    for step in range(60):
        rows = streams * 60 + step
        own = {"positions": whole.positions[rows], "sequence_of_token": streams, "output_rows": streams}
        batch = replace(whole, decodes=2, query_starts=np.arange(3, dtype=np.int32), **own)
        ours = replayed(queries[rows], weights[rows], batch, pools)
        np.testing.assert_array_equal(ours, layers(queries[rows], weights[rows], batch, pools))
    assert len(launched) == 2 + 60
