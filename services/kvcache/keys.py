"""Block keys: a SHA-256 chain over the tokens, rooted at everything else that decides the KV.

    root  = sha256(scope)                     The scope covers the model, its adapter and the tenant's salt.
    key 0 = sha256(root  + block 0's content)
    key 1 = sha256(key 0 + block 1's content)

So a key names a whole prefix, and two blocks with the same key have the same KV. A block's content is its token ids,
4 bytes each. The digest of an image or of audio can stand in for a token, as a marker and then the digest.

A draft head's row for one token also depends on the token after it. So where a worker has such a head, keys *look
ahead*: a block's content has one more token, and the key of the first n tokens covers n + 1.
"""

from array import array
from collections.abc import Mapping
from copy import copy
from hashlib import sha256
from typing import Any, Self

from transom.proto.prompt import Prompt
from transom.proto.tokens import Tokens

DIGEST_BYTES = 32
_TOKEN_BYTES = 4
_DIGEST_MARKER = b"\xff" * _TOKEN_BYTES  # token -1, which no text has
_ADAPTER_MARKER = b"adapter"  # Unlike a salt's, so that no salt can stand for an adapter.


class Keys:
    """A sequence's tokens, and the keys of its blocks, each computed when first needed.

    An `array("i")` is used in place, so tokens appended to it count; any other int32 buffer is copied. Only
    sequences with the same `scope` share blocks. `digests` maps positions to the digests that stand in for their
    tokens, and without it the sequence is text only.
    """

    looks_ahead = False

    def __init__(
        self, tokens: Any, tokens_per_block: int, scope: bytes = b"", digests: Mapping[int, bytes] | None = None
    ) -> None:
        self.tokens = _as_tokens(tokens)
        self.tokens_per_block = tokens_per_block
        # The root, and then the key of each whole block that has been hashed.
        self._chain = [sha256(scope).digest()]
        # A length, and the token after that many.
        self._foreseen = (-1, 0)
        self._digests: dict[int, bytes] | None = None
        if digests is not None:
            self._digests = {}
            for position, digest in digests.items():
                if not 0 <= position < len(self.tokens):
                    raise ValueError(f"position {position} of a digest is outside the sequence")
                self._set_digest(position, digest)
        self._check_ids(self.tokens.tobytes())

    def in_blocks_of(self, tokens_per_block: int) -> Self:
        """The keys that the same sequence has with another block size. They share its tokens."""
        other = copy(self)
        other.tokens_per_block = tokens_per_block
        other._chain = self._chain[:1]
        return other

    def append(self, item: int | bytes) -> None:
        """Add a token, or a digest."""
        if isinstance(item, bytes):
            self._set_digest(len(self.tokens), item)
            self.tokens.append(0)
        elif item < 0:
            raise ValueError(f"token id {item} is negative")
        else:
            self.tokens.append(item)

    @property
    def keyed_tokens(self) -> int:
        """The length of the longest prefix that has a key."""
        return len(self.tokens)

    def foresee(self, token: int) -> None:
        """Say which token follows the present `tokens`. No other may be appended next."""
        self._foreseen = (len(self.tokens), token)

    def following(self, start: int, end: int) -> Tokens:
        """The token after each of the positions from `start` up to `end`, or 0 where that is not known."""
        tokens = self.tokens[start + 1 : end + 1]
        length, foreseen = self._foreseen
        if start < length == len(self.tokens) <= end:
            tokens.append(foreseen)
        tokens.extend([0] * (end - start - len(tokens)))
        return tokens

    def block_keys(self, first: int, end: int) -> list[bytes]:
        """The keys of the whole blocks at the positions from `first` up to `end`."""
        end = min(end, self.keyed_tokens // self.tokens_per_block)
        if end >= len(self._chain):
            self._extend_chain(end)
        return self._chain[first + 1 : end + 1]

    def parent_key(self, position: int) -> bytes:
        """The key of the prefix that the block at `position` continues. For position 0 that is the root."""
        if position >= len(self._chain):
            self._extend_chain(min(position, self.keyed_tokens // self.tokens_per_block))
        return self._chain[position]

    def prefix_key(self, end: int) -> bytes:
        """The key of the first `end` tokens. It names their last block, which need not be whole."""
        position, partial_tokens = divmod(end, self.tokens_per_block)
        parent_key = self.parent_key(position)
        if not partial_tokens:
            return parent_key
        return sha256(parent_key + self.content(end - partial_tokens, end)).digest()

    def content(self, start: int, end: int) -> bytes:
        """The bytes that are hashed for the tokens from `start` up to `end`."""
        data = self.tokens[start:end].tobytes()
        # Tokens can be appended to the array directly, so they are checked whenever they are read.
        self._check_ids(data)
        if not self._digests:
            return data
        token_ids = _split(data, _TOKEN_BYTES)
        return b"".join(self._digests.get(position, token_id) for position, token_id in enumerate(token_ids, start))

    def shared_rows(self, content: bytes, other_content: bytes) -> int:
        """For how many tokens at their start two blocks have the same KV."""
        return shared_tokens(content, other_content)

    def _extend_chain(self, blocks: int) -> None:
        """Hash what is still unhashed of the first `blocks` blocks."""
        chain = self._chain
        block_size = self.tokens_per_block
        start = (len(chain) - 1) * block_size
        end = blocks * block_size
        if self._digests or self.looks_ahead:
            contents = [self.content(at, at + block_size) for at in range(start, end, block_size)]
        else:
            # All contents are equally long and none overlap, so one read serves for all of them.
            contents = _split(self.content(start, end), block_size * _TOKEN_BYTES)

        key = chain[-1]
        for content in contents:
            key = sha256(key + content).digest()
            chain.append(key)

    def _check_ids(self, data: bytes) -> None:
        # The last byte of a little-endian integer has its sign bit, and `isascii` tests that bit at the speed of C.
        sign_bytes = data[_TOKEN_BYTES - 1 :: _TOKEN_BYTES]
        if not sign_bytes.isascii():
            raise ValueError(f"token id {min(self.tokens)} is negative")

    def _set_digest(self, position: int, digest: bytes) -> None:
        if self._digests is None:
            raise ValueError("this sequence is text only; create it with digests={} to add some")
        if len(digest) != DIGEST_BYTES:
            raise ValueError(f"a digest has {DIGEST_BYTES} bytes, not {len(digest)}")
        self._digests[position] = _DIGEST_MARKER + digest


class LookaheadKeys(Keys):
    """Keys that also cover the token after a prefix. The whole sequence has a key only once that is foreseen."""

    looks_ahead = True

    @property
    def keyed_tokens(self) -> int:
        length = len(self.tokens)
        return length if self._foreseen[0] == length else max(0, length - 1)

    def prefix_key(self, end: int) -> bytes:
        if end > self.keyed_tokens:
            raise ValueError(f"the first {end} tokens have no key until the token after them is known")
        return super().prefix_key(end)

    def content(self, start: int, end: int) -> bytes:
        data = super().content(start, end + 1)
        length, foreseen = self._foreseen
        if start <= length == len(self.tokens) <= end:
            data += array("i", [foreseen]).tobytes()
        return data

    def shared_rows(self, content: bytes, other_content: bytes) -> int:
        return max(0, shared_tokens(content, other_content) - 1)


def prompt_keys(prompt: Prompt, model_scope: bytes, tokens_per_block: int, looks_ahead: bool = False) -> Keys:
    """The keys of a prompt's blocks. The router and both workers call this, so they agree on them."""
    # Every token of a tile has the digest, since a prefix can end at any of them.
    digests = {position: tile.digest for tile in prompt.tiles for position in range(tile.start, tile.end)}
    scope = salted(adapted(model_scope, prompt.adapter), prompt.salt)
    kind = LookaheadKeys if looks_ahead else Keys
    return kind(prompt.tokens, tokens_per_block, scope, digests or None)


def adapted(scope: bytes, adapter: bytes) -> bytes:
    """The scope of a model with the adapter that has this digest."""
    if not adapter:
        return scope
    return sha256(_ADAPTER_MARKER + scope + adapter).digest()


def salted(scope: bytes, salt: bytes) -> bytes:
    """The scope of a tenant, who shares blocks only with requests that have the same salt."""
    if not salt:
        return scope
    # The marker keeps a salted scope from ever being some block's key.
    return sha256(_DIGEST_MARKER + scope + salt).digest()


def shared_tokens(content: bytes, other_content: bytes) -> int:
    """How many tokens two blocks have in common at their start. A digest counts as the token that it stands for."""
    tokens = 0
    start = 0
    while start < len(content):
        end = start + _TOKEN_BYTES
        if content[start:end] == _DIGEST_MARKER:
            end += DIGEST_BYTES
        if content[start:end] != other_content[start:end]:
            break
        tokens += 1
        start = end
    return tokens


def _split(data: bytes, size: int) -> list[bytes]:
    return [data[at : at + size] for at in range(0, len(data), size)]


def _as_tokens(tokens: Any) -> Tokens:
    with memoryview(tokens) as view:
        if view.format not in ("i", "<i") or view.ndim != 1 or not view.c_contiguous:
            raise TypeError("tokens must be a contiguous vector of int32")
        return tokens if isinstance(tokens, array) else array("i", view.tobytes())
