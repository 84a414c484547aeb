"""A worker's side of one grammar: it has the grammar compiled, and carries its replies' tokens and masks."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np

from transom.proto.tokens import Tokens
from transom.services.generation.grammars.compiler import SILENCE_SECONDS, Compiled, Compiler
from transom.services.generation.grammars.limits import MAX_MEMORY_BYTES
from transom.services.generation.grammars.matcher import Mask, Matcher
from transom.services.generation.grammars.messages import WHOLE_GRAMMAR, Kind
from transom.services.generation.validation import RejectedError

log = logging.getLogger(__name__)

# How long a step waits for a grammar's masks, from when the step before it ended.
MASK_WAIT_SECONDS = 0.02
MASK_WAIT_SECONDS_PER_MASK = 0.001
_ONE_MORE_POLL_SECONDS = 0.002
_CRASHED = (
    "the grammar's process ended, as it does if a schema is nested too deeply "
    f"or needs over {MAX_MEMORY_BYTES >> 20} MiB of memory"
)


class _Question(NamedTuple):
    """Asks for the mask after a reply's next tokens, and for those after each of the drafts that follow them."""

    reply_id: int
    tokens: list[int]
    drafts: list[int]


class Grammar:
    """Starts to compile at once. `on_unused` is called whenever its last reply has closed, and when it has ended."""

    def __init__(self, lark: str, compiler: Compiler, vocab_size: int, on_unused: Callable[["Grammar"], None]) -> None:
        self.memory_bytes = 0
        """What its process last said that it holds of its own."""
        self._lark = lark
        self._all_allowed = np.full(-(-vocab_size // 8), 0xFF, np.uint8)
        self._on_unused = on_unused
        self._compiled: Compiled | None = None
        self._reply_ids = itertools.count(WHOLE_GRAMMAR + 1)
        self._matchers: dict[int, Matcher] = {}
        # By reply, the tokens of the step that is being applied. They leave together.
        self._unsent: dict[int, _Question] = {}
        self._unanswered = 0
        self._is_behind = False
        self._last_heard_at = 0.0
        self._step_deadline: asyncio.TimerHandle | None = None
        self._task = asyncio.create_task(self._run(compiler))

    @property
    def is_worth_keeping(self) -> bool:
        """Whether it is compiled, and its process is not still at work for replies that have gone."""
        return self._compiled is not None and not self._is_behind

    def open(self, generated: Tokens, is_optional: bool) -> Matcher:
        """Begin a reply, or go on with one that has the tokens `generated`."""
        reply_id = next(self._reply_ids)
        ask = partial(self._ask, reply_id)
        look_ahead = partial(self._look_ahead, reply_id)
        matcher = Matcher(generated, is_optional, self._all_allowed, ask, look_ahead, partial(self._close, reply_id))
        self._matchers[reply_id] = matcher
        if self._compiled is not None:
            self._start(reply_id, self._compiled)
        return matcher

    def end(self) -> None:
        """End the process of a grammar that has no replies."""
        self._task.cancel()

    async def _run(self, compiler: Compiler) -> None:
        cause = "the worker has given it up"
        try:
            async with AsyncExitStack() as process, asyncio.TaskGroup() as tasks:
                self._compiled = await compiler.compile(self._lark, process)
                self._lark = ""
                self.memory_bytes = self._compiled.memory_bytes
                for reply_id in self._matchers:
                    self._start(reply_id, self._compiled)
                tasks.create_task(self._raise_if_silent())
                await self._receive(self._compiled)
        except* RejectedError as errors:
            cause = str(errors.exceptions[0])
        except* TimeoutError:
            cause = f"the grammar's process has not answered for {SILENCE_SECONDS:g} s"
        except* ConnectionError:
            log.warning("a grammar's process has crashed, or was killed")
            cause = _CRASHED
        except* OSError as errors:
            cause = f"no process could be started for it: {errors.exceptions[0]}"
            log.warning("a grammar is refused, since %s", cause)
        finally:
            self._compiled = None
            matchers, self._matchers = self._matchers, {}
            for matcher in matchers.values():
                matcher.on_fault(cause)
            self._on_unused(self)

    async def _receive(self, compiled: Compiled) -> NoReturn:
        while True:
            kind, reply_id, value = await compiled.connection.receive()
            if kind == Kind.STILL_COMPILING:
                continue  # a tick that crossed the first mask
            if kind == Kind.MEMORY:
                self.memory_bytes = value
                continue
            if reply_id == WHOLE_GRAMMAR:
                raise RejectedError(value)
            self._last_heard_at = time.monotonic()
            self._unanswered -= 1
            if not self._unanswered:
                self._is_behind = False
            matcher = self._matchers.get(reply_id)
            if matcher is None:
                continue
            if kind == Kind.MASK:
                matcher.on_masks([None if bits is None else self._to_mask(bits) for bits in value])
            else:
                matcher.on_fault(value)

    async def _raise_if_silent(self) -> None:
        while not self._unanswered or time.monotonic() - self._last_heard_at < SILENCE_SECONDS:  # noqa: ASYNC110
            await asyncio.sleep(SILENCE_SECONDS / 10)
        raise TimeoutError

    def _start(self, reply_id: int, compiled: Compiled) -> None:
        matcher = self._matchers[reply_id]
        if matcher.tokens:
            self._send([_Question(reply_id, matcher.tokens.tolist(), [])])
        else:
            # So a reply that waits for its first step costs the process nothing.
            matcher.on_masks([self._to_mask(compiled.first_mask)])

    def _ask(self, reply_id: int, token: int) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
            if self._step_deadline is not None:
                self._step_deadline.cancel()
        self._unsent.setdefault(reply_id, _Question(reply_id, [], [])).tokens.append(token)

    def _look_ahead(self, reply_id: int, drafts: list[int]) -> None:
        if reply_id in self._unsent:  # It may have closed.
            self._unsent[reply_id].drafts[:] = drafts

    def _flush(self) -> None:
        questions = list(self._unsent.values())
        self._unsent.clear()
        self._send(questions)
        masks = sum(1 + len(question.drafts) for question in questions)
        seconds = MASK_WAIT_SECONDS + MASK_WAIT_SECONDS_PER_MASK * masks
        self._step_deadline = asyncio.get_running_loop().call_later(seconds, self._on_step_deadline)

    def _on_step_deadline(self) -> None:
        # It may be the event loop that was held up, with the masks unread in the socket.
        self._step_deadline = asyncio.get_running_loop().call_later(_ONE_MORE_POLL_SECONDS, self._let_step_go)

    def _let_step_go(self) -> None:
        self._is_behind = self._unanswered > 0
        for matcher in self._matchers.values():
            matcher.let_step_go()

    def _send(self, questions: list[_Question]) -> None:
        if self._compiled is None:
            return
        if not self._unanswered:
            self._last_heard_at = time.monotonic()
        self._unanswered += len(questions)
        self._compiled.connection.send(*questions)

    def _close(self, reply_id: int) -> None:
        if self._matchers.pop(reply_id, None) is None:
            return
        self._unsent.pop(reply_id, None)
        if self._compiled is not None:
            self._compiled.connection.send((reply_id, None, None))
        if not self._matchers:
            self._on_unused(self)

    def _to_mask(self, bits: bytes) -> Mask:
        # The model's vocabulary can be larger or smaller than the tokenizer's.
        size = len(self._all_allowed)
        return np.frombuffer(bits[:size].ljust(size, b"\0"), np.uint8)
