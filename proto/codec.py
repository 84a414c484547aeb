"""The versioned msgpack envelope around every message, and its bounded decoding."""

from typing import Annotated, TypeVar

import msgpack
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from transom import TransomError

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 64 << 20
MAX_ARRAY_ITEMS = 1 << 22
MAX_MAP_ITEMS = 1 << 12
MEDIA_TYPE = "application/msgpack"

Seconds = Annotated[float, Field(ge=0, le=1e9)]
RequestId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{0,64}$")]
"""A request's name in log lines. Nothing else depends on it."""
Priority = Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)]
"""As in vLLM, a request with a lower number is served sooner."""
ParentId = Annotated[bytes, Field(max_length=16)]
"""The same for all choices of one client's request, which share one request's turn. Empty for an only choice."""


class ProtocolError(TransomError):
    """Bytes from a peer are not a message that this release understands."""


class Message(BaseModel):
    """A class's name is its kind on the wire. Unknown fields are skipped, so releases can add some."""

    model_config = ConfigDict(frozen=True, strict=True, extra="ignore")


M = TypeVar("M", bound=Message)


def encode(message: Message) -> bytes:
    envelope = {"version": PROTOCOL_VERSION, "kind": type(message).__name__, "body": message.model_dump()}
    return bytes(msgpack.packb(envelope))


def decode(data: bytes, *kinds: type[M]) -> M:
    """Return the message in `data`, which must be one of `kinds`. Raises only ProtocolError."""
    if len(data) > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"the message has {len(data)} bytes; the limit is {MAX_MESSAGE_BYTES}")
    try:
        envelope = msgpack.unpackb(
            data, use_list=False, max_array_len=min(MAX_ARRAY_ITEMS, len(data)), max_map_len=MAX_MAP_ITEMS
        )
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(f"the message is not valid msgpack ({type(error).__name__})") from None
    version = envelope.get("version") if isinstance(envelope, dict) else None
    if not isinstance(version, int):
        raise ProtocolError("the message has no protocol version")
    if version != PROTOCOL_VERSION:
        raise ProtocolError(f"the message has protocol version {version}, not {PROTOCOL_VERSION}")
    for kind in kinds:
        if envelope.get("kind") == kind.__name__:
            try:
                return kind.model_validate(envelope.get("body"))
            except ValidationError as error:
                raise ProtocolError(f"malformed {kind.__name__}: {first_fault(error)}") from None
    raise ProtocolError(f"the message is not of kind {' or '.join(kind.__name__ for kind in kinds)}")


def first_fault(error: ValidationError) -> str:
    """The field and what is wrong with it. Never the value, which may be a prompt."""
    fault = error.errors(include_input=False)[0]
    reason = fault["msg"].removeprefix("Value error, ")
    return f"{'.'.join(map(str, fault['loc']))}: {reason}" if fault["loc"] else reason
