"""Cases for the parser of replies, on text that no model should write."""

import json
import re

from fuzzing.mutations import TEXTS, in_pieces, odd_size
from support.replies import CALLS, FORMATS, answer_of, thought_of
from transom.services.router.text.formats.thoughts import Stage
from transom.services.router.text.parsers.arguments import ArgumentTypes
from transom.services.router.text.parsers.expected import Content, ExpectedReply
from transom.services.router.text.parsers.harmony import HarmonyParser
from transom.services.router.text.parsers.reply import ReplyParser
from transom.services.router.text.parsers.tool_calls import merge_call_deltas

_TYPES = [{"string"}, {"string", "null"}, {"integer"}, {"object", "null"}, {"string", "number"}]
_ODD_VALUES = ["\\ud800", '\\"', "\\", "1e999", "NaN", "None", "9" * 5000, "[" * 300, " " * 20, "\n", "<|return|>"]
_ODD_VALUES += ['" string="true">', '" string="false">', '" string="">']


def _odd_text(rng, family):
    """Runs of a good reply's parts, in any order, with other text between them."""
    good = thought_of(family, "Hm") + answer_of(family, "Yes") + CALLS[family]
    parts = re.findall(r"<[^<>]*>|\w+|.", good, re.DOTALL)
    runs = []
    for _ in range(rng.randrange(8)):
        start = rng.randrange(len(parts))
        run = "".join(parts[start : start + rng.choice([1, 3, 30, 99])])
        runs.append(rng.choice([run, run, CALLS[family][: rng.randrange(200)], *rng.choices([*TEXTS, *_ODD_VALUES])]))
    if runs and rng.random() < 0.1:
        index = rng.randrange(len(runs))
        runs[index] = runs[index][:100] * min(odd_size(rng), 2049)
    return "".join(runs)


def _odd_expectation(rng, family):
    types = ArgumentTypes({key: frozenset(rng.choice(_TYPES)) for key in ("city", "days")})
    return ExpectedReply(
        FORMATS[family],
        stage=rng.choice(list(Stage)) if FORMATS[family].thought else Stage.ANSWERING,
        content=rng.choice([Content.FREE, *Content]),
        functions=dict.fromkeys(rng.choice([[], ["now"], ["weather"], ["weather", "now"], ["weather", "now"]]), types),
        allows_several=rng.random() < 0.7,
        is_continued=rng.random() < 0.2,
        runs_on=rng.random() < 0.5,
    )


def parse_in_pieces(expected, pieces):
    """The reasoning, the content and the calls. Calls are numbered in order, begin with a name, and can be sent."""
    parser = (HarmonyParser if expected.format.is_harmony else ReplyParser)(expected)
    deltas = [parser.add(piece, is_last=number == len(pieces)) for number, piece in enumerate(pieces, 1)]
    calls = merge_call_deltas(call for delta in deltas for call in delta.calls)
    assert [call.number for call in calls] == list(range(parser.call_count))
    assert all(call.name in expected.functions for call in calls)
    json.dumps(calls, ensure_ascii=False).encode()
    return "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), calls


def parse_reply(rng, _):
    family = rng.choice(list(FORMATS))
    expected = _odd_expectation(rng, family)
    text = _odd_text(rng, family)
    pieces = in_pieces(rng, text)
    yield expected, pieces
    reasoning, content, calls = parse_in_pieces(expected, pieces)
    assert (reasoning, content, calls) == parse_in_pieces(expected, [text]), "the cuts matter"
    if expected.thought is None and expected.content is not Content.NONE:
        wrappers = "|".join(map(re.escape, expected.format.calls.wrappers))
        assert calls or re.sub(wrappers, "", content) == re.sub(wrappers, "", text), "text is lost"
