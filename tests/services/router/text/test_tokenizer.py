"""Loading a tokenizer, and the bytes of its tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from transom import TransomError
from transom.services.router.text.tokenizer import Tokenizer

texts = st.text("ab c\né日本🙂𓀀", min_size=1, max_size=12)


@given(texts)
def test_token_bytes_join_up_to_the_text(tokenizer, text):
    data = b"".join(map(tokenizer.token_bytes, tokenizer.encode(text)))
    assert data.decode() in (text, " " + text)


def test_a_model_without_a_tokenizer_says_so(tmp_path):
    with pytest.raises(TransomError, match="has no tokenizer"):
        Tokenizer(tmp_path)
