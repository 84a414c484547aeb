"""Kimi's tiktoken.model, against tiktoken itself."""

import json
import random
import shutil

import pytest

from support.checkpoints import folder_with_config
from support.kimi_tokenizers import RESERVED_IDS, save_kimi_tokenizer, train_ranks
from support.templates import template_of
from transom import TransomError
from transom.services.generation.grammars.tokenizer import index_vocabulary
from transom.services.models.loading.tokenizer import load_tokenizer
from transom.services.router.text.detokenizer import Detokenizer
from transom.services.router.text.tokenizer import Tokenizer

PIECES = [
    *["你好", "世界", "々", "𠮷", "ひらがな", "한국어", "\uff0c", "。", "Привет", "مرحبا", "नमस्ते", "é", "e\u0301", "ǅ"],
    *["the", "The", "HTTP", "camelCase", "'s", "'LL", "'", "1", "2024", "٣", "½", ".", "</", '{"', "_", "/"],
    *[" ", "   ", "\n", "\r\n", "\t", "\u00a0", "\u3000", "\x85", "\x1c", "\x00", "🙂", "👩\u200d👩\u200d👧", "🇳🇴"],
]
MARKERS = ["<|im_end|>", "<think>", "[BOS]", "<|reserved_token_2100|>", "<|im_", "<|reserved_token_7|>"]


def random_texts(pieces, count):
    rng = random.Random(0)
    return ["".join(rng.choices(pieces, k=rng.randrange(30))) for _ in range(count)]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = folder_with_config(tmp_path_factory.mktemp("kimi"), model_type="kimi_k2")
    return folder, save_kimi_tokenizer(folder, train_ranks(random_texts(PIECES, 1000), 2000))


@pytest.fixture
def folder(published, tmp_path):
    return shutil.copytree(published[0], tmp_path / "model")


def test_text_gets_tiktokens_tokens_in_the_router_and_in_grammars(published):
    folder, encoding = published
    tokenizer = Tokenizer(folder)
    vocabulary = index_vocabulary(folder, [])
    for text in random_texts(PIECES + MARKERS, 1000):
        assert tokenizer.encode(text) == encoding.encode(text, allowed_special="all"), text
    for text in random_texts(PIECES, 100):
        tokens = encoding.encode(text)
        assert vocabulary.tokenize_str(text) == tokens
        detokenizer = Detokenizer(tokenizer, [])
        assert "".join(map(detokenizer.add, tokens)) + detokenizer.pending_text() == text


def test_every_id_has_tiktokens_bytes_and_only_special_ones_are_silent(published):
    folder, encoding = published
    tokenizer = Tokenizer(folder)
    assert len(tokenizer.pretrained) == encoding.n_vocab == 2000 + RESERVED_IDS
    assert all(tokenizer.token_bytes(each) == encoding.decode_bytes([each]) for each in range(encoding.n_vocab))
    assert tokenizer.decode(tokenizer.encode("[BOS]<think>a<|reserved_token_2100|><|im_end|>")) == "<think>a"
    assert tokenizer.eos_token == encoding.encode_single_token("[EOS]")
    assert tokenizer.pretrained.chat_template == template_of("kimi-k2.5")


def test_a_template_may_be_in_the_config(folder):
    (folder / "chat_template.jinja").unlink()
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "{{ messages }}"}))
    assert load_tokenizer(folder).chat_template == "{{ messages }}"


def test_an_editors_byte_order_mark_is_no_part_of_the_template(folder):
    (folder / "chat_template.jinja").write_text("{{ messages }}", encoding="utf-8-sig")
    assert load_tokenizer(folder).chat_template == "{{ messages }}"


def add_tokenizer_json(folder):
    backend = load_tokenizer(folder).backend_tokenizer
    backend.add_tokens(["only here"])
    backend.save(str(folder / "tokenizer.json"))


def test_a_tokenizer_json_beside_it_counts_for_nothing_as_in_kimis_class(published, folder):
    add_tokenizer_json(folder)
    expected = published[1].encode("only here")
    assert Tokenizer(folder).encode("only here") == index_vocabulary(folder, []).tokenize_str("only here") == expected


@pytest.mark.parametrize("word", ["tokenization_kimi", "added_tokens_decoder"])
def test_without_kimis_config_a_tokenizer_json_stands_in_for_the_checkpoints_class(folder, word):
    add_tokenizer_json(folder)
    config = folder / "tokenizer_config.json"
    config.write_text(config.read_text().replace(word, "other"))
    assert Tokenizer(folder).encode("only here") == [2000 + RESERVED_IDS]


UNKNOWN = "how to split .*that Moonshot published.*tiktoken_to_fast"


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("tiktoken.model", lambda _: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer; copy in the"),
        ("tiktoken.model", lambda _: b"", "is incomplete"),
        ("tiktoken.model", lambda data: b"\n".join(data.splitlines()[:-1]), "1999 tokens, which does not fit"),
        ("tokenizer_config.json", lambda data: data[:99], "cannot read .*tokenizer_config.json"),
        ("tokenizer_config.json", lambda data: data.replace(b"<think>", b"a"), "'a' .* cannot have the id 2022"),
        ("tokenizer_config.json", lambda data: data.replace(b"[EOS]", b"</s>", 1), "eos_token .* not in the vocab"),
        ("tokenizer_config.json", lambda data: data.replace(b"added_tokens_", b""), UNKNOWN),
        ("tokenizer_config.json", lambda data: data.replace(b"_kimi", b"_other"), UNKNOWN),
        ("chat_template.jinja", lambda data: data.decode().encode("utf-16"), "chat_template.jinja is not UTF-8"),
    ],
    ids=["pointer", "empty", "cut short", "cut config", "clash", "unknown end", "no names", "another class", "utf-16"],
)
def test_files_that_would_give_other_tokens_are_refused(folder, name, edit, message):
    (folder / name).write_bytes(edit((folder / name).read_bytes()))
    with pytest.raises(TransomError, match=message):
        load_tokenizer(folder)
