"""The torch backend's recurrent layers against Hugging Face's."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from transformers import NemotronHConfig, Qwen3_5TextConfig
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from support.recurrent_cases import Shape, batch_of, blank_blocks, random_layer
from transom.services.kernels.torch.recurrent import TorchRecurrent

HIDDEN = 24
TOKENS = 70


def qwen(x):
    """A layer, its projected inputs for x, and Hugging Face's output."""
    layer = random_layer(Shape("delta", 2, 6, 8, 12))
    layer = replace(layer, norm_weight=layer.norm_weight[:12].repeat(6))
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    sizes = {"hidden_size": HIDDEN, "linear_key_head_dim": 8, "linear_value_head_dim": 12}
    module = Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(**heads, **sizes, rms_norm_eps=layer.norm_epsilon), 0)
    module.conv1d.weight.copy_(layer.convolution.T[:, None])
    module.norm.weight.copy_(layer.norm_weight[:12])
    projections = (module.in_proj_qkv, module.in_proj_z, module.in_proj_a, module.in_proj_b)
    return layer, torch.cat([project(x) for project in projections], dim=1), output_of(module, layer, x)


def nemotron(x):
    layer = random_layer(Shape("mamba2", 2, 6, 8, 12))
    sizes = {"hidden_size": HIDDEN, "n_groups": 2, "mamba_num_heads": 6, "ssm_state_size": 8, "mamba_head_dim": 12}
    limits = {"time_step_limit": (layer.least_step, float("inf")), "layer_norm_epsilon": layer.norm_epsilon}
    module = NemotronHMamba2Mixer(NemotronHConfig(**sizes, **limits, chunk_size=16), 0)

    def as_x_b_c(channels):
        return torch.cat(channels.split([16, 16, 72])[::-1])

    module.conv1d.weight.copy_(as_x_b_c(layer.convolution.T)[:, None])
    module.conv1d.bias.copy_(as_x_b_c(layer.convolution_bias))
    module.D.copy_(layer.skip)
    module.norm.weight.copy_(layer.norm_weight)
    z, v, k, q, a = module.in_proj(x).split([72, 72, 16, 16, 6], dim=1)
    return layer, torch.cat([q, k, v, z, a], dim=1), output_of(module, layer, x)


def output_of(module, layer, x):
    module.A_log.copy_((-layer.decay_rate).log())
    module.dt_bias.copy_(layer.step_bias)
    module.out_proj = torch.nn.Identity()
    return module.eval()(x[None])[0]


@pytest.mark.parametrize("family", [qwen, nemotron])
@pytest.mark.parametrize("cuts", [(), (1, 2, 4, 5, 40, 69)], ids=["whole", "chunked"])
@torch.no_grad()
def test_the_reference_is_hugging_faces_layer(family, cuts):
    torch.manual_seed(0)
    layer, projected, expected = family(2 * torch.randn(TOKENS, HIDDEN))
    pool, tables = blank_blocks(layer, 1)
    scan = TorchRecurrent(torch.float32).scan
    spans = pairwise((0, *cuts, TOKENS))
    outputs = [scan(projected[start:end], layer, batch_of([(start, end)], tables), pool) for start, end in spans]
    torch.testing.assert_close(torch.cat(outputs), expected, atol=1e-4, rtol=1e-4)
