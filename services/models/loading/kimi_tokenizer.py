"""Kimi's tokenizer, which is published as tiktoken's ranks and a Python class. That class is never run."""

from base64 import b64decode
from pathlib import Path
from typing import Any, cast

from transom import TransomError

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


def is_kimi_tokenizer(config: dict[str, Any]) -> bool:
    """Tell from tokenizer_config.json. A class's name may follow that of the repository that has its code."""
    auto_map = config.get("auto_map") or {}
    classes = auto_map.get("AutoTokenizer", []) if isinstance(auto_map, dict) else auto_map
    return any(str(name).rpartition("--")[2] == _CLASS for name in classes)


def load_kimi_tokenizer(folder: Path, config: dict[str, Any]) -> Any:
    """Return a transformers tokenizer that has the same tokens. `config` is the content of tokenizer_config.json."""
    # Only here, since the import takes seconds and grammars can usually do without it.
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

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
            raise TransomError(f"the token {token.content!r} of tokenizer_config.json cannot have the id {token_id}")

    named = {name: _content(config[name]) for name in _NAMED_TOKENS if config.get(name)}
    template = _read_template(folder, config)
    return cast(Any, PreTrainedTokenizerFast)(tokenizer_object=backend, chat_template=template, **named)


def _read_ranks(file: Path) -> dict[bytes, int]:
    """Each line has a token's bytes in base64, and its rank, which is its id."""
    try:
        lines = [line.split() for line in file.read_bytes().splitlines() if line]
        ranks = {b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError:
        raise TransomError(f"{file.name} is not a tiktoken vocabulary, but perhaps a Git LFS pointer") from None
    has_all_bytes = all(bytes([byte]) in ranks for byte in range(256))
    if not has_all_bytes or sorted(ranks.values()) != list(range(len(ranks))):
        raise TransomError(f"{file.name} is incomplete")
    return ranks


def _added_tokens(config: dict[str, Any], first_id: int) -> dict[int, Any]:
    """The ids after the ranks are reserved, and the config names some of them."""
    from transformers import AddedToken

    listed = {int(token_id): token for token_id, token in config.get("added_tokens_decoder", {}).items()}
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
    return file.read_text(encoding="utf-8") if file.exists() else config.get("chat_template")
