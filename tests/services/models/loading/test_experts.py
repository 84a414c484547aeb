"""Every way of storing experts gives the same matrices."""

import pytest
import torch
from safetensors.torch import save_file

from support.packers import BlockFp8
from transom import TransomError
from transom.services.models.loading.experts import open_experts
from transom.services.models.loading.names import StackedExperts, TensorNames
from transom.services.models.loading.weights import Weights
from transom.services.models.quantization.announcement import read_quantization

EXPERTS, WIDTH, INPUTS = 3, 32, 48
GATE, UP, DOWN = (
    torch.randn(EXPERTS, *shape, generator=torch.Generator().manual_seed(seed))
    for seed, shape in enumerate([(WIDTH, INPUTS), (WIDTH, INPUTS), (INPUTS, WIDTH)])
)
HALVES = torch.cat([GATE, UP], dim=1)
INTERLEAVED = torch.stack([GATE, UP], dim=2).flatten(1, 2)
USUAL = StackedExperts()
GATED = ("gate_proj", "up_proj")


def opened(folder, tensors, layout=USUAL, up_names=GATED, section=None):
    """Return a stack of the experts' matrices for each of `up_names`, and then for the down projection."""
    path = folder / "model.safetensors"
    save_file({f"model.experts.{name}": tensor.contiguous().clone() for name, tensor in tensors.items()}, path)
    quantization = read_quantization({"quantization_config": section}, {}, False)
    weights = Weights([path], TensorNames(stacked_experts=layout), quantization)
    experts = open_experts(weights, "experts", EXPERTS, up_names, WIDTH, INPUTS)
    matrices = [[matrix.plain() for matrix in (*expert.up, expert.down)] for expert in experts]
    weights.refuse_unused()
    return [torch.stack(same_part) for same_part in zip(*matrices, strict=True)]


def separate():
    parts = {"gate_proj": GATE, "up_proj": UP, "down_proj": DOWN}
    return {f"{expert}.{name}.weight": stack[expert] for name, stack in parts.items() for expert in range(EXPERTS)}


@pytest.mark.parametrize(
    ("tensors", "layout"),
    [
        (separate(), StackedExperts(has_inputs_first=True)),
        ({"gate_up_proj": HALVES, "down_proj": DOWN}, USUAL),
        ({"gate_up_proj": HALVES.mT, "down_proj": DOWN.mT}, StackedExperts(has_inputs_first=True)),
        ({"gate_up_proj": INTERLEAVED, "down_proj": DOWN}, StackedExperts(is_interleaved=True)),
    ],
)
def test_each_layout_gives_the_same_matrices(tmp_path, tensors, layout):
    torch.testing.assert_close(opened(tmp_path, tensors, layout), [GATE, UP, DOWN], rtol=0, atol=0)


def test_ungated_experts_may_be_stacked(tmp_path):
    matrices = opened(tmp_path, {"up_proj": UP, "down_proj": DOWN}, up_names=("up_proj",))
    torch.testing.assert_close(matrices, [UP, DOWN], rtol=0, atol=0)


def test_a_stack_may_have_blocks_of_fp8_as_transformers_packs_them(tmp_path):
    packer = BlockFp8((16, 16))
    tensors = {}
    twins = []
    for name, stack in {"gate_up_proj": HALVES, "down_proj": DOWN}.items():
        packed, twin = zip(*(packer.pack(name, matrix) for matrix in stack), strict=True)
        tensors[name] = torch.stack([each["weight"] for each in packed])
        tensors[f"{name}_scale_inv"] = torch.stack([each["weight_scale_inv"] for each in packed])
        twins.append(torch.stack(twin))
    matrices = opened(tmp_path, tensors, section={"quant_method": "fp8", "weight_block_size": [16, 16]})
    torch.testing.assert_close(matrices, [*twins[0].chunk(2, dim=1), twins[1]])


@pytest.mark.parametrize(
    ("tensors", "section", "message"),
    [
        ({"gate_up_proj": HALVES.mT}, None, r"gate_up_proj has shape \(3, 48, 64\), but the config says \(3, 64, 48\)"),
        ({"down_proj": DOWN[:2]}, None, r"down_proj has shape \(2, 48, 32\), but the config says \(3, 48, 32\)"),
        ({"down_proj": DOWN.to(torch.float8_e4m3fn)}, None, "down_proj is quantized, but its quantization_config"),
        ({"down_proj": DOWN.to(torch.float8_e4m3fn)}, {"quant_method": "fp8"}, "no tensor experts.down_proj_weight_sc"),
        ({"down_proj": DOWN.int()}, {"quant_method": "awq"}, "down_proj holds all experts, and cannot be read as awq"),
    ],
)
def test_a_stack_that_does_not_fit_is_named(tmp_path, tensors, section, message):
    with pytest.raises(TransomError, match=message):
        opened(tmp_path, {"gate_up_proj": HALVES, "down_proj": DOWN} | tensors, section=section)
