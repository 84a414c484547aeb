"""The versioned msgpack envelope around every message, and its bounded decoding."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, TypeVar, get_origin

import msgpack
from pydantic import BaseModel, ConfigDict, FailFast, Field, ValidationError

from transom import TransomError

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 64 << 20
MAX_ARRAY_ITEMS = 1 << 22
MAX_MAP_ITEMS = 1 << 12
MAX_VALUES = 1 << 23
"""In all arrays and maps of a message together. Each of those also counts as a few, for the memory that it takes."""
MAX_REQUEST_VALUES = 1 << 16
"""The same for what a worker takes over HTTP, in which tokens are packed and every array is short."""
_VALUES_PER_CONTAINER = 4
# The first bytes of msgpack's formats.
_ARRAY_BYTES = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_MAP_BYTES = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
# A shorter message cannot take much memory: whatever it claims, or if it is well-formed.
_UNCHECKED_BYTES = 1 << 10
_UNCOUNTED_BYTES = 1 << 20
_MAX_QUOTED_CHARACTERS = 100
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
    max_values: ClassVar[int] = MAX_VALUES

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """Have every array stop at its first faulty item. pydantic would collect an error for each."""
        arrays = [field for field in cls.model_fields.values() if get_origin(field.annotation) is tuple]
        for field in arrays:
            field.metadata.insert(0, FailFast())  # before any validator, which would hide the array from it
        if arrays:
            cls.model_rebuild(force=True)


M = TypeVar("M", bound=Message)


def encode(message: Message) -> bytes:
    envelope = {"version": PROTOCOL_VERSION, "kind": type(message).__name__, "body": message.model_dump()}
    return bytes(msgpack.packb(envelope))


def decode(data: bytes, *kinds: type[M]) -> M:
    """Return the message in `data`, which must be one of `kinds`. Raises only ProtocolError."""
    if len(data) > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"the message has {len(data)} bytes; the limit is {MAX_MESSAGE_BYTES}")
    try:
        envelope = _unpack(data, kinds)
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


def _unpack(data: bytes, kinds: Iterable[type[Message]]) -> Any:
    if len(data) > _UNCHECKED_BYTES:
        # An array is allocated as soon as its length is read, so this first checks that all their items are there.
        _reader_of(data).skip()
    if len(data) > _UNCOUNTED_BYTES:
        _check_value_count(data, max(kind.max_values for kind in kinds))
    return msgpack.unpackb(
        data,
        use_list=False,
        max_array_len=min(MAX_ARRAY_ITEMS, len(data)),
        max_map_len=MAX_MAP_ITEMS,
        ext_hook=_skip_extension,
    )


def _check_value_count(data: bytes, max_values: int) -> None:
    """Count the values of well-formed msgpack from its headers, without building any."""
    reader = _reader_of(data)
    count = 0
    unread = 1
    while unread:
        unread -= 1
        first_byte = data[reader.tell()]
        if first_byte in _ARRAY_BYTES:
            items = reader.read_array_header()
            unread += items
        elif first_byte in _MAP_BYTES:
            items = reader.read_map_header()
            unread += 2 * items
        else:
            reader.skip()
            continue
        count += _VALUES_PER_CONTAINER + items
        if count > max_values:
            raise ProtocolError(f"the message has more than the limit of {max_values} values")


def _reader_of(data: bytes) -> Any:
    reader = msgpack.Unpacker(max_buffer_size=len(data))
    reader.feed(data)
    return reader


def _skip_extension(code: int, data: bytes) -> object:
    """No field has an extension type. This stands for all of them, takes no memory, and is valid nowhere."""
    return NotImplemented


def first_fault(error: ValidationError) -> str:
    """The field and what is wrong with it. Never the value, which may be a prompt."""
    fault = error.errors(include_input=False)[0]
    reason = fault["msg"].removeprefix("Value error, ")
    # A key of a map is part of the place, and is as long as the sender likes.
    place = ".".join(str(step)[:_MAX_QUOTED_CHARACTERS] for step in fault["loc"])
    return f"{place}: {reason}" if place else reason
