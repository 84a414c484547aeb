"""The ranks' terms of a grouped output projection add up to the whole, however its groups are cut."""

import pytest
import torch

from support.checkpoints import stored_tensors
from support.packers import BlockFp8, Gptq, quantized_copies
from transom.services.kernels.torch.backend import TorchBackend
from transom.services.kernels.torch.quantized import DequantizingMatrix
from transom.services.models.config import read_spec
from transom.services.models.layers.mixers.compressed.output import load_grouped_output
from transom.services.models.loading.shard import Shard
from transom.services.models.loading.weights import Weights
from transom.services.models.ranks import Ranks

SHAPE = {"num_hidden_layers": 1, "head_dim": 64, "o_lora_rank": 64}
MATRICES = ["layers.0.attn.wo_a", "layers.0.attn.wo_b"]
HEADS = torch.randn(5, 4 * 64, generator=torch.Generator().manual_seed(0))


def load_for_each_rank(model, ranks):
    spec = read_spec(model)
    weights = Weights([model / "model.safetensors"], spec.tensor_names, spec.quantization)
    backend = TorchBackend(torch.device("cpu"), torch.float32)
    shards = [Shard(weights, backend, torch.float32, Ranks(rank, ranks), 64, 4) for rank in range(ranks)]
    return [load_grouped_output(shard, spec.decoder.mixers[0], "layers.0.self_attn") for shard in shards]


def matrices_of(output):
    return [multiply.__self__ for multiply in (*output.groups, output.together)]


def assert_terms_add_up(outputs, wide_model, groups):
    stacked, together = (stored_tensors(wide_model)[f"{name}.weight"] for name in MATRICES)
    expected = HEADS @ torch.block_diag(*stacked.chunk(groups)).T @ together.T
    terms = [output(own) for output, own in zip(outputs, HEADS.chunk(len(outputs), dim=1), strict=True)]
    torch.testing.assert_close(sum(terms), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("groups", "ranks"), [(4, 1), (4, 2), (2, 2), (2, 4)])
def test_the_terms_add_up_and_have_the_planned_size(tiny, groups, ranks):
    model = tiny("deepseek-v4", o_groups=groups, **SHAPE)
    outputs = load_for_each_rank(model, ranks)
    assert_terms_add_up(outputs, model, groups)

    planned = [each for each in read_spec(model).decoder.matrices(ranks) if ".wo_" in each.name]
    for output in outputs:
        held = sum(matrix.weight.numel() for matrix in matrices_of(output))
        assert held == sum(each.outputs * each.inputs for each in planned)


@pytest.mark.parametrize("ranks", [1, 4])
def test_fp8_stays_packed(tiny, tmp_path, ranks):
    quantized, twin = quantized_copies(tiny("deepseek-v4", o_groups=2, **SHAPE), tmp_path, BlockFp8(), also=MATRICES)
    outputs = load_for_each_rank(quantized, ranks)
    assert_terms_add_up(outputs, twin, groups=2)
    assert all(isinstance(matrix, DequantizingMatrix) for output in outputs for matrix in matrices_of(output))


@pytest.mark.wide
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_act_order_is_followed(tiny, tmp_path, ranks):
    model = tiny("deepseek-v4", o_groups=2, **SHAPE)
    quantized, twin = quantized_copies(model, tmp_path, Gptq(group=32, order_by=len), wide=["ffn"], also=MATRICES)
    assert_terms_add_up(load_for_each_rank(quantized, ranks), twin, groups=2)
