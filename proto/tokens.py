"""Token ids travel as little-endian int32, the layout that they have in memory."""

from array import array
from collections.abc import Iterable
from typing import Annotated, TypeAlias

import numpy as np
from pydantic import AfterValidator

Tokens: TypeAlias = "array[int]"
BYTES_PER_TOKEN = 4


def _whole_tokens(data: bytes) -> bytes:
    if len(data) % BYTES_PER_TOKEN:
        raise ValueError("token bytes must be a multiple of 4")
    return data


TokenBytes = Annotated[bytes, AfterValidator(_whole_tokens)]


def token_buffer(source: bytes | Iterable[int]) -> Tokens:
    return array("i", source)


def token_outside(tokens: Tokens, vocab_size: int) -> int | None:
    """The first id that is not in the vocabulary, if there is one."""
    ids = np.frombuffer(tokens, np.int32)
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    return int(outside[0]) if len(outside) else None
