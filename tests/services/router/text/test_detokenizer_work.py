"""Detokenizing takes linear work and gives the text of whole decoding, for any decoder and any tokens."""

import random
from functools import cache
from itertools import product
from unittest.mock import patch

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from transom.services.router.text.detokenizer import Detokenizer
from transom.services.router.text.tokenizer import REPLACEMENT, Tokenizer

SPACE = "\u2581"
SENTENCEPIECE = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
USUAL_DECODERS = {
    "byte level": decoders.ByteLevel(),
    "Llama": decoders.Sequence([*SENTENCEPIECE, decoders.Strip(" ", 1, 0)]),
    "Gemma": decoders.Sequence(SENTENCEPIECE),
}
# With these a token's text depends on its neighbours, or may be empty.
DECODERS = USUAL_DECODERS | {
    "none": None,
    "metaspace": decoders.Metaspace(),
    "metaspace and bytes": decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()]),
    "word piece": decoders.WordPiece(),
    "end of word": decoders.BPEDecoder(),
    "CTC": decoders.CTC(),
    "drops the marker": decoders.Sequence([decoders.Replace(SPACE, ""), decoders.Fuse()]),
}
WORDS = ["a", f"{SPACE}b", SPACE, "##c", "d</w>", "<pad>", REPLACEMENT, f"e{REPLACEMENT}"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
KEPT, SKIPPED = "<|kept|>", "<|skipped|>"
# Tokens decoded for each token given. Work that is quadratic comes to hundreds at these lengths.
WORK_BOUND = 20
RUN = 400


@pytest.fixture(scope="module")
def tokenizer_with(tmp_path_factory):
    @cache
    def build(decoder):
        spelled_bytes = sorted(pre_tokenizers.ByteLevel.alphabet()) if decoder == "byte level" else BYTES
        pieces = dict.fromkeys(spelled_bytes + WORDS)
        backend = Backend(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
        if DECODERS[decoder] is not None:
            backend.decoder = DECODERS[decoder]
        backend.add_special_tokens([KEPT, SKIPPED])
        folder = tmp_path_factory.mktemp("tokenizer")
        PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
        tokenizer = Tokenizer(folder)
        tokenizer.vocab = backend.get_vocab()
        # The token of each byte.
        tokenizer.bytes = sorted(range(256), key=tokenizer.token_bytes)
        return tokenizer

    return build


def spell(tokenizer, *parts):
    """Each part is a piece of the vocabulary, or bytes to be spelled one by one."""
    tokens = []
    for part in parts:
        is_piece = isinstance(part, str)
        tokens += [tokenizer.vocab[part]] if is_piece else [tokenizer.bytes[byte] for byte in part]
    return tokens


def stream(tokenizer, prompt, reply):
    """Return the pieces of text, with the held-back rest as the last, and how many tokens were decoded for them."""
    decoded = 0

    def decode(tokens, whole=tokenizer.decode):
        nonlocal decoded
        decoded += len(tokens)
        return whole(tokens)

    for token in set(reply):
        tokenizer.fixed_text(token)  # worked out once in a process
    detokenizer = Detokenizer(tokenizer, prompt, [KEPT])
    with patch.object(tokenizer, "decode", decode):
        return [*map(detokenizer.add, reply), detokenizer.pending_text()], decoded


CHARACTERS = [b"A", "日".encode(), REPLACEMENT.encode()]
BROKEN = [b"\x80", b"\xff", b"\xe6\x97", b"\xed\xa0\x80"]


@pytest.mark.parametrize("decoder", DECODERS)
def test_a_long_run_of_anything_takes_linear_work(tokenizer_with, decoder):
    tokenizer = tokenizer_with(decoder)
    units = [[part] for part in [*WORDS, *CHARACTERS, *BROKEN, SKIPPED]]
    units += [[b"\x80A", REPLACEMENT], [b"\x80", KEPT], [KEPT]]
    for start, unit in product([[], [b"\xff"], [b"\x80" * RUN, "a"]], units):
        reply = spell(tokenizer, *start, *unit * RUN, "a")
        _, decoded = stream(tokenizer, spell(tokenizer, "a"), reply)
        assert decoded < WORK_BOUND * len(reply), (start[-1:], unit)


@pytest.mark.parametrize("decoder", USUAL_DECODERS)
@pytest.mark.parametrize("unit", [b"A", b"\x80", b"\xe6", REPLACEMENT, REPLACEMENT.encode()])
def test_a_word_after_a_broken_run_comes_out_at_once(tokenizer_with, decoder, unit):
    tokenizer = tokenizer_with(decoder)
    reply = spell(tokenizer, b"\xff", *[unit] * RUN, "a")
    pieces, _ = stream(tokenizer, [], reply)
    assert "".join(pieces[:-1]) == tokenizer.decode(reply)


def random_reply(tokenizer, rng):
    """Runs of words, and runs of bytes that are whole characters or start with an invalid byte.

    A byte that breaks a run later on would, in whole decoding, take back characters that a stream has already sent.
    """
    parts = []
    for _ in range(rng.randrange(8)):
        length = rng.choice([1, 2, 3, 40])
        kind = rng.randrange(3)
        if kind == 0:
            parts += [rng.choice([*WORDS, SKIPPED])] * length
        elif kind == 1:
            parts += rng.choices(CHARACTERS, k=length)
        else:
            parts += [b"\xff", *rng.choices(CHARACTERS + BROKEN, k=length)]
        parts.append(rng.choice(WORDS))
    return spell(tokenizer, *parts)


@pytest.mark.parametrize("decoder", DECODERS)
def test_random_tokens_give_the_text_of_whole_decoding(tokenizer_with, decoder):
    tokenizer = tokenizer_with(decoder)
    for seed in range(150):
        rng = random.Random(seed)
        prompt = spell(tokenizer, *rng.choice([[], ["a"], ["a", f"{SPACE}b"]]))
        reply = random_reply(tokenizer, rng)
        pieces, decoded = stream(tokenizer, prompt, reply)
        assert tokenizer.decode(prompt) + "".join(pieces) == tokenizer.decode(prompt + reply), seed
        assert decoded <= WORK_BOUND * len(prompt + reply), seed
