"""A layer of each of the largest families at its published width, on the cpu backend and compiled for an H100."""

import pytest
import torch

from support import real_widths
from support.compile_ahead import compiled_kernels
from transom.services.kernels.cpu.backend import CpuBackend
from transom.services.kernels.cpu.cores import FixedCores
from transom.services.kernels.torch.backend import TorchBackend

pytestmark = pytest.mark.wide

SPARSE = {"decode_sparse", "prefill_sparse", "score_decodes", "score_chunks", "choose_entries"}
ATTENTION_KERNELS = {
    "kimi_k25": {"decode", "prefill"},
    "minimax_m2": {"decode", "prefill"},
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE,
    "deepseek_v4": SPARSE | {"compress", "rotate_tails"},
}


@pytest.mark.parametrize("model_type", real_widths.CONFIGS)
def test_a_step_on_the_cpu_backend_matches_torch(tmp_path, model_type):
    dtype = torch.float32
    ours = real_widths.Layers(model_type, tmp_path, CpuBackend(dtype, FixedCores(1)), dtype).step()
    theirs = real_widths.Layers(model_type, tmp_path, TorchBackend(torch.device("cpu"), dtype), dtype).step()
    assert real_widths.relative_errors(ours, theirs).max() < 1e-4


@pytest.mark.parametrize("model_type", real_widths.CONFIGS)
def test_all_that_a_step_launches_compiles_for_sm_90_without_spills(model_type):
    kernels = compiled_kernels("compile_sparse", 90, "bfloat16", [model_type])
    assert {kernel["name"] for kernel in kernels} >= ATTENTION_KERNELS[model_type] | {"store", "multiply_runs"}
