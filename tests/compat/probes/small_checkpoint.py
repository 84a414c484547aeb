"""Builds, into the given folder, a checkpoint that is small enough to commit, and prints its config."""

import sys
from pathlib import Path

import torch
import transformers as hf

from support.checkpoints import FULL, SLIDING, WINDOWED, byte_tokenizer

# Two layers share a page, and a block of the window has two pages, so every axis of the layout matters.
LAYERS = [SLIDING, SLIDING, FULL] * 2

folder = Path(sys.argv[1])
shape = WINDOWED | {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": len(LAYERS)}
model = hf.AutoModelForCausalLM.from_config(
    hf.Gemma3TextConfig(**shape, head_dim=8, query_pre_attn_scalar=8, layer_types=LAYERS)
)
generator = torch.Generator().manual_seed(0)
for parameter in model.parameters():
    parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator)
model.to(torch.bfloat16).save_pretrained(folder)
byte_tokenizer().save_pretrained(folder)
print((folder / "config.json").read_text())
