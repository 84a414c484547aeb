"""A reply's text, token by token."""

from unittest.mock import patch

import pytest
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
def test_the_shortcuts_change_no_piece(tokenizer, prompt, reply):
    def pieces():
        detokenizer = Detokenizer(tokenizer, prompt)
        return [*map(detokenizer.add, reply), detokenizer.pending_text()]

    with (
        patch.object(tokenizer, "fixed_text", lambda token: None),
        patch.object(Detokenizer, "_ends_in_broken_character", lambda self: False),
    ):
        decoded = pieces()
    assert pieces() == decoded


def test_a_token_of_whole_characters_has_a_fixed_text(tokenizer):
    assert "".join(map(tokenizer.fixed_text, tokenizer.encode("a b")[1:])).endswith(" b")
    assert tokenizer.fixed_text(tokenizer.encode("𓀀")[-1]) is None


# The first is a special token in one vocabulary, and unknown in the other.
@pytest.mark.parametrize("token", [50256, 10**6, "the last byte of a character"])
def test_a_run_of_tokens_without_text_is_decoded_only_once(tokenizer, token):
    token = tokenizer.encode("𓀀")[-1] if isinstance(token, str) else token
    prompt = tokenizer.encode("a")
    reply = [token] * 1000 + tokenizer.encode("b c", add_special_tokens=False)
    detokenizer = Detokenizer(tokenizer, prompt)
    with patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        text = "".join(map(detokenizer.add, reply))
    assert "a" + text == tokenizer.decode(prompt + reply)
    assert sum(len(call.args[0]) for call in decode.call_args_list) < 2 * len(reply)
