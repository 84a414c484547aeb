"""A text that is tokenized in pieces has the tokens of the whole."""

import random
from unittest.mock import Mock

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from support.checkpoints import SMOLLM
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.router.text import long_texts
from transom.services.router.text.long_texts import encode_in_pieces

UNITS = ["a", "ab", "The ", " cat", "1", "12", "1 ", " ", "\n", " \n", ".", "e\u0301", "日本", "𓀀", "<s>"]
PIECE_CHARACTERS = 512
# Like those of recent models, it takes digits in threes, and white space up to its last line break.
WORDS = r" ?\p{L}+|\p{N}{1,3}|\s*\n|\s+(?!\S)|\s|[^\s\p{L}\p{N}]+"


def random_text(rng):
    return "".join(rng.choice(UNITS) * rng.choice([1] * 20 + [2, 3, 50, 301]) for _ in range(300))


def trained(kind):
    """Trained on such texts, it has tokens for their runs. With `sentencepiece`, those reach across spaces."""
    backend = Tokenizer(models.BPE())
    if kind == "sentencepiece":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    else:
        backend.normalizer = normalizers.NFC()
        steps = [pre_tokenizers.Split(Regex(WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<s>", "</s>"], max_token_length=12)
    backend.train_from_iterator([random_text(random.Random(seed)) for seed in range(5)], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    return backend


@pytest.fixture(scope="module", params=["SmolLM2", "byte level", "sentencepiece"])
def backend(request):
    if request.param == "SmolLM2":
        return Tokenizer.from_file(str(find_checkpoint(SMOLLM, None).folder / "tokenizer.json"))
    return trained(request.param)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(long_texts, "_PIECE_CHARACTERS", PIECE_CHARACTERS)
    monkeypatch.setattr(long_texts, "_OVERLAP_CHARACTERS", 128)


def test_random_texts_have_the_tokens_of_the_whole(backend):
    for seed in range(40):
        text, add_special_tokens = random_text(random.Random(seed)), seed % 2 == 0
        whole = backend.encode(text, add_special_tokens=add_special_tokens).ids
        assert encode_in_pieces(backend, text, add_special_tokens) == whole, f"seed {seed}"


@pytest.mark.parametrize("unit", UNITS)
def test_a_run_has_the_tokens_of_the_whole_for_linear_work(backend, unit):
    text = f"a\n{unit * 5000}\n"
    watched = Mock(wraps=backend)
    assert encode_in_pieces(watched, text, add_special_tokens=True) == backend.encode(text).ids
    assert sum(len(call.args[0][0]) for call in watched.encode_batch.call_args_list) < 4 * len(text)


@pytest.mark.parametrize("lead", range(3))
@pytest.mark.parametrize(
    "run",
    [f"\n{' ' * 5000}\n", "2" * 5000 + "1" * 7, "a" + "\u0301" * 5000 + "\u0323"],
    ids=["white space", "digits", "marks"],
)
def test_a_run_is_tokenized_with_both_its_ends_in_sight(run, lead):
    pieces = ["a", "\n", " ", "\n ", "1", "11", "2", "\u0301", "\u00e1", "\u1ea1"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("\n", " "), ("1", "1")]))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(WORDS), "isolated")
    text = "a" * lead + run
    assert encode_in_pieces(backend, text, add_special_tokens=True) == backend.encode(text).ids


def test_pieces_that_are_out_of_step_are_not_joined():
    """Tokens span two words here, and the space that is put before a piece shifts them all."""
    pieces = ["a", " ", " a", " a a", "  "]
    merges = [(" ", " "), (" ", "a"), (" a", " a")]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.normalizer = normalizers.Prepend(" ")
    text = "a" + " a" * 5000
    assert encode_in_pieces(backend, text, add_special_tokens=True) == backend.encode(text).ids


@pytest.mark.parametrize("sentence", ["The cat ab 12.\n", "日本."])
def test_prose_needs_no_larger_piece(backend, sentence):
    watched = Mock(wraps=backend)
    encode_in_pieces(watched, sentence * 1000, add_special_tokens=True)
    assert max(len(call.args[0][0]) for call in watched.encode_batch.call_args_list) == PIECE_CHARACTERS
