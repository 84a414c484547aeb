"""DeepSeek V3.2 and V4, Kimi, GLM-5 and MiniMax, as tiny checkpoints in the formats that they are published in.

Each packs the layers that the published one does, and announces that in its maker's spelling.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from support.checkpoints import stored_tensors
from support.packers import BlockFp8, CompressedTensors, ModelOpt, mxfp4_by_modelopt, with_tensors

BLOCK = 128
# Most matrices end in a partial block, and two ranks cut them inside one.
_SHAPE = {"hidden_size": 160, "moe_intermediate_size": 192, "n_routed_experts": 6, "num_experts_per_tok": 2}
_MLA = _SHAPE | {"intermediate_size": 192, "q_lora_rank": 160, "kv_lora_rank": 128}
_MLA |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 48}
SHAPES = {
    "deepseek-v3.2": _MLA,
    "deepseek-v4": _SHAPE | {"q_lora_rank": 160, "head_dim": 144, "o_lora_rank": 96},
    "glm-5": _MLA,
    "kimi": _MLA,
    "kimi-k2": _MLA,
    "minimax": {"hidden_size": 160, "intermediate_size": 192, "head_dim": 48, "num_local_experts": 6},
}
_DRAFT_FIELDS = {"deepseek-v3.2": "num_nextn_predict_layers", "glm-5": "num_nextn_predict_layers"}
_DRAFT_FIELDS["minimax"] = "num_mtp_modules"


def _fp8(weight):
    return BlockFp8((BLOCK, BLOCK)).pack("", weight)


def _fp8_by_powers_of_two(name, dtype, weight):
    tensors, twin = BlockFp8((BLOCK, BLOCK), scale_fmt="ue8m0").pack("", weight)
    return {"weight": tensors["weight"], name: tensors["weight_scale_inv"].to(dtype)}, twin


def _nvfp4(weight):
    return ModelOpt({".*": "NVFP4"}).pack("", weight)


def _int4(weight):
    """The library would round the twin too if it were given bfloat16, so only the scales are rounded, afterwards."""
    tensors, twin = CompressedTensors({".*": "W4A16"}, group=32).pack("", weight)
    scales = tensors["weight_scale"]
    levels = (twin / scales.repeat_interleave(32, 1)).round()
    return tensors | {"weight_scale": scales.bfloat16()}, levels * scales.bfloat16().repeat_interleave(32, 1)


class Published(NamedTuple):
    model: str
    packers: dict[str, Callable]
    """By a regular expression for the end of a module's name. The first that fits counts."""
    config: dict
    modelopt: dict | None = None
    """The section of hf_quant_config.json."""


def _in_each_layer(*entries):
    return [entry.format(layer) for layer in range(4) for entry in entries]


def _fp8_config(**fields):
    section = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2}
    return {"quantization_config": section | fields}


def _nvfp4_file(*excluded):
    return {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head", *excluded]}


def _nvfp4_config(*excluded):
    section = {"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    return {"quantization_config": section | {"ignore": excluded}}


_MLPS = r"mlp\..*(gate|up|down)_proj|\.w[123]"
_MLPS_AND_ATTENTION = rf"{_MLPS}|self_attn\.\w+_proj(_with_mqa)?|indexer\.(wq_b|wk)"
_ROUTED = r"\.experts\.\d+\.\w+"
_MLA_INPUTS = _in_each_layer(
    *(f"model.layers.{{}}.self_attn.{name}" for name in ("indexer*", "kv_a_proj_with_mqa", "q_a_proj", "q_b_proj"))
)
_V4_FP8 = {r"\.w[123]|\.w[qo]_[ab]|attn\.wkv": partial(_fp8_by_powers_of_two, "scale", torch.float8_e8m0fnu)}
_V4_MIX = {"quant_algo": "MIXED_PRECISION", "exclude_modules": ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"]}
_V4_MIX["quantized_layers"] = {key: {"quant_algo": "NVFP4"} for key in _in_each_layer("layers.{}.ffn.experts")}
_KIMI_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"0": {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}},
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
}
_MINIMAX_WIDE = _in_each_layer("model.layers.{}.block_sparse_moe.gate", "model.layers.{}.self_attn*")

FORMATS = {
    "deepseek-v3.2-fp8": Published(
        "deepseek-v3.2",
        {_MLPS_AND_ATTENTION: partial(_fp8_by_powers_of_two, "weight_scale_inv", torch.float32)},
        _fp8_config(scale_fmt="ue8m0"),
    ),
    "deepseek-v3.2-nvfp4": Published("deepseek-v3.2", {f"{_MLPS}|o_proj": _nvfp4}, {}, _nvfp4_file(*_MLA_INPUTS)),
    "deepseek-v4-fp4": Published(
        "deepseek-v4", {_ROUTED: mxfp4_by_modelopt} | _V4_FP8, _fp8_config(scale_fmt="ue8m0") | {"expert_dtype": "fp4"}
    ),
    "deepseek-v4-nvfp4": Published(
        "deepseek-v4", {_ROUTED: _nvfp4} | _V4_FP8, _fp8_config(**_V4_MIX) | {"expert_dtype": "fp4"}, _V4_MIX
    ),
    "kimi-int4": Published("kimi", {_ROUTED: _int4}, {"text_config": {"quantization_config": _KIMI_INT4}}),
    "kimi-nvfp4": Published(
        "kimi",
        {_MLPS: _nvfp4},
        _nvfp4_config("language_model.lm_head", *_in_each_layer("language_model.model.layers.{}.self_attn*")),
    ),
    "kimi-k2-fp8": Published("kimi-k2", {_MLPS_AND_ATTENTION: _fp8}, _fp8_config()),
    # Its list has the indexer's `weights_proj` under a name that no tensor has.
    "glm-5-fp8": Published(
        "glm-5",
        {_MLPS_AND_ATTENTION: _fp8},
        _fp8_config(
            modules_to_not_convert=_in_each_layer("model.layers.{}.mlp.gate", "model.layers.{}.self_attn.indexers_proj")
        ),
    ),
    "glm-5-nvfp4": Published(
        "glm-5", {_MLPS: _nvfp4}, {}, _nvfp4_file(*_MLA_INPUTS, *_in_each_layer("model.layers.{}.self_attn.o_proj"))
    ),
    "minimax-fp8": Published(
        "minimax",
        {_MLPS_AND_ATTENTION: _fp8},
        _fp8_config(fmt="float8_e4m3fn", modules_to_not_convert=["gate", "e_score_correction_bias", "lm_head"]),
    ),
    "minimax-nvfp4": Published("minimax", {_MLPS: _nvfp4}, _nvfp4_config(*_MINIMAX_WIDE), _nvfp4_file(*_MINIMAX_WIDE)),
}


class Copies(NamedTuple):
    quantized: Path
    twin: Path
    packed_weights: dict[str, int]
    """How many each packed module has."""
    draft_tensors: set[str]


def published_copies(tiny, folder, name):
    published = FORMATS[name]
    source = tiny(published.model, **SHAPES[published.model])
    stored, plain, packed_weights = {}, {}, {}
    for key, tensor in stored_tensors(source).items():
        if key.startswith("mtp."):
            continue
        module = key.removesuffix(".weight")
        packers = [packer for end, packer in published.packers.items() if re.search(f"({end})$", module)]
        if packers and "vision_tower" not in key:
            tensors, plain[key] = packers[0](_with_uneven_blocks(tensor))
            stored |= {f"{module}.{last_name}": each for last_name, each in tensors.items()}
            packed_weights[module] = tensor.numel()
        else:
            stored[key] = tensor.bfloat16() if key.endswith(".weight") else tensor
            plain[key] = stored[key].to(tensor.dtype)
    if name.endswith("nvfp4"):
        stored |= _kv_scales(stored)

    config = json.loads((source / "config.json").read_text())
    draft = _draft_layer(published.model, config.get("num_hidden_layers"), stored)
    fields = published.config | {"dtype": "bfloat16"}
    if "text_config" in fields:
        fields["text_config"] = config["text_config"] | fields["text_config"]
    if published.model in _DRAFT_FIELDS:
        fields[_DRAFT_FIELDS[published.model]] = 1
    quantized = with_tensors(source, folder / "quantized", stored | draft, **fields)
    if published.modelopt:
        (quantized / "hf_quant_config.json").write_text(json.dumps({"quantization": published.modelopt}))
    return Copies(quantized, with_tensors(source, folder / "twin", plain), packed_weights, set(draft))


def _with_uneven_blocks(weight):
    """Blocks of plain noise would all get the same power of two for a scale, and so hide a scale that is misplaced."""
    rows, columns = (torch.arange(size) // BLOCK for size in weight.shape)
    return weight * 0.5 ** ((rows[:, None] + 2 * columns) % 3)


def _kv_scales(tensors):
    attentions = {match[0] for name in tensors if (match := re.match(r".*\.self_attn\.", name))}
    return {f"{attention}{kind}_proj.{kind}_scale": torch.tensor(1.0) for attention in attentions for kind in "kv"}


def _draft_layer(model, layers, tensors):
    """A packed layer for multi-token prediction, with a matrix that no other layer has. Kimi has none."""
    if model.startswith("kimi"):
        return {}
    like, own = ("layers.1.", "mtp.0.") if model == "deepseek-v4" else ("model.layers.1.", f"model.layers.{layers}.")
    copies = {name.replace(like, own): tensor for name, tensor in tensors.items() if name.startswith(like)}
    return copies | {f"{own}eh_proj.weight": torch.ones(4, 8)}
