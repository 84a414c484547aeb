"""Finds where a checkpoint announces its quantization, and reads that as its maker means it."""

from dataclasses import replace
from typing import Any

from transom import TransomError
from transom.services.kernels.quantization.formats import ScaleType
from transom.services.models.quantization.compressed_tensors import CompressedTensors
from transom.services.models.quantization.methods import Awq, Fp8, Gptq
from transom.services.models.quantization.modelopt import ModelOpt
from transom.services.models.quantization.modules import ModuleSet
from transom.services.models.quantization.scheme import MXFP4, Quantization, Rule, Scheme

MODELOPT_FILE = "hf_quant_config.json"
_IN_CONFIG = "the config's quantization_config"


def read_quantization(config: dict[str, Any], modelopt: dict[str, Any], is_mxfp4_only: bool) -> Quantization:
    """`modelopt` is the content of MODELOPT_FILE, which some checkpoints have and say nothing in their config."""
    text_config = config.get("text_config") or {}
    section = config.get("quantization_config") or text_config.get("quantization_config")
    where = _IN_CONFIG
    if section and not isinstance(section, dict):
        raise TransomError(f"{where} = {section!r} is not supported")
    if not section and not modelopt:
        return Quantization(default_dtype="float32")

    section = section or {}
    method = section.get("quant_method")
    fp8_section = section if method == "fp8" else {}
    if "quant_algo" in section or "quantization" in section or (modelopt and method in (None, "modelopt")):
        method = "modelopt"
    if method == "modelopt" and modelopt:
        where, section = f"{MODELOPT_FILE}'s quantization", modelopt.get("quantization")
    elif method == "modelopt":
        section = section.get("quantization", section)

    if is_mxfp4_only and method != "mxfp4":
        raise TransomError(f"{where} has the method {method!r}, and {config['model_type']} supports only 'mxfp4'")
    match method:
        case "mxfp4" if is_mxfp4_only:
            return Quantization((Rule(Scheme("mxfp4", MXFP4), ModuleSet(["experts"])),))
        case "fp8":
            return _read_fp8(fp8_section, text_config | config)
        case "awq":
            return Awq.read(section, where).quantization()
        case "gptq":
            return Gptq.read(section, where).quantization()
        case "modelopt":
            converted = ModelOpt.read(section, where).quantization()
            if not fp8_section or any(rule.modules is None for rule in converted.rules):
                return converted
            # ModelOpt has converted the layers that it lists, in an FP8 checkpoint. The others are as they were.
            original = _read_fp8(fp8_section, text_config | config)
            return replace(converted, rules=converted.rules + original.rules, excluded=original.excluded)
        case "compressed-tensors":
            return CompressedTensors.read(section, where).quantization(_scale_type(text_config | config))
    raise TransomError(
        f"{where}.quant_method = {method!r} is not supported, "
        "only fp8, compressed-tensors, modelopt, awq, gptq, and mxfp4 for gpt_oss"
    )


def _read_fp8(section: dict[str, Any], config: dict[str, Any]) -> Quantization:
    """DeepSeek V4 gives the type of its experts beside the section, and not in it."""
    expert_dtype = config.get("expert_dtype")
    if expert_dtype not in (None, "fp8", "fp4"):
        raise TransomError(f"the config's expert_dtype = {expert_dtype!r} is not supported: it must be 'fp8' or 'fp4'")
    return Fp8.read({"expert_dtype": expert_dtype} | section, _IN_CONFIG).quantization()


def _scale_type(config: dict[str, Any]) -> ScaleType:
    dtype = config.get("dtype") or config.get("torch_dtype")
    return dtype if dtype in ("float32", "float16") else "bfloat16"
