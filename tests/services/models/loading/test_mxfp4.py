"""MXFP4 weights, against transformers' dequantization."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.checkpoints import edited_copy, random_prompt
from support.pair import Pair
from support.reference import assert_right
from transom.services.models.loading import mxfp4


def packed(*shape, exponents=(0, 250)):
    generator = torch.Generator().manual_seed(sum(shape))
    blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
    return blocks, torch.randint(*exponents, shape, generator=generator, dtype=torch.uint8)


@pytest.mark.parametrize("columns", [slice(0, 96), slice(48, 96), slice(5, 37)])
def test_mxfp4_is_dequantized_as_in_transformers(columns):
    blocks, scales = packed(1, 500, 3)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[0].T
    assert mxfp4.dequantize(blocks[0], scales[0], columns).equal(expected[:, columns])


def test_an_mxfp4_checkpoint_answers_as_its_dequantized_copy(tiny, tmp_path, backend):
    plain = edited_copy(tiny("gpt-oss"), tmp_path / "plain")
    quantized = edited_copy(plain, tmp_path / "quantized", quantization_config={"quant_method": "mxfp4"})
    tensors = load_file(plain / "model.safetensors")
    quantized_tensors = {}
    for name, tensor in tensors.items():
        if tensor.dim() == 3:
            blocks, scales = packed(len(tensor), tensor.shape[2], tensor.shape[1] // 32, exponents=(121, 124))
            quantized_tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        else:
            quantized_tensors[name] = tensor
    for folder, content in ((quantized, quantized_tensors), (plain, tensors)):
        save_file(content, folder / "new", {"format": "pt"})
        (folder / "new").replace(folder / "model.safetensors")
    prompt = random_prompt(40)
    assert_right(plain, prompt, Pair(quantized, backend=backend).answer(prompt))
