"""Block keys: a SHA-256 chain over the tokens, rooted at everything else that decides the KV."""

import json
from hashlib import sha256

from transom.proto.tokens import Tokens


def model_scope(model: dict[str, str]) -> bytes:
    return sha256(json.dumps(model, sort_keys=True).encode()).digest()


def block_keys(scope: bytes, tokens: Tokens, tokens_per_block: int) -> list[bytes]:
    """One key for each block, the last of which may be partial. A key covers all tokens up to its block."""
    data = tokens.tobytes()
    block_bytes = tokens_per_block * tokens.itemsize
    keys, key = [], scope
    for start in range(0, len(data), block_bytes):
        key = sha256(key + data[start : start + block_bytes]).digest()
        keys.append(key)
    return keys
