"""What the receiver of some KV, such as a generation worker, and its sender, such as a context worker, say over UCX.

The pages of a transfer are numbered from 0: by window, narrowest first and `full` last, then by
block position, then by page within the block. Between unequal layouts the same goes for slices of pages, in the
order of `transceiver.plan`.
"""

from operator import not_
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from transom.proto.adapters import BASE, DigestOrBase
from transom.proto.codec import Message, ParentId, Priority, RequestId, Seconds
from transom.proto.images import MAX_TILES, Tile
from transom.proto.migration import Ticket
from transom.proto.precision import EXACT, KvDtype, is_exact
from transom.proto.prompt import Prompt
from transom.proto.reads import PeerRead
from transom.proto.retention import Ranges
from transom.proto.tokens import BYTES_PER_TOKEN, TokenBytes, token_buffer

ADDRESS_BYTES = 8
PROOF_BYTES = 16
PACKED_MESSAGE_BYTES = 8 << 20
"""What a receiver allows in a message of KV. Its staging buffers hold that much."""
NO_PAGE_BYTES = 1
"""The `page_bytes` of a transfer with stages or stripes. No page has it, so a sender that knows neither refuses."""
MOST_SLICES = (1 << 24) - 1
"""In one transfer. A tag has no room for more."""


class WantedBlocks(Message):
    """Blocks of one window, by position in the sequence, with the key that each must have."""

    positions: tuple[NonNegativeInt, ...]
    hashes: tuple[bytes, ...]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.positions) != len(self.hashes):
            raise ValueError("each position needs one hash")
        if list(self.positions) != sorted(set(self.positions)):
            raise ValueError("positions must ascend")
        return self


class KvRequest(Message):
    """What every request for KV says: which blocks are wanted, and in what shape. It is never sent by itself."""

    scope: bytes
    """The digest of the receiver's model identity, and of the path on which it expects the KV."""
    request_id: RequestId = ""
    tokens_per_block: PositiveInt
    page_bytes: PositiveInt
    """Of a page of the receiver's, in the type that it has on the link. With stages or stripes, NO_PAGE_BYTES."""
    other_ranks: tuple[bytes, ...] = ()
    """The addresses of the receiver's ranks after the first."""
    sharding: str = Field(default="", exclude_if=not_)
    """The receiver's `Sharding.announcement`."""
    sender_sharding: str = Field(default="", exclude_if=not_)
    """The sender's, as the receiver has heard it. A receiver that knows only tensor parallelism leaves it out."""
    windows: dict[str, WantedBlocks]
    """By the label of each window: its size, or `full`."""
    message_bytes: NonNegativeInt = 0
    """The most KV that may be packed into one message. With 0, each page or slice is a message."""
    kv_cache_dtype: KvDtype = Field(default=EXACT, exclude_if=is_exact)
    """The type of the receiver's pool."""
    link_dtype: KvDtype = Field(default=EXACT, exclude_if=is_exact)
    drafter: str = Field(default="", exclude_if=not_)
    """The identity of a drafter that both sides have, if `windows` has its groups. No hash depends on it."""

    @property
    def has_draft(self) -> bool:
        return bool(self.drafter)


class RequestInfo(KvRequest):
    """Asks a context worker to prefill all but the last of `tokens`, and for their KV."""

    tokens: TokenBytes
    salt: bytes = b""
    priority: Priority = 0
    parent_id: ParentId = b""
    tiles: tuple[Tile, ...] = Field(default=(), max_length=MAX_TILES, exclude_if=not_)
    adapter: DigestOrBase = Field(default=BASE, exclude_if=not_)
    """Only for senders that list `Capability.ADAPTERS`. The hashes cover it, so any other would refuse them."""
    peer_read: PeerRead | None = Field(default=None, exclude_if=lambda read: read is None)
    retention: Ranges = Field(default=(), exclude_if=not_)
    """Only for senders that list `Capability.RETENTION`."""

    @property
    def last_token(self) -> int:
        """It is not prefilled, but a draft head's last row depends on it."""
        return token_buffer(self.tokens[-BYTES_PER_TOKEN:])[0]

    def prompt_to_prefill(self) -> Prompt:
        """All but the last token, which the receiver runs itself to get its first logits."""
        return Prompt(token_buffer(self.tokens)[:-1], self.salt, self.tiles, self.adapter)


class PrefixRequest(KvRequest):
    """Asks any worker that lists `Capability.PEER_READS` for the cached KV of all but the last of `tokens`."""

    tokens: TokenBytes
    """The last is there since a draft head's keys cover it."""
    salt: bytes = b""
    tiles: tuple[Tile, ...] = Field(default=(), max_length=MAX_TILES)
    """Without their pixels, and cut off at the end of the tokens."""
    adapter: DigestOrBase = BASE

    @property
    def prefix_length(self) -> int:
        return len(self.tokens) // BYTES_PER_TOKEN - 1

    def prompt(self) -> Prompt:
        return Prompt(token_buffer(self.tokens), self.salt, self.tiles, self.adapter)


class StreamRequest(KvRequest):
    """Asks a generation worker for the KV of a stream that it has offered. proto/migration.py pictures the exchange."""

    ticket: Ticket
    known_length: PositiveInt
    """How many of the stream's tokens the receiver has. No hash covers more than these."""
    known_key: bytes
    """The key of those tokens."""
    handover_length: NonNegativeInt = 0
    """The sender is to stop the stream at this many tokens, and give it up with the KV of all but the last.

    With 0 the stream stays with the sender, and the blocks are whole ones from before the last known token.
    """


class Commit(Message):
    """Every send has succeeded. Pages must not be used without it, even if all have arrived."""

    reused_tokens: NonNegativeInt = 0
    """How many tokens the sender found in its prefix cache."""
    queue_seconds: Seconds = 0.0
    prefill_seconds: Seconds = 0.0


class StreamCommit(Commit):
    """The Commit of a StreamRequest."""

    tokens: TokenBytes
    """The stream's, after those that the receiver knew."""
    handover_length: NonNegativeInt = 0
    """Unless this was the handover: the length at which the sender proposes to have that."""


class Refuse(Message):
    """The request is not accepted, and no page was or will be sent."""

    reason: str


class Heartbeat(Message):
    """Asks a quiet peer whether it still works on the transfer, or says that it does."""

    is_reply: bool


class Cancel(Message):
    """The receiver no longer wants the blocks."""


class Aborted(Message):
    """The sender has stopped. Only the pages in `posted` may still arrive."""

    posted: tuple[NonNegativeInt, ...]
    reason: str


class ReadOffer(Message):
    """Stands in for packed messages between two processes on one host: the receiver is to read the slices itself."""

    first_number: NonNegativeInt
    process_id: Annotated[int, Field(gt=0, lt=1 << 31)]
    proof: bytes = Field(min_length=PROOF_BYTES, max_length=PROOF_BYTES)
    proof_address: Annotated[int, Field(gt=0, lt=1 << 63)]
    """The sender has the proof there. In another container, the same process id can be another process."""
    slice_bytes: PositiveInt
    addresses: bytes = Field(min_length=ADDRESS_BYTES)
    """Of each slice in the sender's process, as 64-bit integers."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.addresses) % ADDRESS_BYTES:
            raise ValueError(f"each address has {ADDRESS_BYTES} bytes")
        return self

    @property
    def size_bytes(self) -> int:
        return len(self.addresses) // ADDRESS_BYTES * self.slice_bytes


class ReadReply(Message):
    """The receiver is done with an offer."""

    first_number: NonNegativeInt
    is_declined: bool
    """It cannot read the sender's memory, and wants the slices sent."""


TransferRequest = RequestInfo | PrefixRequest | StreamRequest
TransferMessage = TransferRequest | Commit | StreamCommit | Refuse | Heartbeat | Cancel | Aborted
LinkMessage = ReadOffer | ReadReply
"""These pass between the links of any two ranks, and the state machines never see them."""
