"""Checkpoints with noise for weights, for tests in which only their size and layout matter.

A format is a function from a linear layer's shape to its tensors, by their last names.
"""

import torch
import transformers as hf

from support.checkpoints import COMMON, byte_tokenizer
from support.packers import with_tensors


def random_bytes(*shape):
    # Below 120, no byte is an e4m3 NaN.
    return torch.randint(120, shape, dtype=torch.uint8)


def wide(rows, columns):
    return {"weight": torch.empty(rows, columns, dtype=torch.bfloat16).uniform_(-0.02, 0.02)}


def fp8(rows, columns):
    codes = random_bytes(rows, columns).view(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": torch.full((rows // 128, columns // 128), 1e-4)}


def nvfp4(rows, columns):
    scales = random_bytes(rows, columns // 16).view(torch.float8_e4m3fn)
    return {"weight": random_bytes(rows, columns // 2), "weight_scale": scales, "weight_scale_2": torch.tensor(1e-4)}


def mxfp4(rows, columns):
    scales = random_bytes(rows, columns // 32).view(torch.float8_e8m0fnu)
    return {"weight": random_bytes(rows, columns // 2).view(torch.int8), "scale": scales}


def int4(rows, columns):
    scales = wide(rows, columns // 32)["weight"]
    return {"weight_packed": random_bytes(rows, columns // 2).view(torch.int32), "weight_scale": scales}


def awq(rows, columns):
    codes, zeros = (random_bytes(length, rows // 2).view(torch.int32) for length in (columns, columns // 128))
    return {"qweight": codes, "qzeros": zeros, "scales": torch.full((columns // 128, rows), 1e-3).half()}


_INT4 = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}
SECTIONS = {
    wide: None,
    fp8: {"quant_method": "fp8", "weight_block_size": [128, 128]},
    nvfp4: {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    mxfp4: {"quant_method": "fp8", "expert_dtype": "fp4"},
    int4: {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": _INT4}},
    awq: {"quant_method": "awq"},
}


def moe_checkpoint(folder, experts, size, linear):
    """Four layers, all of whose matrices are square."""
    shape = {"hidden_size": size, "moe_intermediate_size": size, "num_hidden_layers": 4, "num_experts": experts}
    config = hf.Qwen3MoeConfig(**COMMON | shape, num_attention_heads=8, num_experts_per_tok=2, dtype="bfloat16")
    config.num_key_value_heads = 8
    config.save_pretrained(folder / "config")
    byte_tokenizer().save_pretrained(folder / "config")
    vocabulary = wide(config.vocab_size, size)
    modules = {"embed_tokens": vocabulary, "lm_head": vocabulary, "norm": {"weight": torch.ones(size)}}
    matrix = linear(size, size)
    for layer in (f"layers.{index}" for index in range(4)):
        norms = {"input_layernorm": size, "post_attention_layernorm": size}
        norms |= {"self_attn.q_norm": size // 8, "self_attn.k_norm": size // 8}
        modules |= {f"{layer}.{name}": {"weight": torch.ones(length)} for name, length in norms.items()}
        modules[f"{layer}.mlp.gate"] = wide(experts, size)
        modules |= {f"{layer}.self_attn.{name}_proj": matrix for name in "qkvo"}
        for expert in range(experts):
            modules |= {f"{layer}.mlp.experts.{expert}.{name}_proj": matrix for name in ("gate", "up", "down")}
    tensors = {f"{module}.{name}": tensor for module, parts in modules.items() for name, tensor in parts.items()}
    return with_tensors(folder / "config", folder / "model", tensors, quantization_config=SECTIONS[linear])
