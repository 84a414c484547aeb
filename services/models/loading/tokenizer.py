"""Loads a checkpoint's tokenizer, from whichever files transformers would read."""

import json
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from transom import TransomError
from transom.services.models.loading.checkpoint import read_json
from transom.services.models.loading.kimi_tokenizer import (
    CONFIG_FILE,
    RANKS_FILE,
    has_kimi_tokenizer,
    load_kimi_tokenizer,
)

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", RANKS_FILE)
_ADD_FILES = "copy in the tokenizer files that were published with the model, or with the model that it was made of"
_UNKNOWN_PATTERN = (
    f"{RANKS_FILE} does not say how to split text, and the checkpoint's code is never run; for Kimi, use the "
    f"{CONFIG_FILE} that Moonshot published; for another model, add a tokenizer.json, which "
    "transformers.integrations.tiktoken.convert_tiktoken_to_fast can make"
)


def load_tokenizer(folder: Path) -> Any:
    """Return the transformers tokenizer of the model in `folder`. Its `backend_tokenizer` neither cuts nor pads."""
    present = [name for name in _TOKENIZER_FILES if (folder / name).exists()]
    if not present:
        raise TransomError(f"{folder} has no tokenizer: none of {', '.join(_TOKENIZER_FILES)}; {_ADD_FILES}")
    is_kimis = has_kimi_tokenizer(folder)
    if present == [RANKS_FILE] and not is_kimis:
        # transformers would guess the pattern, and so give other tokens than the model was trained on.
        raise TransomError(f"cannot load the tokenizer in {folder}: {_UNKNOWN_PATTERN}")
    try:
        tokenizer = load_kimi_tokenizer(folder) if is_kimis else _load_with_transformers(folder)
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # transformers and tokenizers raise many types for a bad file
        raise _refusal(folder, present, str(error)) from None

    # A class that finds none of its own files starts with only the special tokens, and would drop all text.
    added = backend.get_added_tokens_decoder()
    if all(token in added for token in range(backend.get_vocab_size())):
        raise _refusal(folder, present, f"{type(tokenizer).__name__} finds no vocabulary in {', '.join(present)}")
    backend.no_truncation()
    backend.no_padding()
    return tokenizer


def _load_with_transformers(folder: Path) -> Any:
    # Only here, since the import takes seconds and grammars can usually do without it.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except ValueError:
        # It insists on a class of the checkpoint's own, even where tokenizer.json describes the whole tokenizer.
        has_own_class = (folder / CONFIG_FILE).exists() and "auto_map" in read_json(folder / CONFIG_FILE)
        if has_own_class and (folder / "tokenizer.json").exists():
            return PreTrainedTokenizerFast.from_pretrained(folder, trust_remote_code=False)
        raise


def _refusal(folder: Path, present: list[str], cause: str) -> TransomError:
    # transformers takes any other file of this name for tiktoken's, and only says that tiktoken is missing.
    if present == ["tokenizer.model"] and not _is_sentencepiece(folder / "tokenizer.model"):
        cause = "tokenizer.model is not a SentencePiece model, and there is no tokenizer.json"
    return TransomError(f"cannot load the tokenizer in {folder}: {cause}; {_ADD_FILES}")


def _is_sentencepiece(path: Path) -> bool:
    try:
        SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError):
        return False
    return True


def tokenizer_json_for_grammars(folder: Path) -> str:
    """Return the tokenizer in the format of tokenizer.json, with no step that adds or removes spaces.

    A grammar tokenizes the text that it forces, in the middle of a reply. SentencePiece's rules for a whole text, such
    as a space before it, would make those tokens spell something else.
    """
    file = folder / "tokenizer.json"
    is_described = file.exists() and not has_kimi_tokenizer(folder)
    text: str = file.read_text(encoding="utf-8") if is_described else load_tokenizer(folder).backend_tokenizer.to_str()
    if '"ByteFallback"' not in text:  # not SentencePiece's, and slow to parse
        return text
    description = json.loads(text)
    normalizer = description.get("normalizer") or {}
    steps = normalizer.get("normalizers", [normalizer])
    marking_spaces = [step for step in steps if step.get("pattern") == {"String": " "}]
    if not normalizer or marking_spaces == steps:
        return text
    return json.dumps(description | {"normalizer": {"type": "Sequence", "normalizers": marking_spaces}})
