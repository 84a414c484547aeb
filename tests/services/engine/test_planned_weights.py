"""The weights that `transom plan` gives each rank, against the tensors that the rank loads."""

import gc

import pytest
import torch

from support.forked_ranks import on_ranks
from support.pair import DEFAULTS
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup.loading import load_rank
from transom.services.engine.startup.sizing import weight_bytes_by_rank
from transom.services.engine.startup.task import Task
from transom.services.models.config import read_spec
from transom.services.models.loading.checkpoint import find_checkpoint

POSITIONS = 101  # No weight has as many rows.
LAYOUTS = {
    "gemma3": {"pipeline_parallel_size": 2, "context_parallel_size": 2},  # its head is tied
    "llama4": {"pipeline_parallel_size": 2, "data_parallel_size": 3, "enable_expert_parallel": True},
    "deepseek-v3": {"data_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True},
}


def matrix_bytes():
    """The size of this process's matrices, without the RoPE tables, which have a row for each position."""
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    matrices = [each for each in tensors if each.is_floating_point() and each.dim() > 1 and len(each) != POSITIONS]
    storages = [each.untyped_storage() for each in matrices]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.wide
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_rank_loads_what_is_planned_for_it(tiny, name):
    options = WorkerOptions(**DEFAULTS | LAYOUTS[name] | {"backend": "torch"})
    task = Task("generation", find_checkpoint(str(tiny(name)), None), options, POSITIONS)

    def loaded_bytes(meeting):
        gc.freeze()  # It hides what the fork has inherited.
        _decoder = load_rank(task, meeting).runner._decoder
        gc.collect()
        return matrix_bytes()

    planned = weight_bytes_by_rank(read_spec(tiny(name)), options)
    # A stage may still hold the few rows that it sent while warming up.
    assert on_ranks(options.degrees, loaded_bytes) == pytest.approx(planned, abs=4096)
