"""The ranks' terms of a grouped output projection add up to the whole, however its groups are cut."""

import pytest
import torch

from support.checkpoints import stored_tensors
from transom.services.kernels.torch.backend import TorchBackend
from transom.services.models.config import read_spec
from transom.services.models.layers.compressed.output import load_grouped_output
from transom.services.models.loading.shard import Shard
from transom.services.models.loading.weights import Weights
from transom.services.models.ranks import Ranks


@pytest.mark.parametrize(("groups", "ranks"), [(4, 1), (4, 2), (2, 2), (2, 4)])
def test_the_terms_add_up_and_have_the_planned_size(tiny, groups, ranks):
    model = tiny("deepseek-v4", o_groups=groups, num_hidden_layers=1)
    spec = read_spec(model)
    attention = spec.decoder.mixers[0]
    tensors = stored_tensors(model)
    heads = torch.randn(5, attention.query_heads * attention.head_size, generator=torch.Generator().manual_seed(0))
    by_group = torch.block_diag(*tensors["layers.0.attn.wo_a.weight"].chunk(groups))
    expected = heads @ by_group.T @ tensors["layers.0.attn.wo_b.weight"].T
    planned = [each for each in attention.matrices("", 64, ranks) if ".wo_" in each.name]

    weights = Weights([model / "model.safetensors"], spec.tensor_names, spec.quantization)
    backend = TorchBackend(torch.device("cpu"), torch.float32)
    total = 0
    for rank, own_heads in enumerate(heads.chunk(ranks, dim=1)):
        shard = Shard(weights, backend, torch.float32, Ranks(rank, ranks), 64, tokens_per_block=4)
        output = load_grouped_output(shard, attention, "layers.0.self_attn")
        total += output(own_heads)
        held = sum(multiply.__self__.weight.numel() for multiply in (*output.groups, output.together))
        assert held == sum(each.outputs * each.inputs for each in planned)
    torch.testing.assert_close(total, expected, atol=1e-4, rtol=0)
