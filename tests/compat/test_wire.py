"""A release's messages are still read, and all their fields still written. Fields may be added, never changed."""

import msgpack
import pytest

from compat.comparison import assert_kept
from compat.today.internals import MESSAGES, decode, encode, frame


def read(text):
    return decode(bytes.fromhex(text), *MESSAGES)


@pytest.mark.parametrize(("given", "expected"), [("full", "full"), ("sparse", "sparse with defaults")])
def test_messages_survive_being_read_and_written(recorded, given, expected):
    messages = recorded("messages")
    old = {kind: msgpack.unpackb(bytes.fromhex(forms[expected])) for kind, forms in messages.items()}
    new = {kind: msgpack.unpackb(encode(read(forms[given]))) for kind, forms in messages.items()}
    assert_kept(old, new, "messages")


def test_a_stream_is_framed_as_before(recorded):
    streamed = [forms for forms in recorded("messages").values() if "framed" in forms]
    assert streamed
    for forms in streamed:
        header = bytes.fromhex(forms["framed"].removesuffix(forms["full"]))
        message = read(forms["full"])
        # Added fields make the message longer.
        length = int.from_bytes(header, "little") + len(encode(message)) - len(bytes.fromhex(forms["full"]))
        assert frame(message) == length.to_bytes(len(header), "little") + encode(message)


def test_ucx_tags_addresses_and_signatures(recorded, new_tree):
    assert_kept(recorded("ucx_framing"), new_tree.probe("ucx_framing"), "UCX framing")
