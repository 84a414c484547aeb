"""Indexes a model's vocabulary for llguidance. This is a worker's only use of the tokenizer."""

from pathlib import Path

from llguidance import LLTokenizer

from transom.services.models.loading.tokenizer import load_tokenizer, tokenizer_json_for_grammars


def index_vocabulary(folder: Path, end_tokens: list[int]) -> LLTokenizer:
    eos_token = end_tokens or load_tokenizer(folder).eos_token_id
    return LLTokenizer(tokenizer_json_for_grammars(folder), eos_token=eos_token)
