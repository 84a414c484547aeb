"""A grammar process: it compiles one grammar, and computes the masks of all the replies that follow it.

One thread compiles, and another serves masks, because a thread's priority cannot be raised again. The main thread
watches both. It wakes on a tick of the process's CPU time, and so never while there is nothing to do.
"""

import os
import re
import resource
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

import msgpack
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from transom.services.generation.grammars.limits import (
    CPU_TICK_SECONDS,
    MAX_CPU_SECONDS,
    MAX_MEMORY_BYTES,
    MEMORY_BYTES_PER_REPLY,
    STACK_BYTES,
)
from transom.services.generation.grammars.messages import WHOLE_GRAMMAR, Kind

# Not the lowest, at which a large schema would take minutes on a machine whose cores are all busy.
_ADDED_NICENESS = 10
# The priority of masks falls whenever this much CPU time has given fewer than this many. It can fall to the lowest,
# since no lane bounds how many grammars compute masks at once.
_WINDOW_SECONDS = 0.1
_FEWEST_MASKS_IN_WINDOW = 25
_MAX_CAUSE_CHARACTERS = 500
_PLACE = re.compile(r"(?:at )?\d+\(\d+\): ")


def compile_grammar(tokenizer: LLTokenizer, lark: str) -> tuple[LLMatcher, bytes]:
    """Return a matcher at the start of a reply, and its mask. Some schemas fail only in that."""
    # Terse errors, since the verbose ones quote the reply.
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
    return matcher, matcher.compute_bitmask()


def _masks_along(matcher: LLMatcher, mask: bytes, drafts: list[int]) -> list[bytes]:
    """The mask after each draft, up to one that is forbidden or that leads to an error. `mask` is the matcher's own."""
    masks = []
    # A copy, since llguidance's rollback undoes neither an error nor, reliably, a token that the grammar names by id.
    ahead = None
    for draft in drafts:
        if not _allows(mask, draft):
            break
        ahead = ahead or matcher.deep_copy()
        ahead.consume_token(draft)
        mask = ahead.compute_bitmask()
        if ahead.is_error():
            break
        masks.append(mask)
    return masks


def _allows(mask: bytes, token: int) -> bool:
    return 0 <= token < 8 * len(mask) and bool(mask[token // 8] >> token % 8 & 1)


class GrammarHost:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._received = msgpack.Unpacker(connection.makefile("rb", buffering=0), read_size=1 << 16)
        self._sending = threading.Lock()
        self._compiled: SimpleQueue[LLMatcher] = SimpleQueue()
        self._is_compiling = True
        self._masks_in_window = 0
        self._job_began_at = time.process_time()
        self._last_masks: dict[int, bytes] = {}
        self._inherited_bytes = _data_bytes()
        self._inherited_resident_bytes = _resident_bytes()
        self._low_priority = _niceness(threading.get_native_id()) + _ADDED_NICENESS

    def run(self, tokenizer: LLTokenizer | str) -> NoReturn:
        """Serve until the worker closes the connection. In place of a tokenizer, there may be why there is none."""
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # If the machine runs out of memory all the same, the kernel is to kill this process rather than the worker.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        self._limit_memory(replies=0)
        threading.stack_size(STACK_BYTES)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPROF])
        signal.setitimer(signal.ITIMER_PROF, CPU_TICK_SECONDS, CPU_TICK_SECONDS)
        server = _start_thread(self._serve)
        compiler = _start_thread(lambda: self._compile(tokenizer))
        self._watch(compiler, server)

    def _compile(self, tokenizer: LLTokenizer | str) -> None:
        lark, is_low_priority = self._received.unpack()
        if isinstance(tokenizer, str):
            self._give_up(tokenizer)
        if is_low_priority:
            self._lower_priority(threading.get_native_id())
        matcher, mask = compile_grammar(tokenizer, lark)
        if matcher.is_stopped():
            self._give_up(_cause(matcher))
        self._is_compiling = False
        self._report_memory()
        self._send(Kind.MASK, WHOLE_GRAMMAR, mask)
        self._compiled.put(matcher)
        threading.Event().wait()  # The watcher may still use this thread's id, which must not become another's.

    def _serve(self) -> None:
        at_start = self._compiled.get()
        matchers: dict[int, LLMatcher] = {}
        most_replies = 0
        for reply_id, tokens, drafts in self._received:
            self._job_began_at = time.process_time()
            if tokens is None:
                matchers.pop(reply_id, None)
                self._last_masks.pop(reply_id, None)
                if not matchers:
                    self._report_memory()
                continue
            if reply_id not in matchers:
                most_replies = max(most_replies, len(matchers) + 1)
                self._limit_memory(most_replies)
                matchers[reply_id] = at_start.deep_copy()
            self._answer(reply_id, matchers[reply_id], tokens, drafts)

    def _answer(self, reply_id: int, matcher: LLMatcher, tokens: list[int], drafts: list[int]) -> None:
        # One by one, so that the watcher gets the GIL during a long replay.
        for token in tokens:
            matcher.consume_token(token)
        mask = matcher.compute_bitmask()
        self._masks_in_window += 1
        if matcher.is_error():
            self._send(Kind.FAULT, reply_id, _cause(matcher))
            return
        masks = [mask, *_masks_along(matcher, mask, drafts)]
        self._masks_in_window += len(masks) - 1
        earlier = [self._last_masks.get(reply_id), *masks]
        self._last_masks[reply_id] = masks[-1]
        changed = [None if mask == before else mask for mask, before in zip(masks, earlier, strict=False)]
        self._send(Kind.MASK, reply_id, changed)

    def _report_memory(self) -> None:
        self._send(Kind.MEMORY, WHOLE_GRAMMAR, _resident_bytes() - self._inherited_resident_bytes)

    def _watch(self, compiler_id: int, server_id: int) -> NoReturn:
        hang_up = select.poll()
        hang_up.register(self._connection, select.POLLHUP)
        window_began_at = time.process_time()
        while True:
            # Should a call keep the GIL from this thread, the kernel ends the process.
            signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_SECONDS)
            signal.sigwait([signal.SIGPROF])
            now = time.process_time()
            if hang_up.poll(0):
                os._exit(0)
            if now - self._job_began_at > MAX_CPU_SECONDS:
                self._give_up(f"it takes over {MAX_CPU_SECONDS:g} s of CPU time")
            if self._is_compiling:
                window_began_at = now
                self._lower_priority(compiler_id)
                self._send(Kind.STILL_COMPILING, WHOLE_GRAMMAR, now - self._job_began_at)
            elif now - window_began_at >= _WINDOW_SECONDS:
                if self._masks_in_window < _FEWEST_MASKS_IN_WINDOW:
                    os.setpriority(os.PRIO_PROCESS, server_id, _niceness(server_id) + _ADDED_NICENESS)
                window_began_at = now
                self._masks_in_window = 0

    def _lower_priority(self, thread_id: int) -> None:
        os.setpriority(os.PRIO_PROCESS, thread_id, self._low_priority)

    def _limit_memory(self, replies: int) -> None:
        allowed = self._inherited_bytes + max(MAX_MEMORY_BYTES, replies * MEMORY_BYTES_PER_REPLY)
        _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        if ceiling != resource.RLIM_INFINITY:
            allowed = min(allowed, ceiling)
        resource.setrlimit(resource.RLIMIT_DATA, (allowed, ceiling))

    def _send(self, kind: Kind, reply_id: int, value: bytes | list[bytes | None] | str | float) -> None:
        with self._sending:
            self._connection.sendall(msgpack.packb((kind, reply_id, value)))

    def _give_up(self, cause: str) -> NoReturn:
        self._send(Kind.FAULT, WHOLE_GRAMMAR, cause)
        os._exit(0)


def _start_thread(run: Callable[[], None]) -> int:
    """Start a thread whose end, by an error or not, is that of the process. Returns the kernel's id for it."""

    def run_and_exit() -> None:
        try:
            run()
        finally:
            os._exit(0)

    thread = threading.Thread(target=run_and_exit)
    thread.start()
    assert thread.native_id is not None
    return thread.native_id


def _niceness(thread_id: int) -> int:
    return os.getpriority(os.PRIO_PROCESS, thread_id)


def _cause(matcher: LLMatcher) -> str:
    """The gist of llguidance's error, without its places, which are in the router's text and not in the client's."""
    first_line, *lines = matcher.get_error().split("\n")
    cause = _PLACE.sub("", first_line[:_MAX_CAUSE_CHARACTERS])
    # Of a regex, the first line says only that it could not be parsed.
    details = [line.removeprefix("error:") for line in lines if line.startswith("error:")]
    return "".join([cause, *details])[:_MAX_CAUSE_CHARACTERS] or "no value matches it"


def _data_bytes() -> int:
    """The size of this process's heap and stacks, which is what RLIMIT_DATA limits."""
    return _memory_figures()[5]


def _resident_bytes() -> int:
    """Without the pages of files, which all processes share."""
    _, resident, of_files, *_ = _memory_figures()
    return resident - of_files


def _memory_figures() -> list[int]:
    return [int(pages) * resource.getpagesize() for pages in Path("/proc/self/statm").read_text().split()]
