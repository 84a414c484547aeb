"""A worker's grammars. Each is compiled once for all the replies that have it at the same time, or soon after."""

from functools import partial
from hashlib import sha256

from transom.proto.tokens import Tokens
from transom.services.generation.grammars.compiler import Compiler
from transom.services.generation.grammars.grammar import Grammar
from transom.services.generation.grammars.launcher import MAX_PROCESSES, Launcher
from transom.services.generation.grammars.limits import MAX_GRAMMAR_BYTES
from transom.services.generation.grammars.matcher import Matcher
from transom.services.generation.validation import RejectedError

# An agent's grammar is idle between its turns, and a worker may serve many kinds of agent.
MAX_IDLE_GRAMMARS = 128
MAX_IDLE_BYTES = 1 << 30


class GrammarPool:
    def __init__(self, launcher: Launcher, vocab_size: int) -> None:
        self._compiler = Compiler(launcher)
        self._vocab_size = vocab_size
        # By the hash of their text. The idle ones are in the order in which they were last used.
        self._in_use: dict[bytes, Grammar] = {}
        self._idle: dict[bytes, Grammar] = {}

    def open(self, lark: str, generated: Tokens, is_optional: bool = False) -> Matcher:
        """Return at once a matcher for a reply that has the tokens `generated`. The caller must close it."""
        text = lark.encode()
        if len(text) > MAX_GRAMMAR_BYTES:
            raise RejectedError(f"the grammar is over {MAX_GRAMMAR_BYTES} bytes")
        key = sha256(text).digest()
        if key in self._idle:
            self._in_use[key] = self._idle.pop(key)
        elif key not in self._in_use:
            self._in_use[key] = Grammar(lark, self._compiler, self._vocab_size, partial(self._put_away, key))
            self._end_excess()
        return self._in_use[key].open(generated, is_optional)

    def _put_away(self, key: bytes, grammar: Grammar) -> None:
        for grammars in (self._in_use, self._idle):
            if grammars.get(key) is grammar:
                del grammars[key]
        if not grammar.is_worth_keeping:
            grammar.end()
            return
        self._idle[key] = grammar
        self._end_excess()

    def _end_excess(self) -> None:
        """End idle grammars beyond their limits, and those whose processes a new grammar would have to wait for."""
        most_idle = max(0, min(MAX_IDLE_GRAMMARS, MAX_PROCESSES - len(self._in_use)))
        idle_bytes = sum(grammar.memory_bytes for grammar in self._idle.values())
        while len(self._idle) > most_idle or idle_bytes > MAX_IDLE_BYTES:
            least_recent = self._idle.pop(next(iter(self._idle)))
            idle_bytes -= least_recent.memory_bytes
            least_recent.end()
