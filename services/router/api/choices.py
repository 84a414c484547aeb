"""Generates all choices of an order at once, and turns their tokens into pieces of text."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NamedTuple

from transom.proto.generate import PromptScores, Token
from transom.proto.tokens import token_buffer
from transom.services.router.api.preprocess import Order, Prompt
from transom.services.router.errors import ApiError
from transom.services.router.fleet.members import Member
from transom.services.router.fleet.streams import Workers
from transom.services.router.text.parsers.channels import Said
from transom.services.router.text.parsers.tool_calls import CallPiece, ForcedCalls
from transom.services.router.text.stops import StopStrings
from transom.services.router.text.tokenizer import Detokenizer, Tokenizer
from transom.services.router.tracing import Trace

CHOICES_AT_ONCE = 128
BUFFERED_PIECES = 64


class Placed(NamedTuple):
    """A token, and where its text starts. A prompt's first token has no score."""

    id: int
    score: Token | None
    text_offset: int


class Piece(NamedTuple):
    choice: int
    text: str
    tokens: Sequence[Placed]
    is_echo: bool = False
    calls: Sequence[CallPiece] = ()
    finish: str | None = None
    reused_tokens: int = 0
    reasoning: str = ""


class ChoiceText:
    def __init__(self, index: int, order: Order, prompt: Prompt, tokenizer: Tokenizer) -> None:
        self._index, self._min_tokens = index, order.body.min_tokens
        self._detokenizer = Detokenizer(tokenizer, token_buffer(prompt.request.prompt))
        self._splitter = order.new_splitter()
        self._channels, self._tokenizer = order.new_channels and order.new_channels(), tokenizer
        # The text of forced calls is in a format of our own, which is not the client's to cut.
        self._stops = StopStrings([] if isinstance(self._splitter, ForcedCalls) else order.body.stop)
        self._offset, self._tokens = len(prompt.echo or ""), 0

    def add(self, token: Token) -> Piece:
        text = "" if token.finish == "stop" else self._detokenizer.add(token.id)
        if token.finish:
            text += self._detokenizer.held_back()
        placed = Placed(token.id, token, self._offset)
        self._offset, self._tokens = self._offset + len(text), self._tokens + 1
        said = Said(text)
        if self._channels:
            marker = None if token.finish else self._tokenizer.special_name(token.id)
            said = self._channels.add(text, marker, token.finish is not None)
        text = self._stops.add(said.content, self._tokens > self._min_tokens, token.finish is not None)
        finish: str | None = "stop" if self._stops.has_stopped else token.finish
        text, calls = self._splitter.add(text, finish is not None)
        if self._splitter.is_done or (finish == "stop" and (self._channels or self._splitter).calls):
            finish = "tool_calls"
        return Piece(
            self._index,
            text,
            [placed],
            calls=[*said.calls, *calls],
            finish=finish,
            reused_tokens=token.reused_tokens,
            reasoning=said.reasoning,
        )


@dataclass
class _Prefill:
    """What a prompt's first choice finds out for the others."""

    has_ended: asyncio.Event = field(default_factory=asyncio.Event)
    worker: Member | None = None
    echoed: list[Placed] = field(default_factory=list)


class Choices:
    def __init__(
        self, order: Order, workers: Workers, tokenizer: Tokenizer, trace: Trace, on_start: Callable[[], None]
    ) -> None:
        """`on_start` is called when the first token comes."""
        self._order, self._workers, self._tokenizer, self._on_start = order, workers, tokenizer, on_start
        self._queue: asyncio.Queue[Piece | Exception | None] = asyncio.Queue(BUFFERED_PIECES)
        self._trace = trace
        self._is_accepted = self._has_begun = False

    async def pieces(self) -> AsyncGenerator[Piece | None]:
        """Yields None first, once a worker has accepted the order. Closing this stops all its work."""
        unfinished = len(self._order.prompts) * self._order.body.n
        producer = asyncio.create_task(self._run_all())
        try:
            while unfinished:
                if isinstance(item := await self._queue.get(), Exception):
                    self._trace.error_status = item.status if isinstance(item, ApiError) else 500
                    raise item
                unfinished -= bool(item and item.finish)
                yield item
            await producer  # so that connections end cleanly, and can be used again
        finally:
            producer.cancel()

    async def _run_all(self) -> None:
        n = self._order.body.n
        room = asyncio.Semaphore(CHOICES_AT_ONCE)
        try:
            async with asyncio.TaskGroup() as tasks:
                for number, prompt in enumerate(self._order.prompts):
                    prefill = _Prefill()
                    for index in range(number * n, (number + 1) * n):
                        await room.acquire()
                        tasks.create_task(self._run(index, prompt, prefill)).add_done_callback(lambda _: room.release())
        except ExceptionGroup as errors:
            await self._queue.put(errors.exceptions[0])

    async def _run(self, index: int, prompt: Prompt, prefill: _Prefill) -> None:
        request = prompt.request
        if choice := index % self._order.body.n:
            # Later, and on the same worker, so that the prompt is scored once and its blocks can be shared.
            await prefill.has_ended.wait()
            sampling = request.sampling.model_copy(update={"choice": choice})
            request = request.model_copy(update={"sampling": sampling, "score_prompt": False})
        text, scores, last_token_at = ChoiceText(index, self._order, prompt, self._tokenizer), list[Token](), None
        async with aclosing(self._workers.generate(request, prefill.worker, self._trace)) as outputs:
            async for output in outputs:
                if isinstance(output, Member):
                    prefill.worker = output
                    if not self._is_accepted:
                        self._is_accepted = True
                        self._queue.put_nowait(None)
                elif isinstance(output, PromptScores):
                    scores += output.tokens
                else:
                    now, metrics = time.monotonic(), self._trace.metrics
                    if last_token_at is None:
                        await self._begin(index, prompt, prefill, scores, output)
                    else:
                        metrics.inter_token.observe(now - last_token_at)
                    last_token_at = now
                    if request.max_tokens:
                        metrics.completion_tokens.inc()
                        await self._queue.put(piece := text.add(output))
                        if piece.finish and not output.finish:
                            return

    async def _begin(self, index: int, prompt: Prompt, prefill: _Prefill, scores: list[Token], first: Token) -> None:
        if not prefill.has_ended.is_set():
            metrics = self._trace.metrics
            metrics.prompt_tokens.inc(len(prompt.request.prompt) // 4)
            metrics.cached_tokens.inc(first.reused_tokens)
            if not self._has_begun:
                self._has_begun = True
                metrics.first_token.observe(time.monotonic() - self._trace.arrived_at)
                self._on_start()
            if prompt.request.score_prompt:
                prefill.echoed = await asyncio.to_thread(self._placed_prompt, prompt, scores)
            prefill.has_ended.set()
        if prompt.echo is not None:
            finish = None if prompt.request.max_tokens else "length"
            await self._queue.put(
                Piece(
                    index, prompt.echo, prefill.echoed, is_echo=True, finish=finish, reused_tokens=first.reused_tokens
                )
            )

    def _placed_prompt(self, prompt: Prompt, scores: list[Token]) -> list[Placed]:
        detokenizer, offset, placed, echo = Detokenizer(self._tokenizer, []), 0, [], prompt.echo or ""
        for token, score in zip(token_buffer(prompt.request.prompt), [None, *scores], strict=True):
            placed.append(Placed(token, score, offset))
            # A special token has no text, unless the prompt spelled it out.
            name = self._tokenizer.special_name(token)
            offset += len(name if name and echo.startswith(name, offset) else detokenizer.add(token))
        return placed
