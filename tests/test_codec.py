import contextlib

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from transom.proto.codec import MAX_MESSAGE_BYTES, ProtocolError, decode, encode
from transom.proto.transfer import Commit, RequestInfo, WantedBlocks

REQUEST = RequestInfo(
    tokens=bytes(8),
    scope=b"s",
    tokens_per_block=4,
    page_bytes=64,
    windows={"full": WantedBlocks(positions=(0,), hashes=(b"h",))},
)


def packed(version=1, kind="RequestInfo", **fields):
    return msgpack.packb({"version": version, "kind": kind, "body": REQUEST.model_dump() | fields})


def test_a_message_survives_the_trip_and_added_fields():
    assert decode(encode(REQUEST), Commit, RequestInfo) == REQUEST
    assert decode(packed(from_a_later_release=[1]), RequestInfo) == REQUEST


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid msgpack"),
        (b"\xdd\xff\xff\xff\xff", "not valid msgpack"),
        (b"\x91" * 5000, "not valid msgpack"),
        (msgpack.packb([1]), "no protocol version"),
        (packed(version=2), "protocol version 2, not 1"),
        (packed(kind="Other"), "not of kind RequestInfo"),
        (packed(tokens=b"abc"), "tokens: token bytes must be a multiple of 4"),
        (packed(page_bytes="64"), "page_bytes: Input should be a valid integer"),
        (packed(windows={"full": {"positions": [0], "hashes": []}}), "each position needs one hash"),
        (packed(windows={"full": {"positions": [1, 1], "hashes": [b"", b""]}}), "positions must ascend"),
        (packed(windows={"full": {"positions": [-1], "hashes": [b""]}}), "windows.full.positions.0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_message_names_its_fault(data, cause):
    with pytest.raises(ProtocolError, match=cause):
        decode(data, RequestInfo)


def test_a_huge_message_is_refused_unread():
    with pytest.raises(ProtocolError, match="the limit is"):
        decode(bytes(MAX_MESSAGE_BYTES + 1), RequestInfo)


@given(st.integers(0, len(encode(REQUEST))), st.integers(0, 3), st.binary(max_size=4))
def test_a_damaged_message_raises_nothing_but_protocol_errors(start, length, replacement):
    data = encode(REQUEST)
    with contextlib.suppress(ProtocolError):
        assert isinstance(decode(data[:start] + replacement + data[start + length :], RequestInfo), RequestInfo)
