"""The cpu backend's promise: nothing but the request decides the bits of an answer."""

import numba
import numpy as np
import pytest
import torch

from support.checkpoints import random_prompt
from support.pair import Pair
from transom.services.kernels.cpu.backend import CpuBackend
from transom.services.kernels.cpu.cores import FixedCores
from transom.services.kernels.cpu.intrinsics import narrow, widen
from transom.services.kernels.cpu.rows import exp

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
QUICK_MODELS = [("gemma3", "bfloat16"), ("deepseek-v3", "float32")]
WIDE_MODELS = [("gemma2", "float32"), ("gpt-neo", "float16"), ("llama", "bfloat16"), ("gpt-oss", "bfloat16")]


@pytest.mark.parametrize(
    ("name", "dtype"), [*QUICK_MODELS, *(pytest.param(*model, marks=pytest.mark.wide) for model in WIDE_MODELS)]
)
def test_an_answer_has_the_same_bits_however_it_was_computed(tiny, name, dtype):
    requests = [
        {"prompt": random_prompt(length), "max_tokens": 30, "temperature": float(length % 2), "seed": length}
        for length in (1, 2, 17, 40, 65, 130)
    ]

    def together(remote, **options):
        pair = Pair(tiny(name), backend="cpu", dtype=dtype, **options)
        clients = [pair.submit(**request, remote=remote) for request in requests]
        pair.run()
        return [client.answer for client in clients], pair

    pair = Pair(tiny(name), backend="cpu", dtype=dtype)
    alone = [pair.answer(**request, remote=False) for request in requests]
    assert together(remote=False)[0] == alone
    assert together(remote=True, max_num_tokens=13, tokens_per_block=16)[0] == alone
    layout = pair.generation.engine.layout
    answers, tight = together(remote=True, kv_cache_size=layout.peak_pages(160) * layout.page_bytes)
    assert answers == alone
    assert tight.generation.engine.scheduler.preemptions > 0
    if dtype == "bfloat16":
        assert together(remote=True, threads=2)[0] == alone


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 7, 1), (9, 64, 33), (75, 2100, 100)])
def test_matrices_multiply_and_embed_at_any_size(dtype, tokens, inputs, outputs):
    weight, bias, x = torch.randn(2 * outputs, inputs).to(dtype), torch.randn(2 * outputs), torch.randn(tokens, inputs)
    matrix = CpuBackend(dtype, FixedCores(1)).matrix(list(weight.chunk(2)), bias)
    expected = x.double() @ weight.double().T + bias
    np.testing.assert_allclose(matrix.multiply(x.numpy()), expected, atol=1e-3)
    indices = np.array([2 * outputs - 1, 0], np.int32)
    np.testing.assert_array_equal(matrix.rows(indices), weight.float()[indices])


@numba.njit
def round_trip(values, stored):
    return [widen(narrow(value, stored)) for value in values]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_cache_rounds_as_torch_does(dtype):
    ties = 1 + torch.arange(64) / 2**11
    values = torch.cat([torch.randn(999) * 100, ties, torch.tensor([0, 1e-7, 7e4, 3.4e38, -torch.inf, torch.nan])])
    stored = CpuBackend(dtype, FixedCores(1)).array(torch.empty(1, dtype=dtype))
    np.testing.assert_array_equal(round_trip(values.numpy(), stored), values.to(dtype).float())


def test_exp_is_accurate_to_the_last_bits():
    values = np.linspace(-80, 80, 100_001, dtype=np.float32)
    computed = numba.njit(lambda xs: [exp(x) for x in xs])(values)
    np.testing.assert_allclose(computed, np.exp(values.astype(np.float64)), rtol=2e-7)
