"""The model's tokenizer: whole texts to tokens and back, and what a single token stands for."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from transom.services.models.loading.tokenizer import load_tokenizer
from transom.services.router.errors import ApiError
from transom.services.router.text.long_texts import encode_in_pieces

# How SentencePiece spells a space, and a byte for which it has no other piece.
_SPACE_MARKER = "\u2581"
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# The steps of the decoders that spell a token the same after any text: byte-level BPE's, and SentencePiece's.
_CONTEXT_FREE_DECODERS = (
    ["ByteLevel"],
    ["Replace", "ByteFallback", "Fuse"],
    ["Replace", "ByteFallback", "Fuse", "Strip"],
)
REPLACEMENT = "\ufffd"
"""What a decoder writes for bytes that are not a whole character."""
# A text that cannot fit is refused unread.
_CHARACTERS_ALWAYS_READ = 1 << 20
_CHARACTERS_PER_TOKEN = 32
# At once is faster, and up to this size it fits a preprocessor's memory.
_BYTES_TOKENIZED_AT_ONCE = 448 << 10


class Tokenizer:
    """Converts between text and the tokens of the checkpoint in `folder`."""

    def __init__(self, folder: Path, max_model_len: int = 0) -> None:
        self._max_characters = max(_CHARACTERS_ALWAYS_READ, _CHARACTERS_PER_TOKEN * max_model_len)
        self.pretrained: Any = load_tokenizer(folder)
        """The transformers object, which also has the chat templates."""
        self._backend = self.pretrained.backend_tokenizer
        self.eos_token: int | None = self.pretrained.eos_token_id

        decoder = self._backend.decoder
        is_byte_level = decoder is not None and b'"ByteLevel"' in decoder.__getstate__()
        self._byte_of_character = _byte_level_alphabet() if is_byte_level else None
        self._has_byte_fallback = decoder is not None and b'"ByteFallback"' in decoder.__getstate__()
        self._is_context_free = decoder is not None and _is_context_free(json.loads(decoder.__getstate__()))
        self.fixed_text = cache(self._find_fixed_text)
        self.token_bytes = cache(self._find_bytes)

        added = self._backend.get_added_tokens_decoder()
        self._added_names: dict[int, str] = {token: each.content for token, each in added.items()}
        self._special_names: dict[int, str] = {token: each.content for token, each in added.items() if each.special}
        self.special_tokens = frozenset(self._special_names.values())
        self.opaque_tokens: dict[str, int] = {
            name: token
            for token, name in self._added_names.items()
            if token in self._special_names or (name.startswith("<") and name.endswith(">"))
        }
        """The tokens that a grammar can match only by their ids, which llguidance decides in this way."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) > self._max_characters:
            message = f"the text has {len(text)} characters; the maximum context length allows {self._max_characters}"
            raise ApiError(400, message, code="context_length_exceeded")
        if len(text.encode()) > _BYTES_TOKENIZED_AT_ONCE:
            return encode_in_pieces(self._backend, text, add_special_tokens)
        # The batch form releases the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, tokens: list[int]) -> str:
        """Return the text that a reader sees, which has no special tokens."""
        return str(self._backend.decode(tokens, skip_special_tokens=True))

    def _find_fixed_text(self, token: int) -> str | None:
        """Return the text that a token adds after any whole characters, or None if that takes decoding to find out."""
        if not self._is_context_free or self.is_fallback_byte(token):
            return None
        # A decoder may strip a space from the first token.
        text = self.decode([token, token]).removeprefix(self.decode([token]))
        return text if text and REPLACEMENT not in text else None

    def decode_with_special_tokens(self, tokens: list[int]) -> str:
        [text] = self._backend.decode_batch([tokens], skip_special_tokens=False)
        return str(text)

    def special_name(self, token: int) -> str | None:
        """Return how a special token is spelled, such as `<s>`, or None for an ordinary token."""
        return self._special_names.get(token)

    def is_silent(self, token: int) -> bool:
        """Whether `decode` skips a token: a special one, or one that only pads the model's vocabulary."""
        return token in self._special_names or not self.token_bytes(token)

    def is_fallback_byte(self, token: int) -> bool:
        """Whether a token is one of those, such as `<0xE6>`, with which SentencePiece spells a rare character."""
        return self._has_byte_fallback and _FALLBACK_BYTE.fullmatch(self._backend.id_to_token(token) or "") is not None

    def _find_bytes(self, token: int) -> bytes:
        """Return the bytes that a token stands for, which need not be whole UTF-8 characters."""
        # Gemma has runs of spaces among its added tokens, spelled with the marker.
        if token in self._added_names and self._added_names[token].strip(_SPACE_MARKER):
            return self._added_names[token].encode()
        piece: str = self._backend.id_to_token(token) or ""
        if self._byte_of_character is not None and set(piece) <= self._byte_of_character.keys():
            return bytes(self._byte_of_character[character] for character in piece)
        fallback_byte = _FALLBACK_BYTE.fullmatch(piece)
        if fallback_byte and self._has_byte_fallback:
            return bytes.fromhex(fallback_byte[1])
        return piece.replace(_SPACE_MARKER, " ").encode()

    def token_text(self, token: int) -> str:
        """Return a token's name in logprobs. One that is not whole characters is spelled as OpenAI does."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _is_context_free(decoder: dict[str, Any]) -> bool:
    steps = decoder.get("decoders", [decoder])
    strips_the_end = any(step.get("stop") for step in steps)
    return [step["type"] for step in steps] in _CONTEXT_FREE_DECODERS and not strips_the_end


def _byte_level_alphabet() -> dict[str, int]:
    """Map each character of a byte-level vocabulary to the byte that it stands for.

    Printable bytes are spelled as themselves, and the rest in order from U+0100 on.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    unprintable = [byte for byte in range(256) if byte not in printable]
    alphabet = {chr(byte): byte for byte in printable}
    for index, byte in enumerate(unprintable):
        alphabet[chr(0x100 + index)] = byte
    return alphabet
