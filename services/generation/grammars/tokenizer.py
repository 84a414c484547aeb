"""Indexes a model's vocabulary for llguidance. This is a worker's only use of the tokenizer."""

from pathlib import Path

from llguidance import LLTokenizer


def index_vocabulary(folder: Path, end_tokens: list[int]) -> LLTokenizer:
    file = folder / "tokenizer.json"
    if file.exists() and end_tokens:
        return LLTokenizer(file.read_text(encoding="utf-8"), eos_token=end_tokens)
    # Only if need be, since importing transformers takes seconds.
    from llguidance.hf import from_tokenizer

    from transom.services.models.loading.tokenizer import load_tokenizer

    return from_tokenizer(load_tokenizer(folder), eos_token=end_tokens or None)
