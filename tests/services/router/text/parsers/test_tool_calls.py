"""The parsers of tool calls, on text that is cut anywhere."""

from hypothesis import given
from hypothesis import strategies as st

from support.scripted import HERMES_REPLIES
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
