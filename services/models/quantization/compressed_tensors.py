"""The config of compressed-tensors, which llm-compressor writes."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveInt

from transom import TransomError
from transom.services.kernels.quantization.formats import Element, ScaleType, WeightFormat
from transom.services.models.quantization.modules import ModuleSet
from transom.services.models.quantization.scheme import NVFP4, Quantization, Rule, Scheme, fp8_scheme
from transom.services.models.quantization.sections import Group, GroupOrRow, Section

_Format = Literal["pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized"]


def _no_transforms(config: dict[str, Any]) -> dict[str, Any]:
    if config:
        raise ValueError("inputs would have to be rotated")
    return config


class _Numbers(Section):
    num_bits: int = 8
    type: Literal["int", "float"] = "int"


class _Weights(_Numbers):
    num_bits: Literal[4, 8] = 8
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block", "tensor_group"] = "tensor"
    group_size: GroupOrRow = None
    block_structure: tuple[PositiveInt, Group] | None = None


class _ConfigGroup(Section):
    targets: list[str]
    weights: _Weights | None = None
    input_activations: _Numbers | None = None
    format: Literal[_Format, "dense"] | None = None


class _Sparsity(Section):
    format: Literal["dense"] = "dense"


class CompressedTensors(Section):
    format: Literal[_Format, "mixed-precision", "dense"] = "dense"
    config_groups: dict[str, _ConfigGroup] = Field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    kv_cache_scheme: _Numbers | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: Annotated[dict[str, Any], AfterValidator(_no_transforms)] = Field(default_factory=dict)

    def quantization(self, dtype: ScaleType) -> Quantization:
        """A group's scale is stored in the model's `dtype`."""
        by_name = []
        by_pattern: dict[str, Scheme] = {}
        by_class = []
        for name, group in self.config_groups.items():
            if group.weights is None:
                continue
            scheme = _scheme(name, group.weights, group.input_activations, group.format or self.format, dtype)
            names = [target for target in group.targets if not target.startswith("re:")]
            embeddings = ["embed_tokens", "embeddings"] if "Embedding" in names else []
            by_name.append(Rule(scheme, ModuleSet([*names, *embeddings])))
            by_pattern |= {target: scheme for target in group.targets if target.startswith("re:")}
            if "Linear" in names:
                by_class.append(Rule(scheme))
        # Where targets overlap, this is the order in which the library tries them.
        patterns = (Rule(by_pattern[target], ModuleSet([target])) for target in sorted(by_pattern))
        has_fp8_kv_scales = self.kv_cache_scheme == _Numbers(num_bits=8, type="float")
        return Quantization((*by_name, *patterns, *by_class), ModuleSet(self.ignore), has_fp8_kv_scales)


def _scheme(name: str, weights: _Weights, inputs: _Numbers | None, stored_as: str, dtype: ScaleType) -> Scheme:
    # Activations of 4 bits stay wide, since no supported device multiplies them.
    rounds_activations = inputs is not None and (inputs.num_bits, inputs.type) == (8, weights.type)
    element: Element = "int4" if weights.num_bits == 4 else "int8"
    group = weights.group_size
    integers = WeightFormat(element, group, dtype if group else "float32", has_zeros=not weights.symmetric)
    integers = replace(integers, rounds_activations=rounds_activations)
    block = weights.block_structure or (group and (1, group)) or None

    match weights.type, weights.num_bits, stored_as:
        case "float", 8, "float-quantized" | "naive-quantized" if weights.symmetric:
            return fp8_scheme(block, rounds_activations)
        case "float", 4, "nvfp4-pack-quantized" if weights.symmetric and group == NVFP4.group:
            return Scheme("nvfp4", NVFP4)
        case "int", _, "pack-quantized" if weights.strategy in ("tensor", "channel", "group"):
            return Scheme("packed", integers)
        case "int", _, "int-quantized" | "naive-quantized" if weights.strategy in ("tensor", "channel", "group"):
            return Scheme("int", integers)
    kind = f"{'' if weights.symmetric else 'asymmetric '}{weights.type}{weights.num_bits} by {weights.strategy}"
    raise TransomError(f"the config's quantization_config has {kind} as {stored_as} in {name}, which is not supported")
