"""A reply's text, token by token."""

from unittest.mock import patch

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


# The first 260 ids have every byte in both vocabularies. The last is a special token in one, and unknown in the other.
token_ids = st.lists(st.integers(0, 259) | st.integers(256, 262) | st.just(50256), max_size=30)


@given(token_ids, token_ids)
def test_fixed_texts_change_no_piece(tokenizer, prompt, reply):
    def pieces():
        detokenizer = Detokenizer(tokenizer, prompt)
        return [*map(detokenizer.add, reply), detokenizer.pending_text()]

    with patch.object(tokenizer, "fixed_text", lambda token: None):
        decoded = pieces()
    assert pieces() == decoded


def test_a_token_of_whole_characters_has_a_fixed_text(tokenizer):
    assert "".join(map(tokenizer.fixed_text, tokenizer.encode("a b")[1:])).endswith(" b")
    assert tokenizer.fixed_text(tokenizer.encode("𓀀")[-1]) is None
