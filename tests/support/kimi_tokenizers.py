"""A small tokenizer in the files that Kimi's is published in, and tiktoken's own reading of it."""

import json
from base64 import b64encode

import tiktoken
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from support.templates import template_of

# Spelled out, so that it checks the product's.
PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
RESERVED_IDS = 256
# Each is at its place among the reserved ids.
SPECIAL = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<|im_user|>": 3, "<|im_assistant|>": 4, "<|im_system|>": 10}
SPECIAL |= {"<|im_middle|>": 17, "[UNK]": 254, "[PAD]": 255}
PLAIN = {"<|tool_calls_section_begin|>": 11, "<|tool_calls_section_end|>": 12, "<|tool_call_begin|>": 13}
PLAIN |= {"<|tool_call_argument_begin|>": 14, "<|tool_call_end|>": 15, "<think>": 22, "</think>": 23}


def train_ranks(texts, count):
    """Its merges heed no pattern, so that a text which is split at a wrong place gets other tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=count, initial_alphabet=alphabet, max_token_length=8, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return ranks_of(tokenizer.get_vocab())


def ranks_of(vocabulary):
    """Convert a byte-level vocabulary of the tokenizers library."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    return {bytes(map(byte_of.get, token)): rank for token, rank in vocabulary.items()}


def save_kimi_tokenizer(folder, ranks):
    """Give `folder` this tokenizer in place of its own, and return tiktoken's encoding. Its code fails if it is run."""
    (folder / "tokenizer.json").unlink(missing_ok=True)
    lines = [b"%s %d\n" % (b64encode(token), ranks[token]) for token in sorted(ranks, key=ranks.get)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('the code of the checkpoint was run')")
    (folder / "chat_template.jinja").write_text(template_of("kimi-k2.5"))

    names = {len(ranks) + place: name for name, place in (SPECIAL | PLAIN).items()}
    config = {
        "added_tokens_decoder": {token: {"content": name, "special": name in SPECIAL} for token, name in names.items()},
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        **{f"{name}_token": f"[{name.upper()}]" for name in ("bos", "eos", "unk", "pad")},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    reserved = range(len(ranks), len(ranks) + RESERVED_IDS)
    added = {names.get(token, f"<|reserved_token_{token}|>"): token for token in reserved}
    return tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=added)
