"""Reads PEFT's adapter_config.json, and refuses by name whatever is more than plain LoRA."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Generic, TypeVar

import regex
from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, PositiveInt, ValidationError

from transom import TransomError

_Value = TypeVar("_Value")

# These say where an adapter came from or how it was trained. PEFT computes the same whatever they are.
_WITHOUT_EFFECT = frozenset(
    {
        *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "runtime_config"),
        *("lora_dropout", "eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
        *("megatron_core", "qalora_group_size", "layers_pattern"),
        # PEFT overrides this for a linear layer.
        "fan_in_fan_out",
        # It only adds tensors for the embedding, which are refused.
        "ensure_weight_tying",
    }
)
_SUPPORTED_VALUES: Mapping[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "bias": (None, "none"),
    # The others, such as PiSSA, take the adapter's first value out of the base model's weights.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_MATCH_SECONDS = 1.0
_OrEmpty = BeforeValidator(lambda given: given or {})


class LoraConfig(BaseModel, frozen=True):
    """The fields that decide the result. A module goes by its whole name, such as `model.layers.0.mlp.up_proj`."""

    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: Annotated[dict[str, PositiveInt], _OrEmpty] = Field(default_factory=dict)
    alpha_pattern: Annotated[dict[str, FiniteFloat], _OrEmpty] = Field(default_factory=dict)
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None

    @cached_property
    def _ranks(self) -> "_Overrides[int]":
        return _Overrides(self.rank_pattern, self.r)

    @cached_property
    def _alphas(self) -> "_Overrides[float]":
        return _Overrides(self.alpha_pattern, self.lora_alpha)

    def rank_of(self, module: str) -> int:
        return self._ranks.value_of(module)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = self._alphas.value_of(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def field_that_leaves_out(self, module: str) -> str | None:
        """PEFT would not load a tensor of such a module."""
        if self.exclude_modules and _names(self.exclude_modules, module):
            return "exclude_modules"
        targets = self.target_modules
        if targets is None or targets == "all-linear" or (isinstance(targets, list) and module in targets):
            return None
        if not _names(targets, module):
            return "target_modules"
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        if layers and not any(f".{layer}." in module for layer in layers):
            return "layers_to_transform"
        return None


def parse_config(raw: Mapping[str, Any]) -> LoraConfig:
    """A field that is not known here may change the result, so it must be null, false or empty."""
    for name, supported in _SUPPORTED_VALUES.items():
        if raw.get(name) not in supported:
            raise _unsupported(name, raw.get(name))
    if raw.get("target_parameters"):
        raise TransomError("its config's target_parameters is not supported, so routed experts cannot be adapted")
    known = _WITHOUT_EFFECT.union(_SUPPORTED_VALUES, LoraConfig.model_fields)
    for name, value in raw.items():
        if value and name not in known:
            raise _unsupported(name, value)
    try:
        return LoraConfig.model_validate(raw)
    except ValidationError as error:
        fault = error.errors()[0]
        raise TransomError(f"its config's {fault['loc'][0]} is not valid: {fault['msg']}") from None


def _unsupported(name: str, value: object) -> TransomError:
    return TransomError(f"its config's {name} = {value!r:.200} is not supported")


class _Overrides(Generic[_Value]):
    """A value by module. A config may have a pattern for each of hundreds of modules, so each is compiled once."""

    def __init__(self, patterns: Mapping[str, _Value], default: _Value) -> None:
        self._patterns = patterns
        self._default = default
        self._compiled = {pattern: _compile(pattern, after=r"(.*\.)?") for pattern in patterns}
        self._found: dict[str, _Value] = {}

    def value_of(self, module: str) -> _Value:
        if module not in self._found:
            matching = (pattern for pattern, compiled in self._compiled.items() if _matches(compiled, module))
            self._found[module] = self._patterns.get(next(matching, module), self._default)
        return self._found[module]


def _names(modules: list[str] | str, module: str) -> bool:
    """A string is a regular expression for whole names, and a list has their last parts."""
    if isinstance(modules, str):
        return _matches(_compile(modules), module)
    return f".{module}".endswith(tuple(f".{ending}" for ending in modules))


def _compile(pattern: str, after: str = "") -> "regex.Pattern[str]":
    try:
        return regex.compile(f"{after}({pattern})")
    except regex.error as error:
        raise _unusable(pattern, error) from None


def _matches(compiled: "regex.Pattern[str]", module: str) -> bool:
    try:
        return compiled.fullmatch(module, timeout=_MATCH_SECONDS, concurrent=True) is not None
    except TimeoutError as error:
        raise _unusable(compiled.pattern, error) from None


def _unusable(pattern: str, error: Exception) -> TransomError:
    return TransomError(f"its config's pattern {pattern!r:.200} cannot be used: {error}")
