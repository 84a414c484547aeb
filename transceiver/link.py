"""What the state machines ask of a link, and what it tells them. Plain data, so any link will do."""

from dataclasses import dataclass
from typing import NamedTuple

from transom.proto.transfer import TransferMessage


class Route(NamedTuple):
    """One transfer with one peer. The receiver picks the id, and never picks it twice."""

    peer: bytes
    transfer_id: int


class Part(NamedTuple):
    """A page of a rank's pool, or a cut of it."""

    page: int
    cut: tuple[slice, ...] = ()
    rank: int = 0
    peer: bytes = b""
    """The address of the rank at the other end. Empty between the first ranks, which the route connects."""


@dataclass(frozen=True)
class SendMessage:
    route: Route
    message: TransferMessage


@dataclass(frozen=True)
class SendPages:
    """Send pool pages, keyed by their number in the transfer. Each ends in a PagesEnded."""

    route: Route
    pages: dict[int, Part]


@dataclass(frozen=True)
class ExpectPages:
    """Let page number i of the transfer land, once, in `pages[i]`."""

    route: Route
    pages: tuple[Part, ...]


@dataclass(frozen=True)
class StopExpecting:
    """Drop the transfer's pages from now on. Ends in a Drained."""

    route: Route


@dataclass(frozen=True)
class Disconnect:
    """Close the endpoint, which ends every transfer with that peer in a PeerLost."""

    peer: bytes
    reason: str


@dataclass(frozen=True)
class MessageReceived:
    route: Route
    message: TransferMessage


@dataclass(frozen=True)
class MessageUnreadable:
    route: Route
    reason: str


@dataclass(frozen=True)
class PagesEnded:
    """These sends or receives no longer touch the pool. With an error, some did not succeed."""

    route: Route
    numbers: tuple[int, ...]
    error: str | None = None


@dataclass(frozen=True)
class Expecting:
    """A rank other than the first is ready for the transfer's pages."""

    route: Route


@dataclass(frozen=True)
class Drained:
    """Nothing of this transfer is being written into the pool, and nothing will be."""

    route: Route


@dataclass(frozen=True)
class PeerLost:
    peer: bytes
    reason: str


LinkAction = SendMessage | SendPages | ExpectPages | StopExpecting | Disconnect
LinkEvent = MessageReceived | MessageUnreadable | PagesEnded | Expecting | Drained | PeerLost
