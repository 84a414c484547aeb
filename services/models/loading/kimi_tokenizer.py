"""Kimi's tokenizer, which is published as tiktoken's ranks and a Python class. That class is never run."""

from base64 import b64decode
from pathlib import Path
from typing import Any, cast

from transom import TransomError
from transom.services.models.loading.checkpoint import read_json

CONFIG_FILE = "tokenizer_config.json"
RANKS_FILE = "tiktoken.model"

_CLASS = "tokenization_kimi.TikTokenTokenizer"
_RESERVED_IDS = 256
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# No token spans two of these pieces.
_PIECES = (
    r"[\p{Han}]+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def has_kimi_tokenizer(folder: Path) -> bool:
    """Tell whether a folder has all that Kimi's class reads.

    The class heeds no tokenizer.json, and one that a tool has saved beside these files may have a guessed pattern.
    """
    if not (folder / RANKS_FILE).exists() or not (folder / CONFIG_FILE).exists():
        return False
    config = read_json(folder / CONFIG_FILE)
    # The class is in a list or in a map, and may follow the name of the repository that has its code.
    return _CLASS in str(config.get("auto_map")) and bool(config.get("added_tokens_decoder"))


def load_kimi_tokenizer(folder: Path) -> Any:
    """Return a transformers tokenizer that has the same tokens."""
    # Only here, since the import takes seconds and grammars can usually do without it.
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    config = read_json(folder / CONFIG_FILE)
    ranks = _read_ranks(folder / RANKS_FILE)

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            """tiktoken's own reader keeps a copy of each file by its path, and would miss that it has changed."""
            return ranks

    backend = cast(Any, Converter)(pattern="|".join(_PIECES)).converted()
    added_tokens = _added_tokens(config, first_id=len(ranks))
    backend.add_tokens(list(added_tokens.values()))
    for token_id, token in added_tokens.items():
        if backend.token_to_id(token.content) != token_id:
            raise TransomError(f"the token {token.content!r} of {CONFIG_FILE} cannot have the id {token_id}")

    named = {name: _content(config[name]) for name in _NAMED_TOKENS if config.get(name)}
    for name, content in named.items():
        # transformers would give it a new id, which the model does not have.
        if backend.token_to_id(content) is None:
            raise TransomError(f"the {name} of {CONFIG_FILE}, {content!r}, is not in the vocabulary")
    template = _read_template(folder, config)
    return cast(Any, PreTrainedTokenizerFast)(tokenizer_object=backend, chat_template=template, **named)


def _read_ranks(file: Path) -> dict[bytes, int]:
    """Each line has a token's bytes in base64, and its rank, which is its id."""
    try:
        lines = [line.split() for line in file.read_bytes().splitlines() if line]
        ranks = {b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError:
        raise TransomError(f"{file.name} is damaged, or is only a Git LFS pointer") from None
    has_all_bytes = all(bytes([byte]) in ranks for byte in range(256))
    if not has_all_bytes or sorted(ranks.values()) != list(range(len(ranks))):
        raise TransomError(f"{file.name} is incomplete")
    return ranks


def _added_tokens(config: dict[str, Any], first_id: int) -> dict[int, Any]:
    """The ids after the ranks are reserved, and the config names some of them."""
    from transformers import AddedToken

    listed = {int(token_id): token for token_id, token in config["added_tokens_decoder"].items()}
    ids = range(first_id, first_id + _RESERVED_IDS)
    # A file that was cut short at the end of a line shows only here.
    if strays := listed.keys() - set(ids):
        raise TransomError(f"{RANKS_FILE} has {first_id} tokens, which does not fit the added token {min(strays)}")
    tokens = {}
    for token_id in ids:
        token = listed.get(token_id, {"content": f"<|reserved_token_{token_id}|>", "special": True})
        tokens[token_id] = AddedToken(token["content"], special=bool(token.get("special")), normalized=False)
    return tokens


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _read_template(folder: Path, config: dict[str, Any]) -> Any:
    file = folder / "chat_template.jinja"
    try:
        return file.read_text(encoding="utf-8-sig") if file.exists() else config.get("chat_template")
    except UnicodeError:
        raise TransomError(f"{file.name} is not UTF-8 text") from None
