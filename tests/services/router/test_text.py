import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from support.checkpoints import GPT_NEO
from transom import TransomError
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.router.errors import ApiError
from transom.services.router.text.tokenizer import Detokenizer, Tokenizer, read_template


def save_sentencepiece_style(folder):
    """As Llama 2, Mistral and Gemma have it: a marker for spaces, and bytes for whatever else is missing."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + list("\u2581abc")
    backend = Backend(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["byte level", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    if request.param == "byte level":
        return Tokenizer(find_checkpoint(GPT_NEO, None).folder)
    return Tokenizer(save_sentencepiece_style(tmp_path_factory.mktemp("tokenizer")))


texts = st.text("ab c\né日本🙂𓀀", min_size=1, max_size=12)


@given(texts, texts)
def test_pieces_continue_the_prompt_and_never_split_a_character(tokenizer, prompt, reply):
    head, whole = tokenizer.encode(prompt), tokenizer.encode(prompt + reply)
    head = head if whole[: len(head)] == head else []
    detokenizer = Detokenizer(tokenizer, head)
    pieces = [detokenizer.add(token) for token in whole[len(head) :]]
    assert "".join(pieces) + detokenizer.held_back() == (reply if head else prompt + reply)


@given(texts)
def test_token_bytes_join_up_to_the_text(tokenizer, text):
    data = b"".join(map(tokenizer.token_bytes, tokenizer.encode(text)))
    assert data.decode() in (text, " " + text)


def test_a_model_without_a_template_or_tokenizer_says_so(tokenizer, tmp_path):
    with pytest.raises(ApiError, match="no chat template"):
        tokenizer.template_for(has_tools=False)
    with pytest.raises(TransomError, match="has no tokenizer"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"), [(b"\n{% if messages %}", "line 2"), (b"", "not a Jinja template"), (b"\xff", "UTF-8")]
)
def test_a_bad_template_file_is_named(tmp_path, content, cause):
    (file := tmp_path / "chat.jinja").write_bytes(content)
    with pytest.raises(TransomError, match=cause):
        read_template(file)
