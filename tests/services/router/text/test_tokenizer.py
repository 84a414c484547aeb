"""The bytes of a tokenizer's tokens."""

from hypothesis import given
from hypothesis import strategies as st

from support.checkpoints import folder_with_config
from support.sentencepiece_models import save_sentencepiece
from transom.services.router.text.tokenizer import Tokenizer

texts = st.text("ab c\né日本🙂𓀀", min_size=1, max_size=12)


@given(texts)
def test_token_bytes_join_up_to_the_text(tokenizer, text):
    data = b"".join(map(tokenizer.token_bytes, tokenizer.encode(text)))
    assert data.decode() in (text, " " + text)


def test_an_added_run_of_space_markers_stands_for_spaces(tmp_path):
    processor = save_sentencepiece("gemma2", folder_with_config(tmp_path, model_type="gemma2"))
    tokenizer = Tokenizer(tmp_path)
    token = processor.piece_to_id("\u2581\u2581")
    assert tokenizer.token_text(token) == tokenizer.decode([token]) == "  "
