"""Cuts a choice's deltas into blocks, and has an API write them, whole or as server-sent events."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, field
from typing import Literal

from transom.services.router.api.bodies import Json
from transom.services.router.api.encoding import encode_json
from transom.services.router.api.reply_size import check_gathered_bytes
from transom.services.router.api.usage import Usage
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.postprocess import ChoiceDelta
from transom.services.router.pipeline.request import PreprocessedRequest
from transom.services.router.text.parsers.tool_calls import ToolCallDelta, merge_call_deltas

Kind = Literal["thought", "text", "call"]

_KEEP_ALIVE = b": keep-alive\n\n"


@dataclass
class Block:
    """A stretch of the reply that is all of one kind. A call's text is that of its arguments."""

    index: int
    kind: Kind
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    function_name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(ABC):
    """Writes the one choice of a request. A stream and a whole reply are made from the same blocks.

    In a stream, each block begins, grows and ends before the next one begins.
    """

    def __init__(self, request: PreprocessedRequest, keep_alive_seconds: float) -> None:
        self.usage = Usage(request)
        self.blocks: list[Block] = []
        self.finish: str | None = None
        self.stop_string: str | None = None
        self._is_streamed = request.reply.is_streamed
        self._keep_alive_seconds = keep_alive_seconds
        self._calls: dict[int, Block] = {}
        self._characters = 0
        self._unsent: list[str] = []

    async def whole(self, batches: AsyncIterator[list[ChoiceDelta]]) -> list[bytes]:
        async for deltas in batches:
            for delta in deltas:
                self._add(delta)
            check_gathered_bytes(self._characters)
        return [self._body().encode()]

    async def events(self, batches: AsyncIterator[list[ChoiceDelta]]) -> AsyncGenerator[bytes]:
        """Yield each batch's events. An error is an event too, since the status has been sent."""
        written_at = time.monotonic()
        try:
            async for deltas in batches:
                for delta in deltas:
                    self._add(delta)
                if self._unsent or not deltas or self._is_keep_alive_due(written_at):
                    yield self._take_events() or _KEEP_ALIVE
                    written_at = time.monotonic()
        except ApiError as error:
            self._on_failure(error)
            yield self._take_events()

    def _is_keep_alive_due(self, written_at: float) -> bool:
        """Tokens that are held back or hidden make no events, and yet they restart the timer for keep-alives."""
        return 0 < self._keep_alive_seconds / 2 <= time.monotonic() - written_at

    def _take_events(self) -> bytes:
        events, self._unsent = self._unsent, []
        return "".join(events).encode()

    def _send(self, event: Json) -> None:
        self._send_encoded(event["type"], encode_json(event))

    def _send_encoded(self, event_type: str, data: str) -> None:
        self._unsent.append(f"event: {event_type}\ndata: {data}\n\n")

    def _add(self, delta: ChoiceDelta) -> None:
        self.usage.count(delta)
        if self._is_streamed and self.usage.completion_tokens == 1:
            self._on_start()
        calls = merge_call_deltas(delta.calls) if delta.calls else []
        # One token can end a call's arguments, and then begin a text.
        if calls and calls[0].name is None:
            self._add_call(calls.pop(0))
        if delta.reasoning:
            self._grow(self._block_for("thought"), delta.reasoning)
        if delta.text:
            self._grow(self._block_for("text"), delta.text)
        for call in calls:
            self._add_call(call)
        if delta.finish:
            self._end_reply(delta)

    def _add_call(self, call: ToolCallDelta) -> None:
        if call.name is not None:
            block = Block(len(self.blocks), "call", function_name=call.name)
            # An id that the model wrote has to come back as it is, for the next prompt to repeat this reply.
            block.call_id = call.id or self._new_call_id()
            self._calls[call.number] = block
            self._begin(block)
        if call.arguments:
            self._grow(self._calls[call.number], call.arguments)

    def _block_for(self, kind: Kind) -> Block:
        if not self.blocks or self.blocks[-1].kind != kind:
            self._begin(Block(len(self.blocks), kind))
        return self.blocks[-1]

    def _begin(self, block: Block) -> None:
        if self._is_streamed:
            if self.blocks:
                self._on_block_end(self.blocks[-1])
            self._on_block_start(block)
        self.blocks.append(block)

    def _grow(self, block: Block, piece: str) -> None:
        block.pieces.append(piece)
        self._characters += len(piece)
        if self._is_streamed:
            self._on_piece(block, piece)

    def _end_reply(self, last: ChoiceDelta) -> None:
        self.finish = last.finish
        self.stop_string = last.stop_string
        if not self.blocks:
            self._block_for("text")  # Clients take for granted that there is a block.
        self.blocks[-1].is_cut_short = last.finish == "length"
        if self._is_streamed:
            self._on_block_end(self.blocks[-1])
            self._on_finish()

    @abstractmethod
    def _new_call_id(self) -> str: ...

    @abstractmethod
    def _body(self) -> str:
        """Encode the finished reply."""

    # What happens in a stream. Each of these sends the API's events for it.

    @abstractmethod
    def _on_start(self) -> None:
        """The first token has come, and with it the number of cached ones."""

    @abstractmethod
    def _on_block_start(self, block: Block) -> None: ...

    @abstractmethod
    def _on_piece(self, block: Block, piece: str) -> None: ...

    @abstractmethod
    def _on_block_end(self, block: Block) -> None: ...

    @abstractmethod
    def _on_finish(self) -> None: ...

    @abstractmethod
    def _on_failure(self, error: ApiError) -> None:
        """This can come at any time, even before the start."""
