"""From a prompt's text to the tokens that the workers get: all of them, or only the last."""

from collections.abc import Sequence
from hashlib import sha256

from transom.proto.images import Tile
from transom.proto.prompt import Prompt
from transom.proto.tokens import token_buffer
from transom.services.router.api.limits import MAX_TOKENIZED_TOKENS
from transom.services.router.errors import LimitError
from transom.services.router.pipeline.served_model import ServedModel

AS_MANY_AS_FIT = -1
"""A value of `truncate_prompt_tokens`."""


def encode_whole(text: str, model: ServedModel, add_special_tokens: bool) -> list[int]:
    """Tokenize a text that need not fit the context, since it is only to be counted or shortened."""
    most_tokens = max(MAX_TOKENIZED_TOKENS, model.max_model_len)
    if not model.is_surely_longer(text, most_tokens):
        tokens = model.tokenizer.encode(text, add_special_tokens)
        if len(tokens) <= most_tokens:
            return tokens
    raise LimitError(f"the text has more than the limit of {most_tokens} tokens")


def truncated_length(truncate_prompt_tokens: int, max_tokens: int, model: ServedModel) -> int:
    """Tell how many of a prompt's tokens are kept before a reply of `max_tokens`."""
    if truncate_prompt_tokens != AS_MANY_AS_FIT:
        return truncate_prompt_tokens
    # If the reply alone is too long, the check of the prompt says so.
    return max(1, model.max_model_len - max_tokens)


def truncate(tokens: list[int], length: int, kept_at_start: int = 0) -> list[int]:
    """Shorten a prompt to `length` tokens, by dropping the earliest that follow its first `kept_at_start`."""
    excess = max(0, len(tokens) - length)
    start = min(kept_at_start, length)
    return tokens[:start] + tokens[start + excess :]


def truncate_between_tiles(tokens: list[int], tiles: list[Tile], length: int) -> tuple[list[int], list[Tile]]:
    """Keep at most the last `length` tokens, and their tiles. A tile that would be cut is dropped whole."""
    excess = max(0, len(tokens) - length)
    cut = max([excess, *(tile.end for tile in tiles if tile.start < excess)])
    return tokens[cut:], [tile.model_copy(update={"start": tile.start - cut}) for tile in tiles if tile.start >= cut]


def salted_prompt(tokens: list[int], cache_salt: str, tiles: Sequence[Tile] = ()) -> Prompt:
    salt = sha256(cache_salt.encode()).digest() if cache_salt else b""
    return Prompt(token_buffer(tokens), salt, tuple(tiles))
