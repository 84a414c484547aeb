"""Real SentencePiece models, trained in a moment, in folders like those of Llama 2, Mistral and Gemma."""

import io
import json
import random
from functools import cache

import sentencepiece

from support.checkpoints import CHAT_TEMPLATE, VOCAB

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "yes", "no"]
_TRAINING = {
    "model_type": "bpe",
    "vocab_size": VOCAB + 20,
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "num_threads": 1,
    "minloglevel": 2,
}
SENTENCEPIECE_VOCAB = _TRAINING["vocab_size"]

_LLAMA_CONFIG = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_GEMMA_CONFIG = {"tokenizer_class": "GemmaTokenizer", "bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
_GEMMA_TRAINING = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
_GEMMA_TRAINING |= {"add_dummy_prefix": False, "user_defined_symbols": ["<mask>", "\n", "\u2581\u2581"]}
# For each `model_type`: how its model is trained, and its tokenizer_config.json.
STYLES = {
    "llama": ({}, _LLAMA_CONFIG | {"legacy": False}),
    "mistral": ({}, _LLAMA_CONFIG | {"legacy": True}),
    "gemma2": (_GEMMA_TRAINING, _GEMMA_CONFIG),
}


@cache
def _trained(model_type):
    rng = random.Random(0)
    sentences = [" ".join(rng.choices(WORDS, k=8)) for _ in range(200)]
    model = io.BytesIO()
    settings = _TRAINING | STYLES[model_type][0]
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(sentences), model_writer=model, **settings)
    return model.getvalue()


def save_sentencepiece(model_type, folder):
    """Give `folder` a tokenizer.model in place of its tokenizer.json, and return SentencePiece's own reading of it."""
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / "tokenizer.model").write_bytes(_trained(model_type))
    config = STYLES[model_type][1] | {"add_bos_token": True, "add_eos_token": False, "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return sentencepiece.SentencePieceProcessor(model_proto=_trained(model_type))
