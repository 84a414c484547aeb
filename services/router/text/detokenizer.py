"""Incremental detokenizing: a reply's text, one token at a time."""

import codecs
from collections.abc import Container, Sequence

from transom.services.router.text.tokenizer import REPLACEMENT, Tokenizer

# Enough of the prompt to tell whether the reply starts with a space, or completes a character.
_CONTEXT_TOKENS = 6
_LONGEST_CHARACTER_BYTES = 4
# After decoding n tokens in vain, the next try waits for n / 8 more. So all tries cost a multiple of the last one.
_RETRY_DIVISOR = 8


class Detokenizer:
    """Gives a reply's text token by token, and holds back a character until all its bytes have come.

    A token's text depends on what precedes it. So pending tokens are decoded behind a few tokens of context, and
    the context's own text is taken off again. Special tokens have no text, but for those named in `kept_special`.

    The work is linear in the number of tokens. Most need no decoding at all, since the tokenizer knows their fixed
    text. Nor do those whose bytes show that they cannot release any text. With the usual decoders that leaves no
    try in vain; with any other, such tries get rarer as the pending tokens grow.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], kept_special: Container[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._kept_special = kept_special
        self._start_after(prompt)

    def _start_after(self, tokens: Sequence[int]) -> None:
        context = list(tokens[-_CONTEXT_TOKENS:])
        while context and _starts_inside_character(self._tokenizer.token_bytes(context[0])):
            del context[0]
        self._context = [token for token in context if not self._tokenizer.is_silent(token)]
        self._pending: list[int] = []
        self._next_try = 0
        """How many tokens must be pending before they are decoded again."""
        self._follows_text = False
        """The last token gave text, and left none pending."""
        self._byte_run = _ByteRun(self._tokenizer)
        for token in self._context:
            self._byte_run.add(token)

    def add(self, token: int) -> str:
        """Take the next token, and return the text that it completes, which may be none."""
        if self._follows_text:
            fixed_text = self._tokenizer.fixed_text(token)
            if fixed_text is not None:
                self._context = [token]
                return fixed_text
        return self._decode(token)

    def _decode(self, token: int) -> str:
        name = self._tokenizer.special_name(token)
        if name is not None and name in self._kept_special:
            text = self.pending_text()
            self._start_after(self._context)
            return text + name
        if self._tokenizer.is_silent(token):
            return ""

        self._follows_text = False
        self._pending.append(token)
        self._byte_run.add(token)
        if len(self._pending) < self._next_try or self._ends_in_broken_character():
            return ""
        text = self.pending_text()
        if not text or text.endswith(REPLACEMENT):
            decoded_tokens = len(self._context) + len(self._pending)
            self._next_try = len(self._pending) + decoded_tokens // _RETRY_DIVISOR
            return ""
        self._context = self._pending
        self._pending = []
        self._next_try = 0
        self._follows_text = True
        return text

    def _ends_in_broken_character(self) -> bool:
        if self._byte_run.is_invalid:
            return True
        # Each token has at least a byte, and the character may have begun in the context.
        last_tokens = self._context[-_LONGEST_CHARACTER_BYTES:] + self._pending[-_LONGEST_CHARACTER_BYTES:]
        last_bytes = b"".join(map(self._tokenizer.token_bytes, last_tokens))
        return last_bytes.decode(errors="replace").endswith(REPLACEMENT)

    def pending_text(self) -> str:
        """Return the text that is held back, which is the rest of a reply that has ended."""
        context_text = self._tokenizer.decode(self._context)
        whole_text = self._tokenizer.decode(self._context + self._pending)
        if whole_text.startswith(context_text):
            return whole_text[len(context_text) :]
        # Some decoders turn a whole run of byte tokens into U+FFFD when its end is not a character.
        if whole_text.endswith(REPLACEMENT):
            return self._tokenizer.decode(self._pending)
        # The context ended inside a character, which the pending tokens have completed.
        complete_context = context_text.rstrip(REPLACEMENT)
        return whole_text[len(complete_context) :]


class _ByteRun:
    """The fallback bytes at the end of some tokens. After one invalid byte, the whole run decodes to U+FFFD."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")()
        self.is_invalid = False

    def add(self, token: int) -> None:
        if not self._tokenizer.is_fallback_byte(token):
            self._utf8.reset()
            self.is_invalid = False
        elif not self.is_invalid:
            try:
                self._utf8.decode(self._tokenizer.token_bytes(token))
            except UnicodeDecodeError:
                self.is_invalid = True


def _starts_inside_character(data: bytes) -> bool:
    """UTF-8 continues a character with the bytes 0x80 to 0xBF."""
    return b"\x80" <= data < b"\xc0"
