"""What the state machines ask of a link (actions), and what it tells them (events).

All of it is plain data, so the same state machines run on UCX and on the tests' simulated network.
"""

from dataclasses import dataclass
from typing import NamedTuple

from transom.proto.transfer import TransferMessage
from transom.transceiver.spans import Span


class Route(NamedTuple):
    """Names one transfer with one peer. The receiver picks the id, and never picks it twice."""

    peer: bytes
    transfer_id: int


@dataclass(frozen=True)
class _AboutTransfer:
    """An action or event that concerns one transfer."""

    route: Route


@dataclass(frozen=True)
class _Envelope(_AboutTransfer):
    """An action or event that carries a message."""

    message: TransferMessage


@dataclass(frozen=True)
class _AboutConnection:
    """An action or event that ends the connection to a peer, and so concerns every transfer with it."""

    peer: bytes
    reason: str


# Actions


class SendMessage(_Envelope):
    """Send a message. No event follows, unless the peer is lost."""


@dataclass(frozen=True)
class SendPages(_AboutTransfer):
    """Send slices of the pool. Each is reported in a PagesEnded, whether or not it arrives."""

    spans: tuple[Span, ...]
    message_bytes: int
    """The most that the receiver takes in one message. With 0, each slice is a message."""


@dataclass(frozen=True)
class ExpectPages(_AboutTransfer):
    """Let each of these slices land, once."""

    spans: tuple[Span, ...]


class StopExpecting(_AboutTransfer):
    """Drop the transfer's pages from now on. The link answers with a Drained."""


class Disconnect(_AboutConnection):
    """Close the endpoint. The link answers with a PeerLost."""


LinkAction = SendMessage | SendPages | ExpectPages | StopExpecting | Disconnect


# Events


class MessageReceived(_Envelope):
    """A message has come. A RequestInfo comes on a route that is new to the sender."""


@dataclass(frozen=True)
class MessageUnreadable(_AboutTransfer):
    """A message came from a known sender, but could not be decoded."""

    reason: str


@dataclass(frozen=True)
class PagesEnded(_AboutTransfer):
    """The sends or receives of these slices no longer touch the pool. With an error, some did not succeed."""

    numbers: tuple[int, ...]
    error: str | None = None


class Expecting(_AboutTransfer):
    """A rank other than the first is ready for the transfer's pages."""


class Drained(_AboutTransfer):
    """Nothing of this transfer is being written into the pool, and nothing will be."""


class PeerLost(_AboutConnection):
    """The endpoint is closed. Sends and receives that were in flight are still reported in a PagesEnded."""


LinkEvent = MessageReceived | MessageUnreadable | PagesEnded | Expecting | Drained | PeerLost
