"""The sparse Triton kernels without a GPU: run by the interpreter, and compiled for real chips."""

import pytest
import torch

from support import kernel_cases
from support import sparse_cases as cases
from transom.services.kernels.triton.backend import TritonBackend, chip_of
from transom.services.kernels.triton.sparse import launch

CPU = torch.device("cpu")


def names(all_cases, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.wide) for name in all_cases]


def triton(dtype=torch.float16):
    return TritonBackend(CPU, dtype, chip_of(CPU))


def test_rotations_match_torch():
    cases.check_rotations(triton(), spans=[(7, 9)])


@pytest.mark.parametrize("name", names(kernel_cases.LATENT_VARIANTS, "normed-window", "indexer-int8"))
def test_windows_and_indexer_keys_are_stored_as_torch_does(name):
    kernel_cases.check_store(triton(), kernel_cases.LATENT_VARIANTS[name], [(20, 21), (7, 10)])


@pytest.mark.parametrize("name", names(cases.COMPRESSIONS, "rate-3-in-blocks-of-4"))
def test_compressors_match_torch(name):
    cases.check_compress(triton(), cases.COMPRESSIONS[name], cases.FEW)


@pytest.mark.parametrize("name", names(cases.SELECTIONS, "rate-3-in-blocks-of-4"))
def test_indexers_choose_as_torch_does(monkeypatch, name):
    monkeypatch.setattr(launch, "_LEAST_LANES", 16)
    cases.check_select(triton(), cases.SELECTIONS[name], cases.FEW)


@pytest.mark.parametrize("name", names(cases.ATTENDINGS, "chosen-and-window"))
def test_attention_matches_torch(name):
    cases.check_attend(triton(), cases.ATTENDINGS[name], cases.FEW)
