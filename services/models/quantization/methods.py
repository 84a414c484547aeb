"""The configs of the methods that have one scheme for the whole model: FP8, AWQ and GPTQ."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field, PositiveInt

from transom.services.kernels.quantization.formats import Element, WeightFormat
from transom.services.models.quantization.modules import OUTPUT_HEAD, ModuleSet
from transom.services.models.quantization.scheme import MXFP4, Quantization, Rule, Scheme, Storage, fp8_scheme
from transom.services.models.quantization.sections import LOWER_CASE, Group, GroupOrRow, Section


class Fp8(Section):
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    expert_dtype: Literal["fp8", "fp4"] = "fp8"
    """With "fp4" the routed experts are MXFP4, as DeepSeek V4's are."""
    weight_block_size: tuple[PositiveInt, Group] | None = None
    modules_to_not_convert: tuple[str, ...] = ()
    ignored_layers: tuple[str, ...] = ()

    def quantization(self) -> Quantization:
        rules = [Rule(fp8_scheme(self.weight_block_size, rounds_activations=True))]
        if self.expert_dtype == "fp4":
            rules.insert(0, Rule(Scheme("mxfp4", MXFP4), ModuleSet(["experts"])))
        return Quantization(tuple(rules), ModuleSet([*OUTPUT_HEAD, *self.modules_to_not_convert, *self.ignored_layers]))


class Awq(Section):
    bits: Literal[4] = 4
    group_size: GroupOrRow = 128
    zero_point: Literal[True] = True
    version: Annotated[Literal["gemm"], LOWER_CASE] = "gemm"
    format: Annotated[Literal["gemm"], LOWER_CASE] = "gemm"
    modules_to_not_convert: tuple[str, ...] = ()

    def quantization(self) -> Quantization:
        scheme = Scheme("awq", WeightFormat("int4", self.group_size, "float16", has_zeros=True))
        excluded = ModuleSet([*OUTPUT_HEAD, *self.modules_to_not_convert])
        return Quantization((Rule(scheme),), excluded, default_dtype="float16")


class _GptqOverride(Section):
    bits: Literal[4, 8] = 4
    group_size: GroupOrRow = 128
    sym: bool = True


class Gptq(_GptqOverride):
    bits: Literal[4, 8]
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], LOWER_CASE] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = False
    lm_head: bool = False
    meta: dict[str, object] = Field(default_factory=dict)
    dynamic: dict[str, _GptqOverride] = Field(default_factory=dict)
    """GPTQModel's exceptions, by regular expression. After `-:` they are wide."""

    def quantization(self) -> Quantization:
        rules = []
        # Qwen lists the embedding among the exceptions, but those only change layers that GPTQ has packed.
        excluded = ["embed_tokens"] if self.lm_head else ["embed_tokens", *OUTPUT_HEAD]
        for pattern, override in self.dynamic.items():
            if pattern.startswith("-:"):
                excluded.append(f"re:{pattern.removeprefix('-:')}")
            else:
                scheme = self.model_copy(update=override.model_dump(exclude_unset=True))._scheme()
                rules.append(Rule(scheme, ModuleSet([f"re:{pattern.removeprefix('+:')}"])))
        return Quantization((*rules, Rule(self._scheme())), ModuleSet(excluded), default_dtype="float16")

    def _scheme(self) -> Scheme:
        element: Element = "int4" if self.bits == 4 else "int8"
        storage: Storage = self.checkpoint_format
        if storage == "gptq" and "gptqmodel" in str(self.meta.get("quantizer")):
            storage = "gptqmodel"
        return Scheme(storage, WeightFormat(element, self.group_size, "float16", not self.sym))
