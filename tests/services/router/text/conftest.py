"""A tokenizer of each common kind."""

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from support.checkpoints import GPT_NEO
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.router.text.tokenizer import Tokenizer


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
