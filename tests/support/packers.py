"""Quantized checkpoints, whose tensors their makers' own libraries pack, each with an exactly dequantized twin.

A packer's `pack(name, weight)` returns a linear layer's tensors by their last name, and the weight that they stand
for. The libraries are imported on first use, since some take seconds.
"""

import copy
import json
import re
import sys
import warnings
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from support.checkpoints import edited_copy, stored_tensors

_LINEAR = re.compile(r"(.*(_proj(_with_mqa|_qkvz?|_[zab]|_ba)?|\.w[123]))\.weight")


def quantized_copies(source, folder, packer, wide=(), also=()):
    """Return a quantized copy of a checkpoint, and its twin.

    Modules whose names contain one of `wide` are left as they are. Those in `also` are packed though no projections.
    """
    packed, plain = {}, {}
    left_wide = []
    for key, tensor in stored_tensors(source).items():
        module = key.removesuffix(".weight")
        is_linear = _LINEAR.fullmatch(key) or module in also
        if is_linear and not any(part in key for part in wide):
            tensors, plain[key] = packer.pack(module, tensor.float())
            packed |= {f"{module}.{name}": each for name, each in tensors.items()}
        else:
            packed[key] = plain[key] = tensor
            left_wide += [module] if tensor.dim() == 2 else []
    quantized = with_tensors(source, folder / "quantized", packed)
    packer.announce(quantized, left_wide)
    return quantized, with_tensors(source, folder / "twin", plain)


def with_tensors(source, target, tensors, **config_fields):
    edited_copy(source, target, **config_fields)
    for file in target.glob("model*.safetensors*"):
        file.unlink()
    copies = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, target / "model.safetensors", {"format": "pt"})
    return target


def _announce_in_config(folder, section):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": section}))


class BlockFp8:
    """As DeepSeek and Qwen publish it, by transformers."""

    def __init__(self, block=(32, 64), **fields):
        from transformers import FineGrainedFP8Config

        self.config = FineGrainedFP8Config(weight_block_size=block, **fields)

    def pack(self, name, weight):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        owner = SimpleNamespace(quantization_config=self.config)
        rows, columns = weight.shape
        block_rows, block_columns = self.config.weight_block_size or weight.shape
        # transformers takes whole blocks only, while DeepSeek's files end in partial ones.
        padded = torch.nn.functional.pad(weight, (0, -columns % block_columns, 0, -rows % block_rows))
        codes, scales = Fp8Quantize(owner).convert({"linear.weight": padded}).values()
        twin = Fp8Dequantize(owner)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes[:rows, :columns], "weight_scale_inv": scales}, twin[:rows, :columns]

    def announce(self, folder, wide):
        _announce_in_config(folder, self.config.to_dict() | {"modules_to_not_convert": wide})


class CompressedTensors:
    """`presets` maps a regular expression for modules to the name of one of the library's schemes."""

    def __init__(self, presets, group=64):
        from compressed_tensors.compressors.format import infer_module_format
        from compressed_tensors.quantization import preset_name_to_scheme

        self.schemes = {}
        for pattern, preset in presets.items():
            name, _, strategy = preset.partition(" by ")
            scheme = preset_name_to_scheme(name, ["Linear" if pattern == ".*" else f"re:{pattern}"])
            if strategy:
                scheme.weights = scheme.weights.model_copy(update={"strategy": strategy, "group_size": None})
            if scheme.weights.strategy == "group":
                scheme.weights.group_size = group
            if scheme.weights.strategy == "block":
                scheme.weights.block_structure = [32, group]
            scheme.format = infer_module_format(torch.nn.Linear, scheme).value
            self.schemes[pattern] = scheme

    def pack(self, name, weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import fake_quantize
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        scheme = next(scheme for pattern, scheme in self.schemes.items() if re.match(pattern, name))
        arguments = scheme.weights
        rows, columns = weight.shape
        block_rows, block_columns = arguments.block_structure or (1, arguments.group_size or columns)
        blocks = weight.view(rows // block_rows, block_rows, -1, block_columns)
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        if arguments.strategy == "tensor":
            low, high = low.min().view(1), high.max().view(1)
        state = {"weight": weight}
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(low.min(), high.max())
        global_scale = state.get("weight_global_scale")
        scale, zero = calculate_qparams(low, high, arguments, global_scale)
        state |= {"weight_scale": scale, "weight_zero_point": zero}
        if scheme.input_activations is not None and scheme.input_activations.dynamic is not True:
            state["input_scale" if global_scale is None else "input_global_scale"] = torch.ones(1)
        twin = fake_quantize(weight, scale, zero, arguments, global_scale=global_scale)
        return BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme), twin

    def announce(self, folder, wide):
        from compressed_tensors.quantization import QuantizationConfig

        formats = {scheme.format for scheme in self.schemes.values()}
        config = QuantizationConfig(
            config_groups={f"group_{index}": scheme for index, scheme in enumerate(self.schemes.values())},
            format=formats.pop() if len(formats) == 1 else "mixed-precision",
            quantization_status="compressed",
            ignore=wide,
        )
        _announce_in_config(folder, config.model_dump(mode="json"))


class ModelOpt:
    """`algorithms` maps a regular expression for modules to a `quant_algo`. Only hf_quant_config.json announces it."""

    def __init__(self, algorithms):
        self.algorithms = algorithms
        self.layers = {}

    def pack(self, name, weight):
        with warnings.catch_warnings(
            action="ignore"
        ):  # of untested versions of transformers, which it does not use here
            from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

        algorithm = next(each for pattern, each in self.algorithms.items() if re.match(pattern, name))
        self.layers[name] = {"quant_algo": algorithm}
        if algorithm == "NVFP4":
            packed, scales, scale_2 = NVFP4QTensor.quantize(weight, 16)
            twin = packed.dequantize(scale=scales, double_scale=scale_2, block_sizes={-1: 16})
            tensors = {"weight_scale": scales, "weight_scale_2": scale_2}
        elif algorithm == "FP8_PB_WO":
            blocks = {-1: 128, -2: 128}
            packed, scales = FP8QTensor.quantize(weight, block_sizes=blocks)
            twin = packed.dequantize(scale=scales, block_sizes=blocks)
            tensors = {"weight_scale": scales[:, None, :, None]}
        else:
            packed, scales = FP8QTensor.quantize(weight, axis=None if algorithm == "FP8" else 0)
            twin = packed.dequantize(scale=scales)
            tensors = {"weight_scale": scales.squeeze()}
        return tensors | {"weight": packed._quantized_data, "input_scale": torch.tensor(1.0)}, twin

    def announce(self, folder, wide):
        section = {"quant_algo": "MIXED_PRECISION", "quantized_layers": self.layers}
        if len(self.algorithms) == 1:
            section = {"quant_algo": self.algorithms[".*"], "exclude_modules": [f"{module}*" for module in wide]}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": section}))


def mxfp4_by_modelopt(weight):
    """An expert's matrix as DeepSeek V4 stores it. ModelOpt packs it, and transformers says what its bytes mean."""
    with warnings.catch_warnings(action="ignore"):  # of untested versions of transformers
        from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    packed, exponents = MXFP4QTensor.quantize(weight, 32)
    codes = packed._quantized_data.view(torch.int8)
    scales = exponents.view(len(weight), -1).view(torch.float8_e8m0fnu)
    twin = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    assert (twin - weight).norm() < 0.15 * weight.norm()
    return {"weight": codes, "scale": scales}, twin


def modelopt_copies(source, folder, recipe):
    """Return what ModelOpt exports after calibrating a checkpoint by one of its recipes, and that export's twin."""
    with warnings.catch_warnings(action="ignore"):  # of untested versions of transformers
        from modelopt.torch import export, quantization

        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, experts_implementation="eager")
        tokens = torch.arange(128).view(2, -1)
        quantization.quantize(model, copy.deepcopy(getattr(quantization, recipe)), lambda it: it(tokens))
        export.export_hf_checkpoint(model, export_dir=folder / "quantized")

    exported = stored_tensors(folder / "quantized")
    plain = stored_tensors(source)
    for key, original in plain.items():
        if not exported[key].dtype.is_floating_point or exported[key].element_size() == 1:
            plain[key] = _modelopt_weight(exported, key)
            # This holds only if the tensors mean what `_modelopt_weight` takes them for.
            assert (plain[key] - original).norm() < 0.15 * original.norm()
    return folder / "quantized", with_tensors(source, folder / "twin", plain)


def _modelopt_weight(tensors, key):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes = tensors[key]
    is_stacked = codes.dim() == 3  # as only Llama 4's experts stay, with their inputs first
    scale_name = f"{key}_weight_scale" if is_stacked else f"{key}_scale"
    if codes.dtype != torch.uint8:
        return codes.float() * tensors[scale_name]
    codes, scales = (each.mT.contiguous() if is_stacked else each for each in (codes, tensors[scale_name]))
    packed = NVFP4QTensor(torch.Size([*codes.shape[:-1], 2 * codes.shape[-1]]), torch.float32, codes)
    weight = packed.dequantize(scale=scales, double_scale=tensors[f"{scale_name}_2"], block_sizes={-1: 16})
    return weight.mT if is_stacked else weight


def _integer_grid(weight, group_of_column, bits, is_symmetric):
    """What calibration hands to a packer: float16 scales and zero points, (rows, groups), and the weight on them."""
    groups = torch.stack([weight[:, group_of_column == group] for group in group_of_column.unique()], dim=1)
    top = 2**bits - 1
    low, high = groups.amin(2), groups.amax(2)
    scales = ((2 * groups.abs().amax(2) if is_symmetric else high - low) / top).half().float()
    # The first GPTQ format stores one less than the zero point, and so has no 0.
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if is_symmetric else (-low / scales).round().clamp(1, top)
    scale, zero = scales[:, group_of_column], zeros[:, group_of_column]
    return scales, zeros, ((weight / scale + zero).round().clamp(0, top) - zero) * scale


def _linear(weight):
    return SimpleNamespace(weight=weight, bias=None, out_features=len(weight), in_features=weight.shape[1])


def _package_folder(name):
    folder = Path(sys.prefix, "packers", name)
    if not folder.exists():
        pytest.skip(f"{name} is not installed; `make install` does that where it has a wheel")
    return folder


def _import_alone(path):
    """AutoAWQ and AutoGPTQ do not import beside transformers 5, but the modules that pack do."""
    spec = spec_from_file_location(path.stem, path)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def _awq_linear():
    package = module_from_spec(ModuleSpec("awq", None, is_package=True))
    package.__path__ = [str(_package_folder("awq"))]
    stand_ins = {"awq": package, "awq.modules.triton.gemm": None}
    stand_ins["awq.utils.utils"] = SimpleNamespace(get_best_device=lambda: "cpu")
    with pytest.MonkeyPatch.context() as patch:
        for name, module in stand_ins.items():
            patch.setitem(sys.modules, name, module)
        return _import_alone(Path(package.__path__[0], "modules", "linear", "gemm.py")).WQLinear_GEMM


@cache
def _gptq_linear():
    import transformers.pytorch_utils  # noqa: F401, which it uses without importing

    return _import_alone(_package_folder("auto_gptq") / "nn_modules" / "qlinear" / "qlinear_cuda.py").QuantLinear


class Awq:
    def __init__(self, group=64):
        self.group = group

    def pack(self, name, weight):
        scales, zeros, twin = _integer_grid(weight, torch.arange(weight.shape[1]) // self.group, 4, False)
        packed = _awq_linear().from_linear(_linear(twin), 4, self.group, scales=scales.T, zeros=zeros.T)
        return packed.state_dict(), twin

    def announce(self, folder, wide):
        section = {"quant_method": "awq", "bits": 4, "group_size": self.group, "version": "GEMM", "zero_point": True}
        _announce_in_config(folder, section | {"modules_to_not_convert": wide})


class Gptq:
    """`order_by` gives the seed of a module's act-order from its name. None is for no act-order."""

    def __init__(self, bits=4, group=64, is_symmetric=True, order_by=None):
        self.bits, self.group, self.is_symmetric, self.order_by = bits, group, is_symmetric, order_by

    def pack(self, name, weight):
        rows, columns = weight.shape
        group_of_column = torch.arange(columns) // (columns if self.group == -1 else self.group)
        if self.order_by:
            generator = torch.Generator().manual_seed(self.order_by(name))
            group_of_column = group_of_column[torch.randperm(columns, generator=generator)]
        scales, zeros, twin = _integer_grid(weight, group_of_column, self.bits, self.is_symmetric)
        packed = _gptq_linear()(self.bits, self.group, columns, rows, bias=False)
        packed.pack(_linear(twin), scales, zeros, group_of_column.int())
        return packed.state_dict() | {"scales": packed.scales.half()}, twin

    def announce(self, folder, wide):
        section = {"quant_method": "gptq", "bits": self.bits, "group_size": self.group, "sym": self.is_symmetric}
        exceptions = {f"-:{re.escape(module)}$": {} for module in wide}
        _announce_in_config(folder, section | {"desc_act": bool(self.order_by), "dynamic": exceptions})


def mxfp4_copies(source, folder):
    """The same for gpt-oss. Packing needs a GPU, so the bytes are random, and transformers says what they mean."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)
    plain = stored_tensors(source)
    packed = {name: tensor for name, tensor in plain.items() if tensor.dim() < 3}
    for name in sorted(plain.keys() - packed.keys()):
        experts, inputs, outputs = plain[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], generator=generator, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    quantized = with_tensors(source, folder / "quantized", packed, quantization_config={"quant_method": "mxfp4"})
    return quantized, with_tensors(source, folder / "twin", plain)
