"""Reads between peers: the worker that prefills a prompt first gets a prefix of it from another worker's cache.

    router              generation worker           context worker                 holder
       |--- PeerRead ---------->|                         |                           |
       |                        |--- PeerRead ----------->|                           |
       |                        |    in a RequestInfo     |--- PrefixRequest -------->|
       |                        |                         |<-- pages, Commit ---------|
       |                        |<-- pages, Commit -------|   prefills the rest

The generation worker passes on the router's holder, or names itself if it has more. If it prefills the prompt by
itself, it is the reader.
"""

from typing import Literal

from pydantic import PositiveInt

from transom.proto.capabilities import Capability
from transom.proto.codec import Message
from transom.proto.workers import WorkerInfo, both_can, copying_fault

ReadPolicy = Literal["auto", "always", "never"]


class Holder(Message):
    """A worker that is thought to have a resume point after the first `tokens` tokens of a prompt."""

    worker: WorkerInfo
    tokens: PositiveInt


class PeerRead(Message):
    """Allows a prefix of a request's prompt to be read. Only for workers that list `Capability.PEER_READS`."""

    holder: Holder | None = None
    is_forced: bool = False
    """It is to be read even where computing it would be quicker."""
    is_rest_local: bool = False
    """What the holder lacks is so little that the generation worker should read, rather than ask a context worker."""


def read_fault(reader: WorkerInfo, holder: WorkerInfo) -> str | None:
    """Why one worker cannot read from another's cache, if it cannot.

    A reader keeps what it reads under the keys of KV that it has computed itself. So that must be copied unchanged,
    between pools of one type, and with the blocks of the reader's drafter.
    """
    if not both_can(reader, holder, Capability.PEER_READS):
        return "one of the two workers keeps no cache, or is of a release without reads"
    if reader.address == holder.address:
        return "the reader is the holder"
    if reader.drafter not in (None, holder.drafter):
        return "the holder does not have the reader's drafter"
    fault = copying_fault(reader, holder)
    return fault and f"the holder's {fault}"
