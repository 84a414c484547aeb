"""A reply's text, token by token."""

from hypothesis import given
from hypothesis import strategies as st

from transom.services.router.text.detokenizer import Detokenizer

texts = st.text("ab c\né日本🙂𓀀", min_size=1, max_size=12)


@given(texts, texts)
def test_pieces_continue_the_prompt_and_never_split_a_character(tokenizer, prompt, reply):
    head, whole = tokenizer.encode(prompt), tokenizer.encode(prompt + reply)
    head = head if whole[: len(head)] == head else []
    detokenizer = Detokenizer(tokenizer, head)
    pieces = [detokenizer.add(token) for token in whole[len(head) :]]
    assert "".join(pieces) + detokenizer.pending_text() == (reply if head else prompt + reply)
