"""The config of NVIDIA's Model Optimizer, which has much the same fields in config.json and hf_quant_config.json."""

from collections import defaultdict
from typing import Literal

from pydantic import Field

from transom.services.models.quantization.modules import OUTPUT_HEAD, ModuleSet
from transom.services.models.quantization.scheme import NVFP4, Quantization, Rule, Scheme, fp8_scheme
from transom.services.models.quantization.sections import Section

_Algorithm = Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4"]
_SCHEMES = {
    "FP8": fp8_scheme(None, rounds_activations=True),
    "FP8_PER_CHANNEL_PER_TOKEN": fp8_scheme(None, rounds_activations=True),
    "FP8_PB_WO": fp8_scheme((128, 128), rounds_activations=False),
    "NVFP4": Scheme("nvfp4", NVFP4),
    "W4A16_NVFP4": Scheme("nvfp4", NVFP4),
}


class _Layer(Section):
    quant_algo: _Algorithm


class ModelOpt(Section):
    quant_algo: Literal[_Algorithm, "MIXED_PRECISION"] | None = None
    """None if only KV is quantized."""
    quantized_layers: dict[str, _Layer] = Field(default_factory=dict)
    exclude_modules: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: object = None

    def quantization(self) -> Quantization:
        modules_by_algorithm = defaultdict(list)
        for module, layer in self.quantized_layers.items():
            modules_by_algorithm[layer.quant_algo].append(module)
        rules = [Rule(_SCHEMES[algorithm], ModuleSet(modules)) for algorithm, modules in modules_by_algorithm.items()]
        excluded = [*self.exclude_modules, *self.ignore]
        if self.quant_algo in _SCHEMES:
            rules.append(Rule(_SCHEMES[self.quant_algo]))
            excluded += OUTPUT_HEAD
        return Quantization(tuple(rules), ModuleSet(excluded), self._has_fp8_kv())

    def _has_fp8_kv(self) -> bool:
        scheme = self.kv_cache_scheme
        if isinstance(scheme, dict):
            return (scheme.get("num_bits"), scheme.get("type")) == (8, "float")
        return "FP8" in (scheme, self.kv_cache_quant_algo)
