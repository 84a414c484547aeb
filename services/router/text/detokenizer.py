"""Incremental detokenizing: a reply's text, one token at a time."""

from collections.abc import Collection, Sequence

from transom.services.router.text.tokenizer import REPLACEMENT, Tokenizer

# Enough of the prompt to tell whether the reply starts with a space, or completes a character.
_CONTEXT_TOKENS = 6
_LONGEST_CHARACTER_BYTES = 4


class Detokenizer:
    """Gives a reply's text token by token, and holds back a character until all its bytes have come.

    A token's text depends on what precedes it. So pending tokens are decoded behind a few tokens of context, and
    the context's own text is taken off again. Special tokens have no text, but for those named in `kept_special`.

    Most tokens need no decoding at all, since the tokenizer knows their fixed text. Nor do those that cannot release
    any text, or a long run of them would be decoded again for each.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], kept_special: Collection[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._kept_special = kept_special
        self._pending: list[int] = []
        self._follows_text = False
        """The last token gave text, and left none pending."""
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        while self._context and _starts_inside_character(tokenizer.token_bytes(self._context[0])):
            del self._context[0]
        self._context = [token for token in self._context if not tokenizer.is_silent(token)]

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
            self._pending = []
            self._follows_text = False
            return text + name
        if self._tokenizer.is_silent(token):
            return ""

        self._follows_text = False
        self._pending.append(token)
        if self._ends_in_broken_character():
            return ""
        text = self.pending_text()
        if not text or text.endswith(REPLACEMENT):
            return ""
        self._context = self._pending
        self._pending = []
        self._follows_text = True
        return text

    def _ends_in_broken_character(self) -> bool:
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


def _starts_inside_character(data: bytes) -> bool:
    """UTF-8 continues a character with the bytes 0x80 to 0xBF."""
    return b"\x80" <= data < b"\xc0"
