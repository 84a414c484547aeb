"""Cases for the parsers of tool calls, on text that no model should write."""

import json

from fuzzing.mutations import TEXTS, in_pieces, odd_size
from transom.services.router.text.parsers.forced import ForcedCallParser
from transom.services.router.text.parsers.harmony import HarmonyParser
from transom.services.router.text.parsers.hermes import CLOSING_TAG, OPENING_TAG, HermesParser
from transom.services.router.text.parsers.tool_calls import merge_call_deltas

_CALL = '{"name": "a", "arguments": {"b": "c"}}'
_FRAGMENTS = [OPENING_TAG, CLOSING_TAG, f"{OPENING_TAG}{_CALL}{CLOSING_TAG}", _CALL, f"{_CALL}\n", "<tool", "}", '"}}']
_FRAGMENTS += ['{"name": "a", "arguments": ', '{"name": 1}', '{"b": "', "\\ud800", '\\"', "1e999", "NaN", "9" * 5000]
_MARKERS = ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>", "<|return|>", "<s>"]
_HEADER_WORDS = ["analysis", "final", "commentary", " to=functions.a", "to=functions.", "assistant"]


def _odd_text(rng):
    parts = [rng.choice(_FRAGMENTS if rng.random() < 0.7 else TEXTS) for _ in range(rng.randrange(10))]
    if parts and rng.random() < 0.1:
        index = rng.randrange(len(parts))
        parts[index] = parts[index][:100] * min(odd_size(rng), 2049)
    return "".join(parts)


def _parse(parser, pieces):
    content = ""
    deltas = []
    for number, piece in enumerate(pieces, 1):
        more_content, more_deltas = parser.add(piece, is_last=number == len(pieces))
        content += more_content
        deltas += more_deltas
    return content, _checked_calls(deltas)


def _checked_calls(deltas):
    """Calls are numbered in order, each begins with its name, and all of it can be sent."""
    calls = merge_call_deltas(deltas)
    assert [call.number for call in calls] == list(range(len(calls)))
    assert all(call.name is not None for call in calls)
    json.dumps(calls, ensure_ascii=False).encode()
    return calls


def parse_hermes(rng, _):
    text = _odd_text(rng)
    pieces = in_pieces(rng, text)
    allows_several = rng.random() < 0.7
    yield pieces, allows_several
    content, calls = _parse(HermesParser(allows_several), pieces)
    assert (content, calls) == _parse(HermesParser(allows_several), [text]), "the cuts matter"
    assert calls or content == text, "text is lost"


def parse_forced(rng, _):
    pieces = in_pieces(rng, _odd_text(rng))
    yield pieces
    _parse(ForcedCallParser(), pieces)


def parse_harmony(rng, _):
    def token():
        return ("", rng.choice(_MARKERS)) if rng.random() < 0.5 else (rng.choice([*_HEADER_WORDS, *TEXTS]), None)

    tokens = [token() for _ in range(rng.randint(1, 30))]
    allows_calls = rng.random() < 0.7
    yield tokens, allows_calls
    parser = HarmonyParser(allows_calls)
    deltas = [parser.add(text, marker, number == len(tokens)) for number, (text, marker) in enumerate(tokens, 1)]
    calls = _checked_calls(call for delta in deltas for call in delta.calls)
    assert allows_calls or not calls
