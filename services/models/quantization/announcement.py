"""Finds where a checkpoint announces its quantization, and reads that as its maker means it."""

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
            return Fp8.read(section, where).quantization()
        case "awq":
            return Awq.read(section, where).quantization()
        case "gptq":
            return Gptq.read(section, where).quantization()
        case "modelopt":
            return ModelOpt.read(section, where).quantization()
        case "compressed-tensors":
            return CompressedTensors.read(section, where).quantization(_scale_type(text_config | config))
    raise TransomError(
        f"{where}.quant_method = {method!r} is not supported, "
        "only fp8, compressed-tensors, modelopt, awq, gptq, and mxfp4 for gpt_oss"
    )


def _scale_type(config: dict[str, Any]) -> ScaleType:
    dtype = config.get("dtype") or config.get("torch_dtype")
    return dtype if dtype in ("float32", "float16") else "bfloat16"
