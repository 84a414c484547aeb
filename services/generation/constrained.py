"""Runs a stream that has a grammar, and takes it out of the batch for as long as a mask of its own is late."""

import asyncio
import logging
import time

from transom.proto.generate import GenerateRequest, Output, ends_stream
from transom.services.engine.loop import StepLoop
from transom.services.generation.generator import TokenGenerator
from transom.services.generation.grammars.matcher import Matcher
from transom.services.generation.outlet import Outlet, PlainTokens
from transom.services.generation.stream import Stream
from transom.services.generation.validation import RejectedError
from transom.services.models.adapters.adapter import Adapter

log = logging.getLogger(__name__)


class ConstrainedStream:
    """Stands between a stream and its outlet, and owns its matcher.

    The generator ends a stream whose step had no mask. When the mask has come, this submits the request again with
    the tokens so far, as a router does after a failover. So a slow grammar holds up only its own replies.
    """

    def __init__(
        self,
        generator: TokenGenerator,
        loop: StepLoop,
        request: GenerateRequest,
        matcher: Matcher,
        outlet: Outlet,
        stream_id: int,
        adapter: Adapter | None = None,
    ) -> None:
        self._generator = generator
        self._loop = loop
        self._request = request
        self._adapter = adapter
        self._matcher = matcher
        self._outlet = outlet
        self._stream_id = stream_id
        self._stream: Stream | None = None
        self._has_been_late = False
        self._is_asked_to_move = False
        self._waiting = asyncio.create_task(self._submit_when_ready(request))

    def end(self) -> None:
        self._waiting.cancel()
        if self._stream is not None:
            self._generator.end(self._stream)
        self._matcher.close()

    def offer(self) -> None:
        self._is_asked_to_move = True
        if self._stream is not None:
            self._generator.offers.offer(self._stream, "asked")

    def send(self, stream_id: int, output: Output) -> None:
        if self._matcher.has_missed_step:
            self._wait_for_late_mask()
            return
        if ends_stream(output):
            self._matcher.close()
        self._outlet.send(stream_id, output)

    def send_plain(self, tokens: PlainTokens) -> None:
        self._outlet.send_plain(tokens)

    def _wait_for_late_mask(self) -> None:
        if not self._has_been_late:
            log.info(
                "a stream leaves the batch to wait for a late mask", extra={"request_id": self._request.request_id}
            )
        self._has_been_late = True
        # Its KV is in this worker's cache, so no context worker is asked again.
        progress = {
            "generated": self._matcher.tokens.tobytes(),
            "remote_prefill": False,
            "trial_tokens": 0,
            "source": None,
        }
        self._waiting = asyncio.create_task(self._submit_when_ready(self._request.model_copy(update=progress)))

    async def _submit_when_ready(self, request: GenerateRequest) -> None:
        try:
            await self._matcher.until_ready()
        except RejectedError as error:
            self._matcher.close()
            self._outlet.send(self._stream_id, error.failure())
            return
        now = time.monotonic()
        self._stream = self._generator.submit(request, self, self._stream_id, now, self._matcher, self._adapter)
        self._stream.has_sampled = self._has_been_late  # so that its TTFT is reported only once
        if self._is_asked_to_move:
            self.offer()
        self._loop.notify()
