"""LoRA adapters. On the wire, and in block keys, an adapter is the digest of its files. Names are for clients."""

from typing import Annotated

from pydantic import AfterValidator, Field

DIGEST_BYTES = 32
BASE = b""
"""Stands for the model without an adapter."""
MOST_ADAPTERS = 1024
MOST_NAME_CHARACTERS = 256
MOST_PATH_CHARACTERS = 1024


def _check_name(name: str) -> str:
    if not name or len(name) > MOST_NAME_CHARACTERS:
        raise ValueError(f"an adapter's name must have from 1 to {MOST_NAME_CHARACTERS} characters")
    if not name.isprintable() or name != name.strip():
        raise ValueError("an adapter's name must be printable, and have no space at either end")
    return name


def _check_path(path: str) -> str:
    if not path or len(path) > MOST_PATH_CHARACTERS or not path.isprintable():
        raise ValueError(f"an adapter's path must have from 1 to {MOST_PATH_CHARACTERS} printable characters")
    return path


AdapterName = Annotated[str, AfterValidator(_check_name)]
AdapterPath = Annotated[str, AfterValidator(_check_path)]
DigestOrBase = Annotated[bytes, Field(max_length=DIGEST_BYTES)]
