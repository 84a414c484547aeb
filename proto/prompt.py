"""A prompt: all that a request contributes to the values in the KV cache, and to who may share them."""

from dataclasses import dataclass

from transom.proto.adapters import BASE
from transom.proto.images import Tile
from transom.proto.tokens import Tokens


@dataclass(frozen=True)
class Prompt:
    """Whatever changes a request's KV belongs here, so that `kvcache.keys.prompt_keys` puts it in the block keys."""

    tokens: Tokens
    salt: bytes = b""
    """Only prompts with the same salt share KV."""
    tiles: tuple[Tile, ...] = ()
    """Those of its images, in the order of their tokens."""
    adapter: bytes = BASE
    """The digest of the LoRA adapter that it runs with."""
