"""Finds an adapter's two files, and reads its tensors without torch.

Each byte is read once, into memory, and hashed there. So the digest is of what is used, whatever becomes of the files.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from huggingface_hub import snapshot_download
from pydantic import BaseModel, NonNegativeInt

from transom import TransomError
from transom.services.models.adapters.adapter import HostTensor
from transom.services.models.loading.checkpoint import ADAPTER_CONFIG, NoProgress, hub_errors

WEIGHTS_FILE = "adapter_model.safetensors"
_PICKLED_FILE = "adapter_model.bin"
_MOST_JSON_BYTES = 16 << 20
_LENGTH_BYTES = 8
# NumPy has no bfloat16, so those are kept as their bits.
_DTYPES: Mapping[str, np.dtype[Any]] = {
    "F32": np.dtype("float32"),
    "F16": np.dtype("float16"),
    "BF16": np.dtype("uint16"),
}
_BFLOAT16_EXPONENT = 0x7F80


class Entry(BaseModel):
    """What a safetensors file's header says of a tensor."""

    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


class Header(NamedTuple):
    content: bytes
    entries: Mapping[str, Entry]
    """In the order of their data."""


def find_folder(source: str) -> Path:
    """`source` is a folder, or a name on the Hugging Face hub."""
    folder = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises for an unknown user)
    if not folder.is_dir():
        with hub_errors(source, None):
            wanted = [ADAPTER_CONFIG, WEIGHTS_FILE]
            folder = Path(snapshot_download(source, allow_patterns=wanted, tqdm_class=NoProgress))
    if not (folder / ADAPTER_CONFIG).is_file():
        raise TransomError(f"it has no {ADAPTER_CONFIG}")
    if not (folder / WEIGHTS_FILE).is_file():
        raise TransomError(f"it has no {WEIGHTS_FILE}; a pickled {_PICKLED_FILE} is not supported")
    return folder


def read_raw_config(folder: Path) -> dict[str, Any]:
    path = folder / ADAPTER_CONFIG
    if path.stat().st_size > _MOST_JSON_BYTES:
        raise TransomError(f"its {ADAPTER_CONFIG} has more than {_MOST_JSON_BYTES:,} bytes")
    try:
        raw = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise TransomError(f"its {ADAPTER_CONFIG} is not valid JSON: {error}") from None
    if not isinstance(raw, dict):
        raise TransomError(f"its {ADAPTER_CONFIG} does not hold a JSON object")
    return raw


def read_header(file: BinaryIO) -> Header:
    """The safetensors library would open the file again, or copy all of it while it holds the GIL."""
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if length > _MOST_JSON_BYTES:
        raise _invalid("its header is too long")
    content = file.read(length)
    try:
        described = json.loads(content).items()
        entries = {name: Entry.model_validate(fields) for name, fields in described if name != "__metadata__"}
    except (ValueError, AttributeError, RecursionError):
        raise _invalid("its header cannot be read") from None
    in_order = dict(sorted(entries.items(), key=lambda item: item[1].data_offsets))
    _check_extents(in_order, os.fstat(file.fileno()).st_size - file.tell())
    return Header(content, in_order)


def read_tensors(file: BinaryIO, header: Header, raw_config: Mapping[str, Any]) -> tuple[dict[str, HostTensor], bytes]:
    """Read what follows the header. Also returns the digest, which ignores the config's spacing and encoding."""
    digest = hashlib.sha256(json.dumps(raw_config).encode() + header.content)
    tensors = {}
    for name, entry in header.entries.items():
        tensor = np.empty(entry.shape, _DTYPES[entry.dtype])
        content = tensor.reshape(-1).view(np.uint8).data
        if file.readinto(content) < tensor.nbytes:  # type: ignore[attr-defined]
            raise _invalid("it has become shorter")
        if not _is_finite(tensor):
            raise TransomError(f"its tensor {name} is not finite")
        digest.update(content)
        tensors[name] = tensor
    return tensors, digest.digest()


def _check_extents(entries: Mapping[str, Entry], data_bytes: int) -> None:
    end = 0
    for name, entry in entries.items():
        if entry.dtype not in _DTYPES:
            raise TransomError(f"its tensor {name} is {entry.dtype}; it must be {' or '.join(_DTYPES)}")
        start = end
        end += prod(entry.shape) * _DTYPES[entry.dtype].itemsize
        if entry.data_offsets != (start, end):
            raise _invalid(f"the offsets of {name} are wrong")
    if end != data_bytes:
        raise _invalid(f"its header describes {end:,} bytes, and {data_bytes:,} follow")


def _is_finite(tensor: HostTensor) -> bool:
    if tensor.dtype == _DTYPES["BF16"]:
        return bool((tensor & _BFLOAT16_EXPONENT != _BFLOAT16_EXPONENT).all())
    return bool(np.isfinite(tensor).all())


def _invalid(cause: str) -> TransomError:
    return TransomError(f"its {WEIGHTS_FILE} is not a valid safetensors file: {cause}")
