"""The recurrent Triton kernels without a GPU: run by the interpreter, and compiled for real chips."""

import json
import mmap
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from support import draft_cases
from support import recurrent_cases as cases
from support.interpreted_bfloat16 import teach_bfloat16
from support.interpreted_tf32 import teach_tf32
from transom.services.kernels.torch.recurrent import TorchRecurrent
from transom.services.kernels.triton.recurrent import TritonRecurrent

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
KERNELS = {"step_delta", "step_mamba2", "finish_mamba2", "convolve", "weigh_chunks", "scan_chunks", "normalize"}
KERNELS |= {"step_delta_drafts", "keep_drafts"}
SHORT = ((9, 10), (0, 1), (0, 19), (8, 9), (63, 65))
MAP_NORESERVE = 0x4000  # which mmap names only from Python 3.13


def wide(*values, id=None):
    return pytest.param(*values, marks=pytest.mark.wide, id=id)


@pytest.mark.parametrize(
    ("shape", "dtype", "spans"),
    [
        pytest.param(cases.Shape("delta", 1, 2, 40, 12), torch.float32, SHORT[:3], id="delta"),
        pytest.param(cases.Shape("mamba2", 1, 1, 4, 8, width=5), torch.float16, SHORT, id="mamba2"),
        wide(cases.SHAPES["delta"], torch.bfloat16, [*SHORT[:2], (8, 10), (3, 70)], id="delta-bfloat16"),
        wide(cases.Shape("delta", 1, 1, 128, 16), torch.float16, [(150, 200)], id="delta-float16"),
        wide(cases.Shape("mamba2", 2, 4, 130, 80), torch.bfloat16, [SHORT[0], (3, 40)], id="mamba2-bfloat16"),
        wide(cases.SHAPES["tiny-delta"], torch.float32, cases.RAGGED, id="ragged"),
    ],
)
def test_the_scan_matches_torch(monkeypatch, shape, dtype, spans):
    teach_bfloat16(monkeypatch)
    teach_tf32(monkeypatch)
    cases.check_scan(TritonRecurrent(dtype).scan, shape, dtype, spans)


@pytest.mark.parametrize(
    ("rule", "alter", "dtype"),
    [
        ("delta", cases.with_a_repeated_token, torch.bfloat16),
        wide("delta", cases.with_sudden_decays, torch.bfloat16),
        wide("mamba2", cases.with_sudden_decays, torch.float32),
    ],
)
def test_chunks_stay_accurate_on_hard_inputs(monkeypatch, rule, alter, dtype):
    teach_bfloat16(monkeypatch)
    teach_tf32(monkeypatch)
    cases.check_scan(TritonRecurrent(dtype).scan, cases.Shape(rule, 1, 1, 16, 16), dtype, [(5, 75)], alter=alter)


@pytest.mark.parametrize("kernels", [TorchRecurrent, TritonRecurrent])
@pytest.mark.parametrize("rule", ["delta", "mamba2"])
def test_rows_that_pad_a_graph_leave_the_state_alone(kernels, rule):
    cases.check_padding(kernels(torch.float32).scan, cases.Shape(rule, 1, 1, 8, 4), torch.float32)


@pytest.mark.parametrize(
    ("kernels", "shape", "dtype"),
    [
        (TorchRecurrent, cases.SHAPES["tiny-delta"], torch.float32),
        wide(TorchRecurrent, cases.SHAPES["mamba2"], torch.bfloat16),
        wide(TritonRecurrent, cases.Shape("delta", 1, 2, 8, 12), torch.float16),
        wide(TritonRecurrent, cases.Shape("mamba2", 1, 1, 130, 40, width=5), torch.float32),
    ],
)
def test_drafts_give_what_single_steps_do_and_only_accepted_ones_stay(kernels, shape, dtype):
    streams = draft_cases.STREAMS if kernels is TorchRecurrent else draft_cases.FEW_STREAMS
    draft_cases.check_recurrent_drafts(kernels(dtype), shape, dtype, streams)


@pytest.mark.wide
def test_pages_beyond_32_bit_offsets_are_found():
    """Only the pages that are touched take memory."""
    (projected, layer, batch, pool), _ = cases.scan_inputs(cases.SHAPES["tiny-delta"], [(9, 10), (4, 6)], torch.float32)
    skipped = (1 << 33) // pool.shape[1] + 1
    memory = mmap.mmap(-1, (skipped + len(pool)) * pool.shape[1], flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    large = torch.frombuffer(memory, dtype=torch.uint8).view(-1, pool.shape[1])
    large[skipped:] = pool
    scan = TritonRecurrent(torch.float32).scan
    far = scan(projected, layer, replace(batch, page_table=batch.page_table + skipped), large)
    assert far.equal(scan(projected, layer, batch, pool))
    assert large[skipped:].equal(pool)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("capability", "dtype", "shapes"),
    [
        (90, "bfloat16", ["qwen3.5-397b", "nemotron-3-nano"]),
        (80, "bfloat16", ["qwen3.5-27b", "nemotron-h-56b"]),
        (90, "float32", ["qwen3.5-35b", "nemotron-h-56b"]),
    ],
    ids=str,
)
def test_every_kernel_compiles_once_and_without_spills(capability, dtype, shapes):
    """Each shape takes seconds. Named none, the program compiles all that are published."""
    limit = SHARED_BYTES[capability]
    command = [sys.executable, "-m", "support.compile_recurrent", str(capability), str(limit), dtype, *shapes]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert 0 < max(kernel["shared_bytes"] for kernel in kernels) <= limit
    assert not [kernel for kernel in kernels if kernel["spilled_bytes"]]
