"""What a router and two generation workers say to move a running stream from the *source* to the *target*.

    router                         source                          target
      |<------ tokens, MoveOffer ----|                               |
      |------- the request, with its tokens so far and a MoveSource->|
      |<------ tokens ---------------|<-------- the bulk? -----------|
      |<------ tokens ---------------|--- pages, and a length ------>|
      |<------ tokens ---------------|<-------- the handover? -------|
      |<------ tokens ---------------|--- pages, as they are written>|
      |<------ MovedOut -------------|--- the last pages and tokens->|
      |<------ MovedIn, tokens --------------------------------------|

The messages between the workers are in transfer.py. All of this needs `Capability.MIGRATION`.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from transom.proto.capabilities import Capability
from transom.proto.codec import Message
from transom.proto.precision import KvDtype, KvPath
from transom.proto.workers import WorkerInfo, both_can, copying_fault

MoveCause = Literal["drain", "role", "full-pool", "asked"]
MoveOutcome = Literal["moved", "failed", "failed_over", "cancelled"]
"""After `failed` the source goes on. A move is `cancelled` if the source's attempt ends in any other way meanwhile."""
Ticket = Annotated[int, Field(ge=0, lt=1 << 63)]
"""The source's name for a stream that it has offered."""


class StreamPath(Message):
    """The `KvPath` on which a stream got its KV. The bytes move unchanged, so it holds on the target too."""

    sender: KvDtype
    link: KvDtype
    receiver: KvDtype
    lacks_draft: bool

    @classmethod
    def of(cls, path: KvPath) -> Self:
        return cls(**path._asdict())

    def on(self, target: WorkerInfo, source: WorkerInfo) -> KvPath:
        lacks_draft = target.drafter is not None and (self.lacks_draft or target.drafter != source.drafter)
        return KvPath(self.sender, self.link, self.receiver, lacks_draft)


class MoveOffer(Message):
    """The source would like to be rid of a stream, which goes on meanwhile. A later offer replaces an earlier one."""

    ticket: Ticket
    cause: MoveCause
    path: StreamPath
    size_bytes: NonNegativeInt
    """What the stream has of the source's pool."""


class MoveSource(Message):
    """Tells the target where a request's stream is running."""

    worker: WorkerInfo
    ticket: Ticket
    path: StreamPath


class MovedOut(Message):
    """Ends a stream on the source, which has committed it to a target. The target may yet fail."""

    end_length: PositiveInt
    """Of the prompt and all tokens that the source has sent."""


class MovedIn(Message):
    """The target has the stream, and its tokens follow. It can reach the router before the source's last tokens."""

    start_length: PositiveInt
    """The same number. On a channel, outputs are told apart by the names of their fields."""


def migration_fault(source: WorkerInfo, target: WorkerInfo) -> str | None:
    """Why no stream can move between two workers with its KV, if none can."""
    if not both_can(source, target, Capability.MIGRATION):
        return "one of the two workers is of a release that cannot move streams"
    if source.address == target.address:
        return "the source is the target"
    fault = copying_fault(target, source)
    return fault and f"the source's {fault}"
