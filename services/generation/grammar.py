"""Holds a reply to a grammar, with llguidance. This is a worker's only use of the tokenizer."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from transom.proto.tokens import Tokens
from transom.services.generation.validation import RejectedError
from transom.services.models.config import read_stop_tokens

log = logging.getLogger(__name__)


class Grammar:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._mask_bytes = -(-vocab_size // 8)

    def allowed(self) -> NDArray[np.uint8]:
        # The model's vocabulary can be larger or smaller than the tokenizer's.
        bits = self._matcher.compute_bitmask()[: self._mask_bytes]
        return np.frombuffer(bits.ljust(self._mask_bytes, b"\0"), np.uint8)

    def advance(self, token: int) -> str | None:
        # A matcher that failed while making its mask allows the end token, and then takes it without complaint.
        if self._matcher.is_error() or not self._matcher.consume_token(token):
            return _cause(self._matcher)
        return None


class Grammars:
    """Makes a Grammar for each request that has one."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        """Call this before serving: indexing the vocabulary holds the GIL for up to a second."""
        self._vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None
        try:
            self._tokenizer = _load_tokenizer(folder)
        except (OSError, ValueError, ImportError) as error:
            self._problem = f"this worker cannot use the model's tokenizer for grammars: {error}"
            log.warning("%s", self._problem)

    def compile(self, lark: str, generated: Tokens) -> Grammar:
        """Compile a grammar, and advance it past the reply so far. This can take long, but releases the GIL."""
        if self._tokenizer is None:
            raise RejectedError(self._problem)
        # Terse errors, since the verbose ones quote the reply.
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        if matcher.consume_tokens(generated.tolist()):
            matcher.compute_bitmask()  # some schemas fail only here
        if matcher.is_error() or (not generated and matcher.is_stopped()):
            raise RejectedError(f"the JSON schema in response_format or tools cannot be enforced: {_cause(matcher)}")
        return Grammar(matcher, self._vocab_size)


def _cause(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0] or "no value matches it"


def _load_tokenizer(folder: Path) -> LLTokenizer:
    end_tokens = list(read_stop_tokens(folder))
    file = folder / "tokenizer.json"
    if file.exists() and end_tokens:
        return LLTokenizer(file.read_text(encoding="utf-8"), eos_token=end_tokens)
    # Only if need be, since importing transformers takes seconds.
    from llguidance.hf import from_tokenizer
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return from_tokenizer(tokenizer, eos_token=end_tokens or None)
