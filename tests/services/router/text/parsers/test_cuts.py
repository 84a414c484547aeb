"""What the parser makes of a text does not depend on how tokens cut it, and no text makes it fail or slow."""

import random

import pytest

from fuzzing.parsers import parse_in_pieces, parse_reply
from support.replies import CALLS, FORMATS, answer_of, calls_of, thought_of
from transom.services.router.text.parsers.arguments import ArgumentTypes
from transom.services.router.text.parsers.expected import ExpectedReply
from transom.services.router.text.parsers.stream import TextStream

FUNCTIONS = dict.fromkeys(["weather", "now"], ArgumentTypes({"city": frozenset({"string", "null"})}))


def summary(parsed):
    reasoning, content, calls = parsed
    return reasoning, content, [(call.name, call.arguments) for call in calls]


@pytest.mark.parametrize("family", FORMATS)
def test_a_reply_that_is_cut_at_any_place_is_the_same_reply(family):
    reply_format = FORMATS[family]
    expected = ExpectedReply(reply_format, functions=FUNCTIONS)
    thought = "Is a < b?\n\nYes."
    reasoning = thought if reply_format.thought else ""
    cases = {
        reply_format.preamble("I <see>.") + CALLS[family]: (reasoning, "I <see>.", calls_of(family)),
        answer_of(family, "  No {call} [TOOL <tool\n"): (reasoning, "  No {call} [TOOL <tool\n", []),
    }
    for answer, reply in cases.items():
        text = thought_of(family, thought) + answer
        assert summary(parse_in_pieces(expected, list(text))) == reply
        for cut in range(len(text) + 1):
            assert summary(parse_in_pieces(expected, [text[:cut], text[cut:]])) == reply


@pytest.mark.parametrize("family", FORMATS)
def test_a_reply_that_is_cut_short_has_the_beginnings_of_its_calls(family):
    expected = ExpectedReply(FORMATS[family], functions=FUNCTIONS)
    text = CALLS[family]
    for end in range(len(text)):
        _, content, calls = summary(parse_in_pieces(expected, [text[:end]]))
        assert not (content and calls)
        for (name, arguments), (whole_name, whole_arguments) in zip(calls, calls_of(family), strict=False):
            assert name == whole_name and whole_arguments.startswith(arguments)


@pytest.mark.parametrize("count", [400, pytest.param(30_000, marks=pytest.mark.wide)])
def test_any_text_is_parsed_alike_in_pieces_and_whole_and_none_is_lost(count):
    for seed in range(count):
        list(parse_reply(random.Random(seed), None))


@pytest.mark.wide
@pytest.mark.parametrize("family", FORMATS)
def test_little_text_waits_to_be_looked_at_again_wherever_a_reply_goes_on_and_on(family, monkeypatch):
    waiting = []
    feed = TextStream.feed

    def measuring_feed(stream, text, is_last):
        waiting.append(len(stream._text) - stream._position)
        feed(stream, text, is_last)

    monkeypatch.setattr(TextStream, "feed", measuring_feed)
    expected = ExpectedReply(FORMATS[family], functions=FUNCTIONS)
    text = thought_of(family, "Hm") + CALLS[family]
    for end in range(len(text)):
        for repeated in "a\n<":
            parse_in_pieces(expected, [text[:end], *[repeated * 200] * 4])
    assert max(waiting) < 400
