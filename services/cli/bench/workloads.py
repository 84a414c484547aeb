"""What to send and when: drawn from distributions, or read from a trace."""

import random
import re
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from transom import TransomError
from transom.proto.codec import first_fault
from transom.services.cli.bench.client import PROMPT_IDS

TRACE_BLOCK_TOKENS = 512
# Each is one token in the usual vocabularies.
_WORDS = ("time", "year", "way", "day", "thing", "world", "life", "hand", "part", "child", "eye", "place", "work")


class Turn(NamedTuple):
    prompt: list[int] | str
    output_tokens: int


@dataclass(frozen=True)
class Session:
    """A request, or a chat whose turns each wait for the last one's reply."""

    starts_at: float
    turns: list[Turn]
    is_chat: bool = False
    label: str = ""


class Lengths:
    """`N`, or `LOW-HIGH` for a uniform distribution, or `MEAN~DEVIATION` for a normal one."""

    def __init__(self, text: str) -> None:
        if not (match := re.fullmatch(r"([1-9][0-9]*)(?:([-~])([0-9]+))?", text)):
            raise ValueError("must be a positive N, LOW-HIGH or MEAN~DEVIATION")
        self._first, self._is_normal, self._second = int(match[1]), match[2] == "~", int(match[3] or match[1])
        if not self._is_normal and self._second < self._first:
            raise ValueError("LOW is above HIGH")

    def draw(self, chance: random.Random) -> int:
        return (
            max(1, round(chance.gauss(self._first, self._second)))
            if self._is_normal
            else chance.randint(self._first, self._second)
        )


@dataclass(frozen=True)
class Synthetic:
    requests: int
    rate: float | None
    prompt_tokens: Lengths
    output_tokens: Lengths
    prefix_tokens: int
    prefixes: int
    turns: int
    chat: bool

    def sessions(self, chance: random.Random) -> list[Session]:
        is_chat = self.chat or self.turns > 1
        prefixes = [chance.choices(PROMPT_IDS, k=self.prefix_tokens) for _ in range(self.prefixes)]
        gaps = [chance.expovariate(self.rate) if self.rate else 0.0 for _ in range(self.requests - 1)]

        def turn(prefix: list[int]) -> Turn:
            ids = prefix + chance.choices(PROMPT_IDS, k=self.prompt_tokens.draw(chance))
            return Turn(
                " ".join(_WORDS[each % len(_WORDS)] for each in ids) if is_chat else ids,
                self.output_tokens.draw(chance),
            )

        return [
            Session(starts_at, [turn(chance.choice(prefixes)), *(turn([]) for _ in range(self.turns - 1))], is_chat)
            for starts_at in accumulate(gaps, initial=0.0)
        ]


class _TraceLine(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    timestamp: float = 0
    """In milliseconds."""
    input_length: int | None = Field(None, ge=1, le=1 << 24)
    prompt: str | None = Field(None, min_length=1)
    output_length: int = Field(ge=1)
    hash_ids: list[int] = []
    """Lines that begin with the same ids begin with the same blocks of tokens."""
    label: str = ""


class Trace:
    def __init__(self, path: Path) -> None:
        try:
            texts = path.read_text(encoding="utf-8-sig").split("\n")
        except (OSError, UnicodeError) as error:
            raise TransomError(f"cannot read {path} as UTF-8 text: {error}") from None
        self._lines = []
        for number, text in enumerate(texts, 1):
            if text.strip():
                try:
                    self._lines.append(line := _TraceLine.model_validate_json(text))
                except ValidationError as error:
                    raise TransomError(f"{path}, line {number}: {first_fault(error)}") from None
                if not (line.prompt or line.input_length):
                    raise TransomError(f"{path}, line {number}: it needs input_length or prompt")
        if not self._lines:
            raise TransomError(f"{path} has no requests")

    def sessions(self, chance: random.Random) -> list[Session]:
        salt, first = chance.random(), min(line.timestamp for line in self._lines)

        def ids(line: _TraceLine) -> list[int]:
            blocks = (
                random.Random(f"{salt} {each}").choices(PROMPT_IDS, k=TRACE_BLOCK_TOKENS) for each in line.hash_ids
            )
            shared = [token for block in blocks for token in block][: line.input_length]
            return shared + chance.choices(PROMPT_IDS, k=(line.input_length or 0) - len(shared))

        return [
            Session(
                (line.timestamp - first) / 1000, [Turn(line.prompt or ids(line), line.output_length)], label=line.label
            )
            for line in self._lines
        ]
