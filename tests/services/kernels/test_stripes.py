"""Attention over the stripes of context ranks, on the torch backend."""

import pytest
import torch

from support import stripe_cases
from support.stripe_cases import STRIPED_ATTENDINGS, STRIPED_SHAPES
from transom.services.kernels.torch.backend import TorchBackend


@pytest.fixture(scope="module")
def backend():
    return TorchBackend(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("name", STRIPED_SHAPES)
def test_merged_stripes_give_attention_over_all_keys(backend, name):
    stripe_cases.check_striped_attention(backend, *STRIPED_SHAPES[name])


@pytest.mark.parametrize("name", STRIPED_ATTENDINGS)
def test_merged_stripes_give_sparse_attention_over_all_keys(backend, name):
    stripe_cases.check_striped_sparse_attention(backend, *STRIPED_ATTENDINGS[name])


def test_the_merge_takes_ranks_without_keys_and_huge_scores(backend):
    stripe_cases.check_merge(backend)
