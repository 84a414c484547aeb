"""The operations on parts of rows, on every backend."""

import pytest
import torch

from support import row_cases as cases
from support.cpu_on_tensors import CpuOnTensors
from transom.services.kernels.torch.backend import TorchBackend
from transom.services.kernels.triton.backend import TritonBackend, chip_of

CPU = torch.device("cpu")
BACKENDS = {
    "torch": lambda: TorchBackend(CPU, torch.bfloat16),
    "cpu": lambda: CpuOnTensors(threads=2),
    "triton": lambda: TritonBackend(CPU, torch.float16, chip_of(CPU)),
}


@pytest.mark.parametrize("name", BACKENDS)
def test_columns_are_split_into_dense_parts(name):
    cases.check_split(BACKENDS[name]())


@pytest.mark.parametrize("name", BACKENDS)
def test_the_norms_of_q_and_k_span_all_ranks(name):
    cases.check_norms_across_ranks(BACKENDS[name]())
