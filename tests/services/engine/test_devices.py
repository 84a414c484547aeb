"""Which caches a backend is refused for."""

import pytest
import torch

from support.sparse_caches import V3_2, V4_FLASH
from transom import TransomError
from transom.services.engine.startup.devices import choose_backend
from transom.transceiver.cache_specs import EntrySpec

GPU = torch.device("cuda", 0)


def test_triton_takes_the_published_entries_and_refuses_longer_ones_by_name():
    assert choose_backend("auto", GPU, torch.bfloat16, V3_2 + V4_FLASH) == "triton"
    for cache in (EntrySpec(640, 4), EntrySpec(320, is_indexer=True)):
        with pytest.raises(TransomError, match=f"'{cache.label}' entries up to .*, not {cache.size}"):
            choose_backend("auto", GPU, torch.bfloat16, [cache])
        assert choose_backend("torch", GPU, torch.bfloat16, [cache]) == "torch"
