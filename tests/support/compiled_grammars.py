"""Runs grammars with llguidance itself, on a tokenizer that has a token for each byte."""

import json
import random
from functools import cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_END = 256
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_TOKENS = 400


@cache
def _tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: token for token, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    return LLTokenizer(tokenizer.to_str(), eos_token=_END)


@cache
def _weights(is_closing):
    """Mostly ASCII, with enough punctuation to get out of strings and into nested values."""
    weights = np.full(_END + 1, 0.02)
    weights[_tokenizer().tokenize_str("".join(map(chr, range(32, 127))))] = 1
    weights[[_END, *_tokenizer().tokenize_str('"]}')]] = 1000 if is_closing else 8
    weights[_tokenizer().tokenize_str(",.-@[{")] = 8
    return weights


def schema_lark(schema):
    return f"start: %json {json.dumps(schema | {'x-guidance': _STYLE})}"


class CompiledGrammar:
    def __init__(self, lark):
        self._start = LLMatcher(_tokenizer(), lark, log_level=0)
        self._start.compute_bitmask()
        assert not self._start.is_error(), self._start.get_error()

    def accepts(self, text):
        matcher = self._start.deep_copy()
        tokens = _tokenizer().tokenize_str(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def accepts_json(self, value):
        return self.accepts(json.dumps(value, ensure_ascii=False))

    def samples(self, count):
        """Whole texts, from random walks under the masks. A walk that finds no end gives none."""
        walks = [self._walk(random.Random(seed)) for seed in range(count)]
        return [text for text in walks if text is not None]

    def _walk(self, chance):
        matcher = self._start.deep_copy()
        tokens = []
        while len(tokens) < _MAX_TOKENS:
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), matcher.get_error()
            cumulative = np.cumsum(bits[: _END + 1] * _weights(is_closing=len(tokens) > 60))
            token = int(np.searchsorted(cumulative, chance.random() * cumulative[-1], side="right"))
            if token == _END:
                return _tokenizer().decode_str(tokens)
            matcher.consume_token(token)
            tokens.append(token)
        return None
