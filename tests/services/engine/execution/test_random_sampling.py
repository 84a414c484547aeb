"""Sampling without a sort keeps and draws the very tokens that sorting does."""

from math import inf

import pytest
import torch

from support import sampling_cases as cases
from transom.services.engine.execution.sampling.random_sampling import sample_randomly, sampling_kernels
from transom.services.kernels.cpu import sampling as cpu
from transom.services.kernels.torch import sampling as by_sorting
from transom.services.kernels.triton import sampling as triton

# The interpreter is slow, so the quick tests give it each limit once.
FEW_LIMITS = [(50, inf, 0.0), (inf, 0.9, 0.0), (40, 0.95, 0.1)]


@pytest.fixture
def threads():
    """Lets a test set torch's number of threads."""
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


@pytest.mark.parametrize("distribution", cases.DISTRIBUTIONS)
def test_the_cpu_keeps_what_sorting_keeps(distribution):
    for seed, vocabulary in enumerate([1, 2, 8, 64, 1000, 1024, 4099]):
        cases.check_sampling(cpu, distribution, vocabulary, seed=seed)


@pytest.mark.wide
@pytest.mark.parametrize("distribution", cases.DISTRIBUTIONS)
def test_the_cpu_does_so_for_many_seeds_and_a_large_vocabulary(distribution):
    cases.check_sampling(cpu, distribution, 262_144, cases.LIMITS[::3])
    for seed in range(30):
        cases.check_sampling(cpu, distribution, 2000, seed=seed)


@pytest.mark.parametrize("distribution", ["peaked", "few-values"])
def test_triton_keeps_what_sorting_keeps(distribution):
    cases.check_sampling(triton, distribution, 9000, FEW_LIMITS)


@pytest.mark.wide
@pytest.mark.parametrize("distribution", cases.DISTRIBUTIONS)
def test_triton_does_so_for_every_limit(distribution):
    cases.check_sampling(triton, distribution, 5000)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kernels", [cpu, triton], ids=["cpu", "triton"])
def test_a_token_that_was_ruled_out_is_never_drawn(kernels):
    cases.check_extreme_draws(kernels, 9000)


@pytest.mark.parametrize("count", [1, 2])
def test_a_seed_gives_the_token_that_sorting_gives(threads, count):
    threads(count)
    torch.manual_seed(0)
    limits = torch.tensor(cases.LIMITS * 50, dtype=torch.float32)
    rows = len(limits) + 100
    logits = (3 * torch.randn(rows, 500)).bfloat16().float()
    settings = torch.cat([2 * cases.random_uniforms(rows), cases.random_uniforms(rows)], dim=1)
    arguments = (*settings.chunk(2, dim=1), torch.randperm(rows)[: len(limits)], limits)
    expected = cases.sample_by_sorting(logits, *arguments)
    assert sample_randomly(cpu, logits, *arguments).tolist() == expected.tolist()


def test_a_gpu_needs_triton_only_with_its_backend():
    gpu = torch.device("cuda")
    assert (sampling_kernels("torch", gpu), sampling_kernels("triton", gpu)) == (by_sorting, triton)
    assert sampling_kernels("cpu", torch.device("cpu")) is cpu
