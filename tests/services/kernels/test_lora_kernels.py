"""LoRA's kernels: the reference against the formula, and the other backends against the reference."""

from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch

from support import lora_cases as cases
from support.cpu_on_tensors import on_arrays
from transom.services.kernels.batch import NO_ADAPTER
from transom.services.kernels.cpu.backend import CpuBackend
from transom.services.kernels.cpu.cores import FixedCores
from transom.services.kernels.cpu.team import Team
from transom.services.kernels.lora import LoraWeights
from transom.services.kernels.torch.backend import TorchBackend
from transom.services.kernels.triton.backend import TritonBackend, chip_of

CPU = torch.device("cpu")
UNEVEN = cases.ADAPTERS["uneven"]
SLOTS = len(UNEVEN.ranks)


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


def cpu_backend(threads=1, dtype=torch.float32):
    return CpuBackend(dtype, FixedCores(threads))


def cpu_on_tensors(threads):
    lora = cpu_backend(threads).lora

    def table(*shape):
        own = lora.table(*shape)
        return SimpleNamespace(write=own.write, add=lambda x, out, rows: own.add(x.numpy(), out.numpy(), rows))

    def group(row_slots, slots):
        return lora.group(on_arrays(row_slots), slots)

    return SimpleNamespace(device=CPU, dtype=torch.float32, lora=SimpleNamespace(table=table, group=group))


def updates(backend, table, x, row_slots):
    out = backend.array(torch.zeros(len(x), sum(UNEVEN.outputs)))
    table.add(backend.array(x), out, backend.lora.group(backend.array(row_slots), SLOTS))
    return backend.tensor(out)


def test_the_reference_adds_each_rows_own_product():
    lora = TorchBackend(CPU, torch.float32).lora
    table = lora.table(2, 2, [1, 2], most_rank=2)
    table.write(0, [LoraWeights(torch.eye(2), torch.tensor([[1.0, 10.0]]), 2.0), None])
    table.write(1, [None, LoraWeights(torch.ones(1, 2), torch.tensor([[1.0], [-1.0]]), 0.5)])
    out = torch.full((3, 3), 100.0)
    rows = lora.group(torch.tensor([1, NO_ADAPTER, 0], dtype=torch.int32), 2)
    table.add(torch.tensor([[1.0, 3.0], [5.0, 6.0], [3.0, 4.0]]), out, rows)
    assert out.tolist() == [[100, 102, 98], [100, 100, 100], [186, 100, 100]]


@pytest.mark.parametrize("name", cases.ADAPTERS)
@pytest.mark.parametrize(("threads", "decodes", "chunk"), [(1, 7, 41), (2, 3, 70), (3, 1, 0), (5, 2, 0)])
def test_the_cpu_matches_torch(name, threads, decodes, chunk):
    adapters = cases.ADAPTERS[name]
    cases.check_lora(cpu_on_tensors(threads), adapters, cases.mixed_slots(adapters, decodes, chunk))


def test_the_cpu_leaves_a_batch_without_adapters_alone():
    cases.check_lora(cpu_on_tensors(2), UNEVEN, torch.full((3,), NO_ADAPTER, dtype=torch.int32))


@pytest.mark.parametrize("dtype", [torch.float32, wide(torch.bfloat16), wide(torch.float16)], ids=str)
def test_a_row_on_the_cpu_has_the_same_bits_in_any_batch(dtype):
    backend, alone = cpu_backend(2, dtype), cpu_backend(3, dtype)
    row_slots = cases.mixed_slots(UNEVEN, 9, 39)
    x = torch.randn(len(row_slots), UNEVEN.inputs)
    together = updates(backend, cases.filled_table(backend.lora, UNEVEN), x, row_slots)
    table = cases.filled_table(alone.lora, UNEVEN)
    each = [updates(alone, table, *row) for row in zip(x.split(1), row_slots.split(1), strict=True)]
    assert torch.equal(together, torch.cat(each))
    # Only the weights are rounded, so this holds as closely for the narrow types.
    reference = TorchBackend(CPU, dtype)
    expected = updates(reference, cases.filled_table(reference.lora, UNEVEN), x, row_slots)
    torch.testing.assert_close(together, expected, atol=2e-5, rtol=2e-5)


def test_compiling_ahead_covers_a_real_launch_and_leaves_the_team_alone(monkeypatch):
    launches = []
    monkeypatch.setattr(Team, "launch", lambda team, *call: launches.append((team, [*map(numba.typeof, call)])))
    backend = cpu_backend()
    backend.lora.compile()
    updates(backend, cases.filled_table(backend.lora, UNEVEN), torch.randn(3, 75), cases.mixed_slots(UNEVEN, 3))
    teams, signatures = zip(*launches, strict=True)
    assert signatures[:2] == signatures[2:] and backend.lora.team not in teams[:2]


def test_a_replay_serves_other_rows_and_other_adapters():
    backend = cpu_backend(2)
    team, table = backend.lora.team, cases.filled_table(backend.lora, UNEVEN)
    x, row_slots = torch.randn(3, UNEVEN.inputs), torch.full((3,), NO_ADAPTER, dtype=torch.int32)
    out = np.zeros((3, sum(UNEVEN.outputs)), np.float32)
    with team.recording() as tape:
        table.add(x.numpy(), out, backend.lora.group(row_slots.numpy(), SLOTS))
    row_slots[:] = torch.tensor([2, 0, 2])
    table.write(2, cases.random_parts(UNEVEN, (9, 1, 30)))
    team.replay(tape)
    assert tape.is_complete and out.all()
    assert np.array_equal(out, updates(backend, table, x, row_slots))


@pytest.mark.parametrize(
    ("name", "dtype", "decodes", "chunk"),
    [
        ("uneven", torch.float16, 5, 0),
        wide("many-slots", torch.float16, 4, 20),
        ("narrow", torch.float16, 3, 150),
        wide("uneven", torch.float32, 7, 150),
        wide("high-rank", torch.float16, 2, 0),
    ],
    ids=str,
)
def test_triton_matches_torch(name, dtype, decodes, chunk):
    """A chunk of 150 makes the batch long enough for the larger tile."""
    adapters = cases.ADAPTERS[name]
    cases.check_lora(TritonBackend(CPU, dtype, chip_of(CPU)), adapters, cases.mixed_slots(adapters, decodes, chunk))


def test_triton_adds_to_a_routers_float32_logits():
    narrow = cases.ADAPTERS["narrow"]
    backend = TritonBackend(CPU, torch.float16, chip_of(CPU))
    cases.check_lora(backend, narrow, cases.mixed_slots(narrow, 3), out_dtype=torch.float32)
