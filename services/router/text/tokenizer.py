"""Text to tokens, and tokens back to text."""

import inspect
import re
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any

from jinja2 import Environment, TemplateSyntaxError
from transformers import AutoTokenizer

from transom import TransomError
from transom.services.router.api.conversation import Conversation
from transom.services.router.errors import ApiError
from transom.services.router.text.parsers.channels import CHANNEL
from transom.services.router.text.parsers.tool_calls import CLOSING_TAG, OPENING_TAG

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")
_INCOMPLETE = "\ufffd"
# Enough of the prompt to tell whether the reply starts with a space, or completes a character.
_CONTEXT_TOKENS = 6
# Tokenizing takes about a hundred bytes for each character, so a text that cannot fit is refused unread.
_CHARACTERS_ALWAYS_READ = 1 << 20
_CHARACTERS_PER_TOKEN = 32


def read_template(file: Path) -> str:
    try:
        template = file.read_text(encoding="utf-8-sig")
        # Only the syntax is checked, so tags that transformers adds need to be no more than known.
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", template))
    except TemplateSyntaxError as error:
        raise TransomError(f"--chat-template {file}, line {error.lineno}: {error.message}") from None
    except (OSError, UnicodeError) as error:
        raise TransomError(f"--chat-template {file} cannot be read as UTF-8 text: {error}") from None
    if "messages" not in template or "{{" not in template:
        raise TransomError(f"--chat-template {file} is not a Jinja template that writes out `messages`")
    return template


def _byte_of_character() -> dict[str, int]:
    """Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + i): byte for i, byte in enumerate(others)}


class Tokenizer:
    def __init__(self, folder: Path, max_model_len: int = 0, chat_template: str | None = None) -> None:
        self._most_characters = max(_CHARACTERS_ALWAYS_READ, _CHARACTERS_PER_TOKEN * max_model_len)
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
        added = self._backend.get_added_tokens_decoder()
        self._added = {token: each.content for token, each in added.items()}
        self._special: dict[int, str] = {token: each.content for token, each in added.items() if each.special}
        self.end_token: int | None = self._templates.eos_token_id
        if chat_template is not None:
            self._templates.chat_template = chat_template
        # A client must not reach these, above all `chat_template`, which is code.
        self._reserved = {*inspect.signature(self._templates.apply_chat_template).parameters, "messages", "self"}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) > self._most_characters:
            message = f"the text has {len(text)} characters; the maximum context length allows {self._most_characters}"
            raise ApiError(400, message, code="context_length_exceeded")
        # The batch form releases the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._templates.chat_template)

    def template_for(self, has_tools: bool) -> str:
        template = self._templates.chat_template
        if isinstance(template, dict):
            template = (has_tools and template.get("tool_use")) or template.get("default")
        if not template:
            raise ApiError(400, "this model has no chat template; use /v1/completions, or serve with --chat-template")
        return str(template)

    def render(self, chat: Conversation) -> str:
        if reserved := self._reserved.intersection(chat.chat_template_kwargs):
            raise ApiError(400, f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs")
        template = self.template_for(bool(chat.tools))
        messages = [
            each.model_dump(exclude_none=True, exclude=None if each.tool_calls else {"tool_calls"})
            for each in chat.messages
        ]
        if not re.search("""["']developer["']""", template):
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        settings = chat.chat_template_kwargs
        if chat.reasoning_effort:
            if "reasoning_effort" not in template:
                raise ApiError(400, "reasoning_effort is not supported by this chat template", "reasoning_effort")
            settings = {"reasoning_effort": chat.reasoning_effort} | settings
        if CHANNEL in template:
            # gpt-oss goes on from the reasoning that led to a call, and its template takes that or content.
            for each in messages:
                if "tool_calls" in each and "reasoning_content" in each and not each["content"]:
                    each["thinking"] = each["reasoning_content"]
        try:
            text: str = self._templates.apply_chat_template(
                messages,
                tools=[tool.model_dump(exclude_none=True) for tool in chat.tools] or None,
                chat_template=template,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **settings,
            )
        except Exception as error:  # a template is a program, and fails in any way on data that it did not expect
            raise ApiError(400, f"the model's chat template refused the messages: {error}", "messages") from None
        return text

    def decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=True))

    def spell_out(self, tokens: list[int]) -> str:
        """The text with its special tokens."""
        return str(self._backend.decode_batch([tokens], skip_special_tokens=False)[0])

    def special_name(self, token: int) -> str | None:
        return self._special.get(token)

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

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        # The context must not start inside a character.
        tail = prompt[-_CONTEXT_TOKENS:]
        self._context = list(dropwhile(lambda token: b"\x80" <= tokenizer.token_bytes(token) < b"\xc0", tail))
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        if (name := self._tokenizer.special_name(token)) in (OPENING_TAG, CLOSING_TAG):
            text, self._pending = self.held_back(), []
            return f"{text}{name}"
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
