"""Tokenizes a long text piece by piece, since at once that takes some 500 bytes of memory for each token.

A cut changes the tokens near it, so pieces overlap. Two are joined at a seam in the middle of their overlap, and only
if a word ends there and both have the same tokens at the same places. Otherwise the first grows, at worst to the end
of the text.
"""

import re
from typing import Any

_PIECE_CHARACTERS = 64 << 10
_OVERLAP_CHARACTERS = 2048
# Within a run of letters, digits, marks or white space, tokens can depend on an end of it that neither piece has seen.
# A word ends at white space, at ASCII punctuation other than an apostrophe, or at a CJK comma or full stop.
_WORD_END = re.compile(r"[^\W_][\s\x00-&(-/:-@\u3001\u3002\uff0c]")


class _Piece:
    """A part of the text, and its tokens. Places count characters from the start of the whole text."""

    def __init__(self, backend: Any, text: str, start: int, length: int, add_special_tokens: bool) -> None:
        self.start = start
        self.length = length
        self.end = start + length
        [encoding] = backend.encode_batch([text[start : self.end]], add_special_tokens=add_special_tokens)
        self.tokens: list[int] = encoding.ids
        # `encoding.offsets` would hold the GIL while it takes 120 bytes a token, unseen by the watcher of memory.
        spans = map(encoding.token_to_chars, range(len(encoding)))
        # The special tokens that are added on either side have no span. They get a place that is in no seam.
        self.places: list[int] = [start + span[0] if span else start for span in spans]

    def tokens_in(self, seam: range) -> list[tuple[int, int]]:
        return [(place, token) for place, token in zip(self.places, self.tokens, strict=True) if place in seam]


def encode_in_pieces(backend: Any, text: str, add_special_tokens: bool) -> list[int]:
    """Return the tokens that `backend`, a tokenizer of the `tokenizers` library, has for the whole text."""
    tokens: list[int] = []
    piece = _Piece(backend, text, 0, _PIECE_CHARACTERS, add_special_tokens)
    first_untaken = 0
    while piece.end < len(text):
        overlap_start = piece.end - _OVERLAP_CHARACTERS
        seam = range(overlap_start + _OVERLAP_CHARACTERS // 4, piece.end - _OVERLAP_CHARACTERS // 4)
        # Starting at a token makes it likely that the two agree, even in a text that repeats itself.
        start = max((place for place in piece.places if place <= overlap_start), default=piece.start)
        shared = piece.tokens_in(seam)
        if shared and start > piece.start and _WORD_END.search(text, seam.start, seam.stop):
            following = _Piece(backend, text, start, _PIECE_CHARACTERS, add_special_tokens)
            if shared == following.tokens_in(seam):
                place, _ = shared[0]
                tokens += piece.tokens[first_untaken : piece.places.index(place)]
                piece, first_untaken = following, following.places.index(place)
                continue
        piece = _Piece(backend, text, piece.start, 2 * piece.length, add_special_tokens)
    return tokens + piece.tokens[first_untaken:]
