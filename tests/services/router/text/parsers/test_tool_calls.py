"""The parsers of tool calls, on text that is cut anywhere."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.scripted import HERMES_REPLIES
from transom.services.router.text.parsers import hermes
from transom.services.router.text.parsers.forced import ForcedCallParser
from transom.services.router.text.parsers.hermes import HermesParser


def parse_in_pieces(parser, text, cuts):
    """The content, or None, and each call's name and arguments."""
    content = ""
    deltas = []
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        more_content, more_deltas = parser.add(text[start:end], is_last=end is None)
        content += more_content
        deltas += more_deltas

    def arguments_of(number):
        return "".join(delta.arguments for delta in deltas if delta.number == number)

    return content or None, [(delta.name, arguments_of(delta.number)) for delta in deltas if delta.name]


@given(st.data())
def test_calls_do_not_depend_on_how_tokens_cut_the_text(data):
    forced = '{"name": "a", "arguments": {"b": {"c": "}"}}}\n{"name": "d", "arguments": {}}'
    cases = [(HermesParser(allows_several=True), *case) for case in HERMES_REPLIES]
    cases.append((ForcedCallParser(), forced, None, [("a", '{"b": {"c": "}"}}'), ("d", "{}")]))
    for parser, text, content, calls in cases:
        cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=30)))
        assert parse_in_pieces(parser, text, cuts) == (content, calls)


@pytest.mark.parametrize(
    ("opening", "repeated"),
    [("", " "), ("<tool_call>", "a"), ('<tool_call>{"a": "', "</tool_call>"), ("<tool_call>", "</tool_call>")],
    ids=["space", "unclosed call", "tags in a string", "malformed call"],
)
def test_hermes_looks_at_a_long_text_only_once(monkeypatch, opening, repeated):
    looked_at = []

    def counting(function):
        return lambda text, *rest, **options: looked_at.append(len(text)) or function(text, *rest, **options)

    monkeypatch.setattr(hermes, "from_json", counting(hermes.from_json))
    monkeypatch.setattr(hermes, "partial_match_start", counting(hermes.partial_match_start))
    text = opening + repeated * 300
    assert parse_in_pieces(HermesParser(allows_several=True), text, range(len(text))) == (text, [])
    assert sum(looked_at) <= len(hermes.CLOSING_TAG) * len(text)


FRAGMENTS = ["<tool_call>", "</tool_call>", '{"name": "a"}', '{"name": "b", "arguments": "', '"}', "\\", '"', " ", "x"]


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join), st.data())
def test_any_text_is_parsed_alike_in_pieces_and_whole_and_none_is_lost(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    content, calls = parse_in_pieces(HermesParser(allows_several=True), text, cuts)
    assert (content, calls) == parse_in_pieces(HermesParser(allows_several=True), text, [])
    assert calls or (content or "") == text


def test_an_escaped_quote_does_not_end_a_string_wherever_it_is_cut():
    text = r'<tool_call>{"name": "a", "arguments": "\"</tool_call>\\"}</tool_call>b'
    for cut in range(len(text)):
        assert parse_in_pieces(HermesParser(allows_several=True), text, [cut]) == ("b", [("a", '"</tool_call>\\')])
