"""The messages of a channel: one connection that carries all streams between a router and a generation worker.

A channel is a `POST /channel` whose two bodies stay open together. Each is a sequence of frames.

    router                                        worker
      OpenStream(7), OpenStream(8)      ---->
                                        <----     StepOutputs: 7 is accepted, 8 is accepted
                                        <----     StepOutputs: the first token of 7, the first token of 8
                                        <----     StepOutputs: PackedTokens for 7 and 8
      CancelStream(8)                   ---->
                                        <----     StepOutputs: the last token of 7
                                        <----     KeepAlive

The router always reads, whatever its clients do, so no stream can hold up another. It ignores outputs that were on
their way when it cancelled their stream. Either side ends all streams by closing the channel, and a worker that closes
it over a fault sends a `Failure` first.
"""

from collections.abc import Iterator
from typing import Annotated, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, model_validator

from transom.proto.codec import MAX_REQUEST_VALUES, Message
from transom.proto.generate import Output

CHANNEL_PATH = "/channel"

StreamId = Annotated[int, Field(ge=0, lt=1 << 63)]
"""The router chooses it, and never uses it twice on one channel."""

_STREAM_ID = np.dtype("<i8")
_TOKEN_ID = np.dtype("<i4")
_LOGPROB = np.dtype("<f4")


class OpenStream(Message):
    max_values = MAX_REQUEST_VALUES

    stream_id: StreamId
    request: bytes
    """An encoded GenerateRequest. It is decoded by itself, so that a malformed one fails only its own stream."""


class CancelStream(Message):
    max_values = MAX_REQUEST_VALUES

    stream_id: StreamId


class MoveStream(Message):
    """Asks for a MoveOffer, as soon as the stream decodes. Only for a stream whose request has `can_move`."""

    max_values = MAX_REQUEST_VALUES

    stream_id: StreamId


class StreamOutput(Message):
    stream_id: StreamId
    output: Output | None
    """None says that the request is accepted, and comes first. A request that is refused gets only a Failure."""


class PackedTokens(Message):
    """The next token of each of many streams, as arrays. None is a first or a last token, or has alternatives."""

    stream_ids: bytes
    ids: bytes
    logprobs: bytes

    @classmethod
    def pack(cls, stream_ids: ArrayLike, ids: ArrayLike, logprobs: ArrayLike) -> Self:
        return cls(
            stream_ids=np.asarray(stream_ids, _STREAM_ID).tobytes(),
            ids=np.asarray(ids, _TOKEN_ID).tobytes(),
            logprobs=np.asarray(logprobs, _LOGPROB).tobytes(),
        )

    def unpack(self) -> Iterator[tuple[int, int, float]]:
        """Give each token's stream, id and log-probability."""
        stream_ids = np.frombuffer(self.stream_ids, _STREAM_ID).tolist()
        ids = np.frombuffer(self.ids, _TOKEN_ID).tolist()
        logprobs = np.frombuffer(self.logprobs, _LOGPROB).tolist()
        return zip(stream_ids, ids, logprobs, strict=True)

    @model_validator(mode="after")
    def _arrays_match(self) -> Self:
        count = len(self.ids) // _TOKEN_ID.itemsize
        expected_sizes = (count * _STREAM_ID.itemsize, count * _TOKEN_ID.itemsize, count * _LOGPROB.itemsize)
        if (len(self.stream_ids), len(self.ids), len(self.logprobs)) != expected_sizes:
            raise ValueError("each token needs one stream and one log-probability")
        return self


class StepOutputs(Message):
    """All that a worker has for a router after a step, in the order in which it came about."""

    parts: tuple[PackedTokens | StreamOutput, ...]
