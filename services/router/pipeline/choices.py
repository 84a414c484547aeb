"""Generates all choices of a request at once, and merges their deltas into one stream."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from transom.proto.generate import GenerateRequest, PromptScores, Token
from transom.services.router.errors import ApiError
from transom.services.router.fleet.client import FleetClient
from transom.services.router.fleet.members import Member
from transom.services.router.pipeline.postprocess import ChoiceDelta, PlacedToken, Postprocessor, place_prompt_tokens
from transom.services.router.pipeline.request import PreprocessedRequest, PromptJob
from transom.services.router.text.tokenizer import Tokenizer
from transom.services.router.tracing import Trace

MAX_CONCURRENT_CHOICES = 128
MAX_BUFFERED_DELTAS = 64


@dataclass
class _ChoiceGroup:
    """What the choices of one prompt share.

    The first choice runs alone until its first token. The others then follow it to the same worker, so that the
    prompt is scored once and its blocks can be shared.
    """

    job: PromptJob
    first_request: GenerateRequest
    is_prefilled: asyncio.Event = field(default_factory=asyncio.Event)
    worker: Member | None = None
    scored_prompt: list[PlacedToken] = field(default_factory=list)

    def later_request(self, choice: int) -> GenerateRequest:
        sampling = self.first_request.sampling.model_copy(update={"choice": choice})
        return self.first_request.model_copy(update={"sampling": sampling, "score_prompt": False})


class ChoiceRunner:
    """Runs one request. Each choice is a task that puts its deltas in a bounded queue, which `deltas` reads."""

    def __init__(
        self,
        request: PreprocessedRequest,
        client: FleetClient,
        tokenizer: Tokenizer,
        trace: Trace,
        on_first_token: Callable[[], None],
    ) -> None:
        self._request = request
        self._client = client
        self._tokenizer = tokenizer
        self._trace = trace
        self._on_first_token = on_first_token
        self._queue: asyncio.Queue[ChoiceDelta | Exception | None] = asyncio.Queue(MAX_BUFFERED_DELTAS)
        self._is_accepted = False
        self._has_first_token = False

    async def deltas(self) -> AsyncGenerator[ChoiceDelta | None]:
        """Yield None once a worker has accepted the request, and then the deltas of all choices as they come.

        The first error of any choice is raised here. Closing the generator stops all the request's work.
        """
        unfinished = self._request.choice_count
        producer = asyncio.create_task(self._run_all())
        try:
            while unfinished:
                item = await self._queue.get()
                if isinstance(item, Exception):
                    self._trace.error_status = item.status if isinstance(item, ApiError) else 500
                    raise item
                if item is not None and item.finish:
                    unfinished -= 1
                yield item
            await producer  # so that connections end cleanly, and can be used again
        finally:
            producer.cancel()

    async def _run_all(self) -> None:
        n = self._request.n
        slots = asyncio.Semaphore(MAX_CONCURRENT_CHOICES)
        try:
            async with asyncio.TaskGroup() as tasks:
                for prompt_index, job in enumerate(self._request.jobs):
                    group = _ChoiceGroup(job, job.generate_request())
                    for choice in range(n):
                        await slots.acquire()
                        task = tasks.create_task(self._run_choice(group, choice, index=prompt_index * n + choice))
                        task.add_done_callback(lambda _: slots.release())
        except ExceptionGroup as errors:
            await self._queue.put(errors.exceptions[0])

    async def _run_choice(self, group: _ChoiceGroup, choice: int, index: int) -> None:
        """Stream one choice into the queue. `choice` counts within its prompt, and `index` within the request."""
        request = group.first_request
        if choice > 0:
            await group.is_prefilled.wait()
            request = group.later_request(choice)
        postprocessor = Postprocessor(index, self._request, group.job, self._tokenizer)
        metrics = self._trace.metrics
        prompt_scores: list[Token] = []
        last_token_at = None

        async with aclosing(self._client.generate(request, group.worker, self._trace)) as outputs:
            async for output in outputs:
                if isinstance(output, Member):
                    self._on_accepted(group, output)
                    continue
                if isinstance(output, PromptScores):
                    prompt_scores += output.tokens
                    continue

                now = time.monotonic()
                if last_token_at is None:
                    await self._begin_choice(group, index, prompt_scores, output)
                    if request.max_tokens == 0:
                        continue  # only the echo is wanted, but a stream always ends in a token
                    metrics.completion_tokens.inc()
                else:
                    metrics.on_later_token(now - last_token_at)
                last_token_at = now

                delta = postprocessor.add(output)
                await self._queue.put(delta)
                if delta.finish and not output.finish:
                    return  # the text has ended the choice, and disconnecting is what tells the worker

    def _on_accepted(self, group: _ChoiceGroup, worker: Member) -> None:
        group.worker = worker
        if not self._is_accepted:
            self._is_accepted = True
            self._queue.put_nowait(None)

    async def _begin_choice(self, group: _ChoiceGroup, index: int, prompt_scores: list[Token], first: Token) -> None:
        """Do what a choice's first token makes possible: let the prompt's other choices start, and send the echo."""
        job = group.job
        if not group.is_prefilled.is_set():
            self._record_prefill(job, first)
            if job.score_prompt:
                group.scored_prompt = await asyncio.to_thread(place_prompt_tokens, job, prompt_scores, self._tokenizer)
            group.is_prefilled.set()
        if job.echo is not None:
            finish = "length" if job.max_tokens == 0 else None
            echo = ChoiceDelta(
                index, job.echo, group.scored_prompt, is_echo=True, finish=finish, reused_tokens=first.reused_tokens
            )
            await self._queue.put(echo)

    def _record_prefill(self, job: PromptJob, first: Token) -> None:
        """Count each prompt's tokens once, and the request's TTFT once."""
        metrics = self._trace.metrics
        metrics.prompt_tokens.inc(len(job.prompt.tokens))
        metrics.cached_tokens.inc(first.reused_tokens)
        if not self._has_first_token:
            self._has_first_token = True
            metrics.ttft.observe(time.monotonic() - self._trace.arrived_at)
            self._on_first_token()
