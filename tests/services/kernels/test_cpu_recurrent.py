"""The cpu backend's recurrent kernel."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from support import draft_cases
from support import recurrent_cases as cases
from transom.services.engine.speculation.config import MOST_DRAFTS
from transom.services.kernels.cpu.cores import FixedCores
from transom.services.kernels.cpu.recurrent import CpuRecurrent
from transom.services.kernels.cpu.recurrent.scan import RUN_TOKENS
from transom.services.kernels.cpu.team import Team

# Each dtype compiles the kernel again.
DTYPES = [torch.float32, *(pytest.param(dtype, marks=pytest.mark.wide) for dtype in (torch.bfloat16, torch.float16))]


def with_arrays(fields):
    return replace(fields, **{name: value.numpy() for name, value in vars(fields).items() if torch.is_tensor(value)})


def as_arrays(projected, layer, batch, pool):
    layer = replace(with_arrays(layer), drafts=layer.drafts and with_arrays(layer.drafts))
    return projected.float().numpy(), layer, batch.converted(torch.Tensor.numpy), pool.numpy()


def scan(dtype, threads, *arguments):
    return torch.from_numpy(CpuRecurrent(Team(FixedCores(threads)), dtype).scan(*as_arrays(*arguments)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", cases.SHAPES)
def test_the_scan_matches_torch(name, dtype):
    for alter in (None, cases.with_a_repeated_token, cases.with_sudden_decays):
        cases.check_scan(partial(scan, dtype, 2), cases.SHAPES[name], dtype, alter=alter)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["delta", "mamba2"])
def test_chunks_batches_and_threads_change_no_bit(name, dtype):
    spans = [(5, 6), (0, 100), (7, 40)]
    (projected, layer, batch, pool), tables = cases.scan_inputs(cases.SHAPES[name], spans, dtype)
    projected = 1.001 * projected.float()  # so that the kernel has to round
    alone = pool.clone()
    together = scan(dtype, 3, projected, layer, batch, pool)

    outputs = []
    for start, end in pairwise((0, 1, 3, 4, 5, 50, 99, 100)):
        chunk = cases.batch_of([(start, end)], tables[1:2])
        outputs.append(scan(dtype, 1, projected[1 + start : 1 + end], layer, chunk, alone))
    assert torch.cat(outputs).equal(together[1:101])
    assert alone[tables[1]].equal(pool[tables[1]])


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("name", cases.SHAPES)
def test_drafts_give_the_bits_of_single_steps_and_only_accepted_ones_stay(name, dtype):
    def keep_drafts(drafts, runs, last_rows, pool):
        arrays = with_arrays(drafts), with_arrays(runs), last_rows.numpy(), pool.numpy()
        CpuRecurrent(Team(FixedCores(2)), dtype).keep_drafts(*arrays)

    kernels = SimpleNamespace(scan=partial(scan, dtype, 2), keep_drafts=keep_drafts)
    draft_cases.check_recurrent_drafts(kernels, cases.SHAPES[name], dtype, is_cpu_backend=True)


def test_one_run_holds_the_most_drafts():
    assert MOST_DRAFTS <= RUN_TOKENS


def test_a_replay_follows_the_batch():
    """A sequence begins, and the replay goes on with another that has other pages."""
    arguments, _ = cases.scan_inputs(cases.SHAPES["delta"], [(0, 1), (4, 5)], torch.float32)
    projected, layer, both, pool = as_arrays(*arguments)
    team = Team(FixedCores(2))
    kernels = CpuRecurrent(team, torch.float32)
    expected = kernels.scan(projected, layer, both, pool.copy())

    row = projected[:1].copy()
    offsets = np.zeros((2, 1), np.int32)
    batch = replace(both, query_starts=both.query_starts[:2], table_offsets=offsets)
    with team.recording() as tape:
        output = kernels.scan(row, layer, batch, pool)
    row[:] = projected[1]
    offsets[:] = both.table_offsets[:, 1:]
    batch.positions[0] = 4
    team.replay(tape)
    assert tape.is_complete
    assert np.array_equal(output[0], expected[1])
