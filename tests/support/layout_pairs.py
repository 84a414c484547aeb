"""Pairs of parallel layouts. Tests run them on gloo, and gpu-check on NCCL.

gpu-check forms its groups from this list before it can import `transom`, so only the standard library is used here.
"""

from typing import NamedTuple

_OPTIONS = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "cp": "context_parallel_size",
    "dp": "data_parallel_size",
    "ep": "enable_expert_parallel",
    "layers": "pipeline_layer_partition",
    "block": "tokens_per_block",
}
_FOR_BOTH = {"dtype": "float32", "kv_cache_size": "2MiB", "max_num_tokens": 32, "max_batch_size": 4}


class LayoutPair(NamedTuple):
    """A tiny model by its name, and each side's layout in a few letters, such as "pp=3 layers=1,3,2 ep"."""

    model: str
    context: str
    generation: str
    quantization: str | None = None

    def __str__(self):
        model = f"{self.model} in {self.quantization}" if self.quantization else self.model
        return f"{model}: {self.context} to {self.generation}"

    def settings(self, role):
        words = (word.partition("=") for word in getattr(self, role).split())
        settings = _FOR_BOTH | {"tokens_per_block": 8} | {_OPTIONS[name]: value or True for name, _, value in words}
        return settings | ({"quantization": self.quantization} if self.quantization else {})

    def flags(self, role):
        named = ((name.replace("_", "-"), value) for name, value in self.settings(role).items())
        return [f"--{name}" if value is True else f"--{name}={value}" for name, value in named]


PAIRS = [
    LayoutPair("gemma3", "pp=3 layers=1,3,2", "tp=2 block=16"),
    LayoutPair("gemma3", "tp=2 block=16", "cp=2 block=4"),
    LayoutPair("gemma3", "dp=2", "pp=2 cp=2"),
    LayoutPair("gemma3", "pp=2 tp=2 block=4", "pp=3 layers=2,3,1"),
    LayoutPair("gpt-oss", "dp=2 ep", "cp=2 ep block=16"),
    LayoutPair("gpt-oss", "pp=2", "dp=2 tp=2 ep"),
    LayoutPair("gpt-oss", "tp=2 ep block=4", "cp=4 block=4", "fp8"),
    LayoutPair("deepseek-v3", "pp=3 block=16", "tp=2 cp=2"),
    LayoutPair("deepseek-v3", "pp=2 dp=2 ep", "dp=2 ep", "int8"),
    LayoutPair("qwen3.5", "pp=3 layers=2,1,1", "cp=2 block=16"),
    LayoutPair("qwen3.5", "tp=2", "pp=2 cp=2"),
    LayoutPair("nemotron-h", "pp=3", "dp=2 ep"),
    LayoutPair("gemma4", "pp=2", "pp=2 cp=2 block=16"),
    LayoutPair("glm-5", "pp=2 block=16", "cp=2 ep"),
    LayoutPair("deepseek-v4", "pp=2", "cp=2 ep block=16"),
]
