"""The Triton kernels without a GPU: run by the interpreter, and compiled for real chips."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import kernel_cases as cases
from support.checkpoints import LARGE, random_prompt
from support.pair import Pair
from support.reference import assert_right
from support.servers import TINY, served
from transom import TransomError
from transom.services.engine.startup.devices import choose_backend
from transom.services.kernels.triton.backend import TritonBackend, chip_of
from transom.services.kernels.triton.tiles import Chip

CPU = torch.device("cpu")
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
KERNELS = {"norm", "activate", "store", "prefill", "decode", "combine", "multiply_runs"}
# Between them these have windows, norms, a soft cap, sinks, MLA, and sizes that are no power of two.
QUICK_SHAPES = ("uneven-sizes", "sinks", "latent")


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


# The interpreter's bfloat16 products are wrong.
@pytest.fixture(params=[wide(torch.float32), torch.float16], ids=str)
def triton(request):
    return TritonBackend(CPU, request.param, chip_of(CPU))


@pytest.mark.parametrize("name", [name if name in QUICK_SHAPES else wide(name) for name in cases.SHAPES])
def test_store_and_attention_match_torch(triton, name):
    cases.check_store_and_attend(triton, cases.SHAPES[name])


@pytest.mark.parametrize("window", [wide(None), 700])
def test_a_long_context_is_split_across_programs(window):
    backend = TritonBackend(CPU, torch.float32, Chip(227 << 10, processors=20))
    cases.check_store_and_attend(backend, cases.Shape(20, 1, 32, 16, window), spans=[(2000, 2001), (3, 4)])


def test_deepseeks_mla_is_decoded_in_tiles_of_heads(triton):
    cases.check_store_and_attend(triton, cases.DEEPSEEK, spans=[(40, 41), (3, 4)])


@pytest.mark.parametrize("has_bias", [False, True])
def test_runs_of_rows_meet_their_own_matrices(triton, has_bias):
    cases.check_runs(triton, has_bias)


@pytest.mark.wide
@pytest.mark.parametrize("name", LARGE)
def test_moe_sinks_and_mla_are_right_in_a_whole_request(tiny, name):
    pair, prompt = Pair(tiny(name), backend="triton", max_batch_size=1), random_prompt(14)
    assert_right(tiny(name), prompt, pair.answer(prompt, max_tokens=2))
    assert all(pair.blocks_moved)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_norms_and_activations_match_torch(triton):
    for case in cases.ROW_CASES:
        cases.check_norm(triton, *case)
        cases.check_activation(triton, *case)


@pytest.mark.parametrize(
    ("capability", "head_sizes"), [(90, [64]), wide(80, [64, 128, 256]), wide(90, [128, 256])], ids=str
)
def test_every_kernel_compiles_within_the_chips_shared_memory(capability, head_sizes):
    limit = SHARED_BYTES[capability]
    command = [sys.executable, "-m", "support.compile_ahead", *map(str, [capability, limit, *head_sizes])]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    kernels = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment))
    assert {name for name, _ in kernels} == KERNELS
    assert 0 < max(shared for _, shared in kernels) <= limit, kernels


@pytest.mark.wide
def test_a_whole_request_is_right(tiny):
    with served(tiny("gemma2"), *TINY, "--backend=triton", "--device=cpu", "--max-num-tokens=16") as service:
        prompt = random_prompt(30)
        assert_right(tiny("gemma2"), prompt, service.answer(prompt))
        assert service.blocks_moved() == {"10": 3, "full": 8}


@pytest.mark.parametrize(
    ("name", "context", "generation"), [("qwen3", "triton", "cpu"), wide("gpt-neo", "cpu", "triton")]
)
def test_workers_with_different_backends_pair(tiny, name, context, generation):
    pair, prompt = Pair(tiny(name), {"backend": context}, {"backend": generation}), random_prompt(19)
    assert_right(tiny(name), prompt, pair.answer(prompt, max_tokens=2))
    assert all(pair.blocks_moved)


def test_triton_is_the_default_on_a_gpu():
    assert choose_backend("auto", torch.device("cuda", 0), torch.bfloat16, 256) == "triton"


@pytest.mark.parametrize(
    ("dtype", "head_size", "cause"), [(torch.bfloat16, 64, "bfloat16"), (torch.float32, 512, "up to 256, not 512")]
)
def test_what_triton_cannot_run_is_refused(dtype, head_size, cause):
    with pytest.raises(TransomError, match=cause):
        choose_backend("triton", CPU, dtype, head_size)
