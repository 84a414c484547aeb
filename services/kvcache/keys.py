"""Block keys: a SHA-256 chain over the tokens, rooted at everything else that decides the KV."""

from array import array
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from transom.proto.prompt import Prompt
from transom.proto.tokens import Tokens

DIGEST_BYTES = 32
_DIGEST_MARK = b"\xff" * 4  # token -1, which no text has


def salted(scope: bytes, salt: bytes) -> bytes:
    # The mark keeps a salted scope from ever being some block's key.
    return sha256(_DIGEST_MARK + scope + salt).digest() if salt else scope


class Keys:
    """A sequence's tokens, and the keys of its blocks, each computed when first needed.

    An `array("i")` is used in place, so tokens appended to it count; any other int32 buffer is copied. Only
    sequences with one `scope` share blocks. `digests` maps positions to the digests that stand in for their tokens,
    and without it the sequence is text only.
    """

    def __init__(
        self, tokens: Any, tokens_per_block: int, scope: bytes = b"", digests: Mapping[int, bytes] | None = None
    ) -> None:
        self.tokens = _as_tokens(tokens)
        self.tokens_per_block = tokens_per_block
        self._chain = [sha256(scope).digest()]
        self._digests: dict[int, bytes] | None = None if digests is None else {}
        for position, digest in (digests or {}).items():
            if not 0 <= position < len(self.tokens):
                raise ValueError(f"position {position} of a digest is outside the sequence")
            self._set_digest(position, digest)
        self.content(0, len(self.tokens))

    def append(self, item: int | bytes) -> None:
        """Add a token, or a digest."""
        if isinstance(item, bytes):
            self._set_digest(len(self.tokens), item)
        elif item < 0:
            raise ValueError(f"token id {item} is negative")
        self.tokens.append(0 if isinstance(item, bytes) else item)

    def whole(self, first: int, end: int) -> list[bytes]:
        """The keys of the whole blocks from `first` up to `end`."""
        chain, size = self._chain, self.tokens_per_block
        if (end := min(end, len(self.tokens) // size)) >= len(chain):
            key, starts = chain[-1], range((len(chain) - 1) * size, end * size, size)
            if self._digests:
                blocks = [self.content(start, start + size) for start in starts]
            else:
                data, step = self.content(starts.start, starts.stop), 4 * size
                blocks = [data[start : start + step] for start in range(0, len(data), step)]
            chain += [key := sha256(key + block).digest() for block in blocks]
        return chain[first + 1 : end + 1]

    def before(self, position: int) -> bytes:
        """The key that block `position` continues."""
        if position >= len(self._chain):
            self.whole(position, position)
        return self._chain[position]

    def up_to(self, end: int) -> bytes:
        """The key of the block, whole or not, whose last token is number `end`, counting from 1."""
        position, count = divmod(end, self.tokens_per_block)
        return (
            sha256(self.before(position) + self.content(end - count, end)).digest() if count else self.before(position)
        )

    def content(self, start: int, end: int) -> bytes:
        data = self.tokens[start:end].tobytes()
        if not data[3::4].isascii():
            raise ValueError(f"token id {min(self.tokens)} is negative")
        if not self._digests:
            return data
        words = (data[at : at + 4] for at in range(0, len(data), 4))
        return b"".join(self._digests.get(position, word) for position, word in enumerate(words, start))

    def _set_digest(self, position: int, digest: bytes) -> None:
        if self._digests is None:
            raise ValueError("this sequence is text only; create it with digests={} to add some")
        if len(digest) != DIGEST_BYTES:
            raise ValueError(f"a digest has {DIGEST_BYTES} bytes, not {len(digest)}")
        self._digests[position] = _DIGEST_MARK + digest


def prompt_keys(prompt: Prompt, model_scope: bytes, tokens_per_block: int) -> Keys:
    """The keys of a prompt's blocks. The router and both workers call this, so they agree on them."""
    return Keys(prompt.tokens, tokens_per_block, salted(model_scope, prompt.salt))


def shared_tokens(one: bytes, other: bytes) -> int:
    """How many tokens two blocks' contents begin with alike. A digest ends the count."""
    for at in range(0, shorter := min(len(one), len(other)), 4):
        if (word := one[at : at + 4]) != other[at : at + 4] or word == _DIGEST_MARK:
            return at // 4
    return shorter // 4


def _as_tokens(tokens: Any) -> Tokens:
    with memoryview(tokens) as view:
        if view.format not in ("i", "<i") or view.ndim != 1 or not view.c_contiguous:
            raise TypeError("tokens must be a contiguous vector of int32")
        return tokens if isinstance(tokens, array) else array("i", view.tobytes())
