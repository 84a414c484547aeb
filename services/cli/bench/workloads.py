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
    """In seconds after the start of the run."""
    turns: list[Turn]
    is_chat: bool = False
    label: str = ""


class Lengths:
    """A distribution of token counts: `N`, or `LOW-HIGH` for a uniform one, or `MEAN~DEVIATION` for a normal one."""

    def __init__(self, text: str) -> None:
        match = re.fullmatch(r"([1-9][0-9]*)(?:([-~])([0-9]+))?", text)
        if not match:
            raise ValueError("must be a positive N, LOW-HIGH or MEAN~DEVIATION")
        first, separator, second = match.groups()
        self._is_normal = separator == "~"
        self._first = int(first)
        self._second = self._first if second is None else int(second)
        if not self._is_normal and self._second < self._first:
            raise ValueError("LOW is above HIGH")

    def sample(self, rng: random.Random) -> int:
        if self._is_normal:
            length = round(rng.gauss(self._first, self._second))
            return max(1, length)
        return rng.randint(self._first, self._second)


@dataclass(frozen=True)
class Synthetic:
    """A workload of random prompts. Its fields are the flags of `transom bench load`."""

    requests: int
    rate: float | None
    prompt_tokens: Lengths
    output_tokens: Lengths
    prefix_tokens: int
    prefixes: int
    turns: int
    chat: bool

    @property
    def is_chat(self) -> bool:
        return self.chat or self.turns > 1

    def sessions(self, rng: random.Random) -> list[Session]:
        prefixes = [rng.choices(PROMPT_IDS, k=self.prefix_tokens) for _ in range(self.prefixes)]
        sessions = []
        for starts_at in self._start_times(rng):
            first_turn = self._turn(rng, prefix=rng.choice(prefixes))
            later_turns = [self._turn(rng, prefix=[]) for _ in range(self.turns - 1)]
            sessions.append(Session(starts_at, [first_turn, *later_turns], self.is_chat))
        return sessions

    def _start_times(self, rng: random.Random) -> list[float]:
        """Draw Poisson arrivals. Without a rate, all sessions start at once."""
        if not self.rate:
            return [0.0] * self.requests
        intervals = [rng.expovariate(self.rate) for _ in range(self.requests - 1)]
        return list(accumulate(intervals, initial=0.0))

    def _turn(self, rng: random.Random, prefix: list[int]) -> Turn:
        token_ids = prefix + rng.choices(PROMPT_IDS, k=self.prompt_tokens.sample(rng))
        output_tokens = self.output_tokens.sample(rng)
        if not self.is_chat:
            return Turn(token_ids, output_tokens)
        # The chat route takes no token ids.
        words = [_WORDS[token_id % len(_WORDS)] for token_id in token_ids]
        return Turn(" ".join(words), output_tokens)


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
    """A workload from a JSONL file, with a request on each line."""

    def __init__(self, path: Path) -> None:
        try:
            texts = path.read_text(encoding="utf-8-sig").split("\n")
        except (OSError, UnicodeError) as error:
            raise TransomError(f"cannot read {path} as UTF-8 text: {error}") from None
        self._lines = [
            _parse_trace_line(text, where=f"{path}, line {number}")
            for number, text in enumerate(texts, start=1)
            if text.strip()
        ]
        if not self._lines:
            raise TransomError(f"{path} has no requests")

    def sessions(self, rng: random.Random) -> list[Session]:
        # With a new salt the hash ids stand for new tokens, so a repeat finds nothing of the last one in a cache.
        salt = rng.random()
        first_timestamp = min(line.timestamp for line in self._lines)
        sessions = []
        for line in self._lines:
            starts_at = (line.timestamp - first_timestamp) / 1000
            prompt = _random_prompt(line, salt, rng) if line.prompt is None else line.prompt
            sessions.append(Session(starts_at, [Turn(prompt, line.output_length)], label=line.label))
        return sessions


def _parse_trace_line(text: str, where: str) -> _TraceLine:
    try:
        line = _TraceLine.model_validate_json(text)
    except ValidationError as error:
        raise TransomError(f"{where}: {first_fault(error)}") from None
    if line.prompt is None and line.input_length is None:
        raise TransomError(f"{where}: it needs input_length or prompt")
    return line


def _random_prompt(line: _TraceLine, salt: float, rng: random.Random) -> list[int]:
    """Make `input_length` tokens: a block that each hash id decides, and then tokens that no other line shares."""
    assert line.input_length is not None
    shared = []
    for hash_id in line.hash_ids:
        block_rng = random.Random(f"{salt} {hash_id}")
        shared += block_rng.choices(PROMPT_IDS, k=TRACE_BLOCK_TOKENS)
    shared = shared[: line.input_length]
    return shared + rng.choices(PROMPT_IDS, k=line.input_length - len(shared))
