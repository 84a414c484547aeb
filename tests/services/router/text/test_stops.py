"""Stop strings in text that comes in pieces."""

from hypothesis import given
from hypothesis import strategies as st

from transom.services.router.text.stops import StopStrings


def before_first_stop(text, stops):
    for end in range(len(text) + 1):
        lengths = [len(stop) for stop in stops if text[:end].endswith(stop)]
        if lengths:
            return text[: end - max(lengths)]
    return text


@given(st.lists(st.text("ab", max_size=4), min_size=1), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_where_text_stops_does_not_depend_on_its_pieces(pieces, stops):
    finder = StopStrings(stops)
    seen = ""
    for index, piece in enumerate(pieces, 1):
        if finder.found is None:
            seen += finder.add(piece, may_stop=True, is_last=index == len(pieces))
    assert seen == before_first_stop("".join(pieces), stops)
