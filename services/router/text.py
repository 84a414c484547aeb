"""Text to tokens, and tokens back to text."""

import re
from itertools import dropwhile
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from transom import TransomError
from transom.services.router.errors import ApiError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_INCOMPLETE = "\ufffd"
# Enough of the prompt to tell whether the reply starts with a space, or completes a character.
_CONTEXT_TOKENS = 6


def _byte_of_character() -> dict[str, int]:
    """Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + i): byte for i, byte in enumerate(others)}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        if not any((folder / name).exists() for name in _TOKENIZER_FILES):
            raise TransomError(f"{folder} has no tokenizer: none of {', '.join(_TOKENIZER_FILES)}")
        try:
            self._templates: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._templates.backend_tokenizer
        except Exception as error:  # transformers and tokenizers raise many types for a bad file
            raise TransomError(f"cannot load the tokenizer in {folder}: {error}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        decoder = self._backend.decoder
        is_byte_level = decoder is not None and b'"ByteLevel"' in decoder.__getstate__()
        self._byte_of_character = _byte_of_character() if is_byte_level else None
        self._added = {token: added.content for token, added in self._backend.get_added_tokens_decoder().items()}
        self.end_token: int | None = self._templates.eos_token_id

    @property
    def has_chat_template(self) -> bool:
        return bool(self._templates.chat_template)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch form releases the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        if not self.has_chat_template:
            raise ApiError(400, "this model has no chat template; use /v1/completions, or serve a chat model")
        try:
            text = self._templates.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except (TemplateError, TypeError, ValueError) as error:
            raise ApiError(400, f"the model's chat template refused the messages: {error}", "messages") from None
        # The template writes its own special tokens.
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=True))

    def token_bytes(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token]).encode()
        piece: str = self._backend.id_to_token(token) or ""
        if self._byte_of_character is not None and set(piece) <= self._byte_of_character.keys():
            return bytes(self._byte_of_character[character] for character in piece)
        if match := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("\u2581", " ").encode()

    def token_text(self, token: int) -> str:
        """A token's name in log-probabilities. One that is not whole characters is spelled as OpenAI does."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Detokenizer:
    """Gives a reply's text token by token, and holds back a character until all its bytes have come."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        # The context must not start inside a character.
        tail = prompt[-_CONTEXT_TOKENS:]
        self._context = list(dropwhile(lambda token: b"\x80" <= tokenizer.token_bytes(token) < b"\xc0", tail))
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self.held_back()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def held_back(self) -> str:
        before = self._tokenizer.decode(self._context)
        after = self._tokenizer.decode(self._context + self._pending)
        if after.startswith(before):
            return after[len(before) :]
        # Some decoders turn a whole run of byte tokens into U+FFFD when its end is not a character.
        if after.endswith(_INCOMPLETE):
            return self._tokenizer.decode(self._pending)
        return after[len(before.rstrip(_INCOMPLETE)) :]
