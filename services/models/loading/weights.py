"""Reads safetensors files, under Llama's names for the tensors whatever the architecture."""

import hashlib
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from transom import TransomError
from transom.services.models.loading import mxfp4

_PREFIXES = re.compile(r"^(language_model\.|model\.|transformer\.)+")
_GPT_NEO_NAMES = {
    "wte": "embed_tokens",
    "wpe": "embed_positions",
    "h": "layers",
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "ln_f": "norm",
    "attn": "self_attn",
    "attention": None,
    "out_proj": "o_proj",
    "c_fc": "up_proj",
    "c_proj": "down_proj",
}
# The vision half of a multimodal checkpoint, and constants that older files store.
_NOT_WEIGHTS = re.compile(r"^(vision_tower|multi_modal_projector)\.|(inv_freq|self_attn\.(masked_)?bias)$")
_FLOAT_TYPES = ("F32", "BF16", "F16", "F64")


class _Entry(NamedTuple):
    path: Path
    stored_name: str
    shape: tuple[int, ...]
    dtype: str


class Weights:
    """Keeps track of what was asked for, so that a tensor that the decoder has no use for is an error."""

    def __init__(self, paths: list[Path]) -> None:
        self._entries: dict[str, _Entry] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for stored_name in file.keys():  # noqa: SIM118
                        header = file.get_slice(stored_name)
                        entry = _Entry(path, stored_name, tuple(header.get_shape()), header.get_dtype())
                        self._entries[_plain_name(stored_name)] = entry
            except (SafetensorError, OSError) as error:
                raise TransomError(f"{path} is not a valid safetensors file: {error}") from None
        self._unused = {name for name in self._entries if not _NOT_WEIGHTS.search(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def read(self, name: str, *shape: int, dtypes: tuple[str, ...] = _FLOAT_TYPES) -> Tensor:
        """A view of the file, which stays mapped until the view is dropped. Copy what you keep."""
        if (entry := self._entries.get(name)) is None:
            raise TransomError(f"the checkpoint has no tensor {name}")
        if entry.dtype not in dtypes:
            reason = "quantized weights are not supported" if dtypes is _FLOAT_TYPES else f"it must be {dtypes[0]}"
            raise TransomError(f"{entry.stored_name} is {entry.dtype}; {reason}")
        if entry.shape != shape:
            raise TransomError(f"{entry.stored_name} has shape {entry.shape}, but the config says {shape}")
        self._unused.discard(name)
        with safe_open(entry.path, "pt") as file:
            tensor: Tensor = file.get_tensor(entry.stored_name)
        return tensor

    def experts(self, name: str, count: int, outputs: int, inputs: int) -> Callable[[int, slice, slice], Tensor]:
        """Gives some outputs and inputs of one of the matrices that gpt-oss stores together, in MXFP4 or not."""
        if f"{name}_blocks" not in self:
            plain = self.read(name, count, inputs, outputs).mT
            return lambda expert, rows, columns: plain[expert, rows, columns]
        shape = (count, outputs, -(-inputs // mxfp4.GROUP))
        blocks = self.read(f"{name}_blocks", *shape, mxfp4.GROUP // 2, dtypes=("U8",))
        scales = self.read(f"{name}_scales", *shape, dtypes=("U8",))
        return lambda expert, rows, columns: mxfp4.dequantize(blocks[expert, rows], scales[expert, rows], columns)

    def skip(self, *prefixes: str) -> None:
        self._unused = {name for name in self._unused if not name.startswith(prefixes)}

    def refuse_unused(self) -> None:
        if self._unused:
            name = self._entries[min(self._unused)].stored_name
            raise TransomError(f"the checkpoint's tensor {name} is not supported: its config has no place for it")


def _plain_name(stored_name: str) -> str:
    parts = (_GPT_NEO_NAMES.get(part, part) for part in _PREFIXES.sub("", stored_name).split("."))
    return ".".join(filter(None, parts))


def fingerprint(paths: list[Path]) -> str:
    """A digest of every byte of the weights. It does not depend on the folder that they are in."""

    def digest(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with ThreadPoolExecutor() as threads:
        return hashlib.sha256(b"".join(threads.map(digest, paths))).hexdigest()[:32]
