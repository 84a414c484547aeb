"""Generates all choices of a request at once, and merges their deltas into one stream.

Each choice has a task, which finds it a worker and then sleeps. The task that reads a worker's connection puts the
tokens in the request's backlog. All other work on a token is done by the task that writes the reply, so a client that
reads slowly holds up only that one.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

from transom.proto.generate import GenerateRequest, PromptScores
from transom.services.router.errors import ApiError
from transom.services.router.fleet.attempt import AnyToken
from transom.services.router.fleet.client import NEW_REQUEST_WAIT_SECONDS, FleetClient
from transom.services.router.fleet.members import Member
from transom.services.router.pipeline.backlog import Backlog
from transom.services.router.pipeline.postprocess import ChoiceDelta, Postprocessor
from transom.services.router.pipeline.request import PreprocessedRequest, PromptJob
from transom.services.router.pipeline.scored_prompt import PromptDelta, ScoredPrompt
from transom.services.router.pipeline.silence import SilenceTimer
from transom.services.router.text.tokenizer import Tokenizer
from transom.services.router.tracing import Trace

_PARENT_ID_BYTES = 8
_UNAVAILABLE_WITHIN_SECONDS = NEW_REQUEST_WAIT_SECONDS + 1

# A token with its choice and its time of arrival, or an error with the choice that it ends, if there is one.
_Backlog = Backlog[tuple["_Choice | None", AnyToken | Exception, float]]


@dataclass
class _ChoiceGroup:
    """What the choices of one prompt share.

    The first choice runs alone until its first token. The others then follow it to the same worker, so that the
    prompt is scored once and its blocks can be shared.
    """

    job: PromptJob
    first_request: GenerateRequest
    scored_prompt: ScoredPrompt | None
    is_prefilled: asyncio.Event = field(default_factory=asyncio.Event)
    worker: Member | None = None

    def later_request(self, choice: int) -> GenerateRequest:
        sampling = self.first_request.sampling.model_copy(update={"choice": choice})
        return self.first_request.model_copy(update={"sampling": sampling, "score_prompt": False})

    def prompt_delta(self, choice: int, reused_tokens: int) -> PromptDelta:
        echo = self.job.echo
        echoed_tokens = self.scored_prompt if echo is not None else None
        finish = "length" if self.job.max_tokens == 0 else None
        return PromptDelta(
            choice, echo or "", None, echoed_tokens or (), reused_tokens, finish, scored_prompt=self.scored_prompt
        )


@dataclass(slots=True)
class _Choice:
    """One choice of the request, and the `Reader` of its outputs."""

    index: int
    group: _ChoiceGroup
    postprocessor: Postprocessor
    backlog: _Backlog
    acceptance: asyncio.Future[Exception | None]
    task: asyncio.Task[None] = field(init=False)
    last_token_at: float | None = None
    is_finished: bool = False

    def on_accepted(self, worker: Member) -> None:
        self.group.worker = worker
        if not self.acceptance.done():
            self.acceptance.set_result(None)

    def on_scores(self, scores: PromptScores) -> None:
        if self.group.scored_prompt is not None:
            self.group.scored_prompt.add(scores)

    def on_token(self, token: AnyToken) -> bool:
        return self.backlog.put((self, token, time.monotonic()))

    async def until_caught_up(self) -> None:
        await self.backlog.until_empty()


class ChoiceRunner:
    """Runs one request."""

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
        self._metrics = trace.metrics
        self._on_first_token = on_first_token
        self._backlog: _Backlog = Backlog(request.logprobs_per_token)
        # It is done when a worker accepts any choice, or has the error of a choice that fails before then.
        self._acceptance: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        self._unfinished = request.choice_count
        self._has_first_token = False
        self._start_lock = asyncio.Lock()

    async def deltas(self, keep_alive_seconds: float) -> AsyncGenerator[list[ChoiceDelta]]:
        """Yield no deltas once a worker has accepted the request, and then, each time, those that have come since.

        Unless `keep_alive_seconds` is 0, the first yield comes after that time even if no worker has answered, and
        there is one without deltas after each silence of that length.

        The first error of any choice is raised here. Closing the generator stops all the request's work.
        """
        producer = asyncio.create_task(self._run_all())
        silence = SilenceTimer(keep_alive_seconds, on_expiry=self._backlog.wake)
        try:
            is_accepted = await self._wait_for_acceptance(keep_alive_seconds)
            yield []
            if not is_accepted:
                yield []
            silence.reset()
            while self._unfinished:
                deltas: list[ChoiceDelta] = []
                for choice, token, arrived_at in await self._backlog.take():
                    if choice is not None and choice.is_finished:
                        continue
                    if isinstance(token, Exception):
                        if deltas:
                            yield deltas
                        raise token
                    assert choice is not None
                    if choice.last_token_at is None:
                        deltas += self._first_deltas(choice, token)
                    else:
                        self._metrics.on_later_token(arrived_at - choice.last_token_at)
                        deltas.append(choice.postprocessor.add(token))
                    choice.last_token_at = arrived_at
                    if deltas[-1].finish:
                        self._finish(choice, token)
                if deltas or silence.has_expired:
                    yield deltas
                    silence.reset()
            await producer  # so that connections end cleanly, and can be used again
        except Exception as error:
            self._trace.error = (error.status, error.code) if isinstance(error, ApiError) else (500, None)
            raise
        finally:
            silence.stop()
            producer.cancel()

    async def _wait_for_acceptance(self, keep_alive_seconds: float) -> bool:
        """Return whether a worker has accepted the request in time, or raise the error that came instead."""
        if not keep_alive_seconds:
            await self._acceptance
        else:
            await asyncio.wait([self._acceptance], timeout=keep_alive_seconds)
            # Without a ready worker a 503 is on its way, which clients retry only if it is the response's status.
            rest = _UNAVAILABLE_WITHIN_SECONDS - keep_alive_seconds
            if not self._acceptance.done() and rest > 0 and self._client.fleet.longest_request() is None:
                await asyncio.wait([self._acceptance], timeout=rest)
        if not self._acceptance.done():
            return False
        refusal = self._acceptance.result()
        if refusal is not None:
            raise refusal
        return True

    async def _run_all(self) -> None:
        try:
            await self._run_choices()
        except ExceptionGroup as errors:
            self._on_error(None, errors.exceptions[0])

    def _on_error(self, choice: _Choice | None, error: Exception) -> None:
        self._backlog.put((choice, error, time.monotonic()))
        if not self._acceptance.done():
            self._acceptance.set_result(error)

    async def _run_choices(self) -> None:
        n = self._request.n
        parent_id = secrets.token_bytes(_PARENT_ID_BYTES) if self._request.choice_count > 1 else b""
        async with asyncio.TaskGroup() as tasks:
            slots = asyncio.Semaphore(self._request.concurrent_choices)
            for prompt_index, job in enumerate(self._request.jobs):
                first_request = job.generate_request(self._request.priority, parent_id)
                scored_prompt = ScoredPrompt(job, self._tokenizer) if job.score_prompt else None
                group = _ChoiceGroup(job, first_request, scored_prompt)
                for number in range(n):
                    await slots.acquire()
                    index = prompt_index * n + number
                    postprocessor = Postprocessor(index, self._request, job, self._tokenizer)
                    choice = _Choice(index, group, postprocessor, self._backlog, self._acceptance)
                    choice.task = tasks.create_task(self._run_choice(choice, number))
                    choice.task.add_done_callback(lambda _: slots.release())

    async def _run_choice(self, choice: _Choice, number: int) -> None:
        """Stream one choice into the backlog. `number` counts within its prompt."""
        group = choice.group
        request = group.first_request
        if number > 0:
            await group.is_prefilled.wait()
            request = group.later_request(number)
        if choice.index > 0:
            # Routing and sending a choice take time for each token of its prompt, so one starts in a turn of the loop.
            async with self._start_lock:
                await asyncio.sleep(0)
        try:
            await self._client.generate(request, group.worker, self._trace, choice)
        except Exception as error:
            self._on_error(choice, error)

    def _first_deltas(self, choice: _Choice, token: AnyToken) -> list[ChoiceDelta]:
        """Let the prompt's other choices start, and return the deltas of the prompt and of a choice's first token."""
        group = choice.group
        job = group.job
        if not group.is_prefilled.is_set():
            self._record_prefill(job, token)
            group.is_prefilled.set()

        deltas: list[ChoiceDelta] = []
        if job.echo is not None or job.score_prompt:
            deltas.append(group.prompt_delta(choice.index, token.reused_tokens))
        # With 0 only the echo is wanted, but a stream always ends in a token.
        if job.max_tokens > 0:
            self._metrics.completion_tokens.inc()
            deltas.append(choice.postprocessor.add(token))
        return deltas

    def _finish(self, choice: _Choice, last_token: AnyToken) -> None:
        choice.is_finished = True
        self._unfinished -= 1
        if not last_token.finish:
            choice.task.cancel()  # the text has ended the choice, which the worker does not know

    def _record_prefill(self, job: PromptJob, first: AnyToken) -> None:
        """Count each prompt's tokens once, and the request's TTFT once."""
        self._metrics.prompt_tokens.inc(len(job.prompt.tokens))
        self._metrics.cached_tokens.inc(first.reused_tokens)
        if not self._has_first_token:
            self._has_first_token = True
            self._metrics.ttft.observe(time.monotonic() - self._trace.arrived_at)
            self._on_first_token()
