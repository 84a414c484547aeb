"""Tokenizers as checkpoints store them, against SentencePiece and the tokenizers library."""

import json

import pytest
import transformers as hf
from llguidance import LLTokenizer

from support.checkpoints import ROTARY, byte_tokenizer, folder_with_config, save_checkpoint
from support.sentencepiece_models import SENTENCEPIECE_VOCAB, STYLES, save_sentencepiece
from support.servers import TINY, served
from transom import TransomError
from transom.services.models.loading.tokenizer import load_tokenizer, tokenizer_json_for_grammars
from transom.services.router.text.detokenizer import Detokenizer
from transom.services.router.text.tokenizer import Tokenizer

TEXTS = ["the quick brown fox", "a lazy  dog ", "yes\nno\n\n\tjumps", "over 日本 🙂 é!"]


def streamed(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.pending_text()


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("model_type", STYLES)
def test_a_sentencepiece_model_alone_gives_its_own_tokens_and_keeps_spaces(tmp_path, model_type, has_config):
    processor = save_sentencepiece(model_type, folder_with_config(tmp_path, model_type=model_type))
    if not has_config:
        (tmp_path / "tokenizer_config.json").unlink()
    tokenizer = Tokenizer(tmp_path)
    for text in TEXTS:
        tokens = processor.encode(text)
        assert tokenizer.encode(text) == [processor.bos_id()] * has_config + tokens
        assert tokenizer.decode(tokens) == streamed(tokenizer, [], tokens) == text
    prompt = processor.encode("the")
    assert streamed(tokenizer, prompt, processor.encode("the lazy dog")[len(prompt) :]) == " lazy dog"


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize("model_type", STYLES)
def test_the_text_that_a_grammar_forces_keeps_its_spaces(tmp_path, model_type, is_converted):
    processor = save_sentencepiece(model_type, folder_with_config(tmp_path, model_type=model_type))
    if is_converted:
        load_tokenizer(tmp_path).save_pretrained(tmp_path)
    tokenizer = LLTokenizer(tokenizer_json_for_grammars(tmp_path), eos_token=processor.eos_id())
    token_bytes = Tokenizer(tmp_path).token_bytes
    for text in [*TEXTS, " the", "  the", " "]:
        tokens = tokenizer.tokenize_str(text)
        assert tokenizer.decode_bytes(tokens) == b"".join(map(token_bytes, tokens)) == text.encode()
    assert tokenizer.tokenize_str(" the") == processor.encode("the the")[-1:]


@pytest.mark.wide
@pytest.mark.parametrize("model_type", STYLES)
def test_a_model_with_only_a_sentencepiece_model_is_served(tmp_path, model_type):
    processor = save_sentencepiece(model_type, tmp_path)
    fields = {"vocab_size": SENTENCEPIECE_VOCAB, "bos_token_id": processor.bos_id(), "eos_token_id": processor.eos_id()}
    save_checkpoint(hf.AutoConfig.for_model(model_type, **ROTARY | fields), tmp_path)
    save_sentencepiece(model_type, tmp_path)
    phrase = "yes the lazy 日\nfox"
    schema = {"type": "object", "properties": {"a b": {"const": phrase}}, "required": ["a b"]}
    schema["additionalProperties"] = False
    with served(tmp_path, *TINY, "--backend=torch") as service:
        [word] = processor.encode("the the")[-1:]
        choice = service.complete("a lazy dog", 3, echo=True, logit_bias={word: 100}).choices[0]
        assert choice.text == "a lazy dog the the the"
        reply = service.client.chat.completions.create(
            model=service.model,
            messages=[{"role": "user", "content": "yes no"}],
            response_format={"type": "json_schema", "json_schema": {"name": "phrase", "schema": schema}},
            temperature=0,
        )
        assert json.loads(reply.choices[0].message.content) == {"a b": phrase}


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "deepseek_v32", "deepseek_v4"])
def test_a_byte_level_tokenizer_that_is_labelled_as_llamas_keeps_its_text(tmp_path, model_type):
    """DeepSeek's distilled models are published like this."""
    backend = byte_tokenizer().backend_tokenizer
    backend.save(str(folder_with_config(tmp_path, model_type=model_type) / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    tokenizer = Tokenizer(tmp_path)
    for text in TEXTS:
        tokens = backend.encode(text).ids
        assert tokenizer.encode(text) == tokens
        assert streamed(tokenizer, [], tokens) == text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no tokenizer: .*copy in the tokenizer files that were published"),
        ({"tokenizer.json": "{"}, "cannot load the tokenizer"),
        ({"tokenizer.model": "version https://git-lfs.github.com/spec/v1"}, "is not a SentencePiece model"),
        ({"tokenizer.model": "IQ== 0\nIg== 1\n"}, "is not a SentencePiece model"),
        ({"tokenizer.model": ""}, "is not a SentencePiece model"),
        ({"vocab.json": '{"a": 0}'}, "LlamaTokenizer finds no vocabulary in vocab.json"),
    ],
)
def test_a_folder_without_a_usable_tokenizer_says_so(tmp_path, files, message):
    folder_with_config(tmp_path, model_type="llama")
    for name, content in (files | {"tokenizer_config.json": '{"tokenizer_class": "LlamaTokenizer"}'}).items():
        (tmp_path / name).write_text(content)
    with pytest.raises(TransomError, match=message):
        load_tokenizer(tmp_path)
