"""Builds each tiny checkpoint that the tree's own tests know into the given folder, and prints their configs."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import ARCHITECTURES, VARIANTS, build_checkpoint, edited_copy


def build_mxfp4(source, target):
    edited_copy(source, target, quantization_config={"quant_method": "mxfp4"})
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if tensor.dim() == 3:
            experts, inputs, outputs = tensor.shape
            groups = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), generator=generator, dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(121, 124, groups, generator=generator, dtype=torch.uint8)
        else:
            tensors[name] = tensor
    save_file(tensors, target / "model.safetensors", {"format": "pt"})


root = Path(sys.argv[1])
for name in ARCHITECTURES | VARIANTS:
    build_checkpoint(name, root / name)
build_mxfp4(root / "gpt-oss", root / "gpt-oss-mxfp4")
print(json.dumps({model.name: json.loads((model / "config.json").read_text()) for model in sorted(root.iterdir())}))
