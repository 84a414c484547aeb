import contextlib
import json
import tracemalloc
from pathlib import Path

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from transom.proto.channel import CancelStream, OpenStream
from transom.proto.codec import MAX_ARRAY_ITEMS, MAX_MESSAGE_BYTES, ProtocolError, decode, encode
from transom.proto.generate import Failure, GenerateRequest, KeepAlive, PromptScores, Sampling, Token
from transom.proto.transfer import Aborted, Cancel, Commit, Heartbeat, Refuse, RequestInfo, WantedBlocks
from transom.proto.workers import WorkerInfo
from transom.transceiver.ucx import framing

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


INFO = WorkerInfo(
    role="context", address=b"a", max_model_len=9, transfer_all_blocks=False, model={"m": "1"}, transport={}
)
MESSAGES = [
    *(REQUEST, Commit(reused_tokens=3), Refuse(reason="r"), Heartbeat(is_reply=True), Cancel()),
    *(Aborted(posted=(1,), reason="r"), INFO, KeepAlive(), Failure(reason="r")),
    GenerateRequest(prompt=bytes(4), max_tokens=2, sampling=Sampling(seed=1, logit_bias=((1, 2.0),)), contexts=(INFO,)),
    Token(id=1, logprob=-0.5, top=((1, -0.5),), finish="stop"),
    PromptScores(tokens=(Token(id=1, logprob=-0.5),)),
]
KINDS = [type(message) for message in MESSAGES]


def is_within(old, new):
    if isinstance(old, dict):
        return all(name in new and is_within(value, new[name]) for name, value in old.items())
    return len(old) == len(new) and all(map(is_within, old, new)) if isinstance(old, list) else old == new


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_golden_bytes_are_read_and_all_their_fields_still_written(message):
    """A worker of the first release must be able to run beside this one. Fields may be added, never changed."""
    golden = bytes.fromhex(json.loads(Path(__file__).with_name("protocol_1.json").read_text())[type(message).__name__])
    assert decode(golden, *KINDS) == message
    assert is_within(msgpack.unpackb(golden), msgpack.unpackb(encode(message)))


def test_golden_framing_is_unchanged_and_needs_the_secret():
    data = framing.join_message(sender := framing.seal_address(b"a"), 1, b"p", 7, b"secret")
    assert data.hex() == "58ba77a823c03dc688397e9eaa2121756866e4116e92bafa585fd8ba43da4f9d010000000500000043beb7e86170"
    assert framing.split_message(data, 7, b"secret") == (sender, 1, b"p")
    for transfer_id, secret in ((7, b""), (8, b"secret")):
        with pytest.raises(ProtocolError, match="cluster-token"):
            framing.split_message(data, transfer_id, secret)


def test_a_huge_message_is_refused_unread():
    with pytest.raises(ProtocolError, match="the limit is"):
        decode(bytes(MAX_MESSAGE_BYTES + 1), RequestInfo)


@pytest.mark.parametrize(
    ("kind", "field", "others"),
    [
        (Sampling, "logit_bias", {"seed": 1}),
        (Sampling, "stop_tokens", {"seed": 1}),
        (PromptScores, "tokens", {}),
        (Aborted, "posted", {"reason": ""}),
        (WantedBlocks, "hashes", {"positions": ()}),
    ],
)
def test_an_array_of_faulty_items_gives_one_error(kind, field, others):
    with pytest.raises(ValidationError) as caught:
        kind.model_validate({field: (None,) * 1000, **others})
    assert caught.value.error_count() == 1


def test_arrays_that_only_claim_to_be_long_take_no_memory():
    claim = b"\xdd" + (50_000).to_bytes(4, "big")
    data = claim * 200 + bytes(50_000)
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match="not valid msgpack"):
            decode(data, RequestInfo)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * len(data)


def test_the_values_of_all_arrays_together_have_a_limit():
    longest = (0,) * MAX_ARRAY_ITEMS
    assert decode(packed(later=longest), RequestInfo) == REQUEST
    with pytest.raises(ProtocolError, match="limit of 8388608 values"):
        decode(packed(later=[longest, longest]), RequestInfo)


@pytest.mark.parametrize("kinds", [(GenerateRequest,), (OpenStream, CancelStream)])
@pytest.mark.parametrize("item", [{"a": [[]]}, "abc"])
def test_a_request_of_too_many_values_is_refused_before_any_is_built(kinds, item):
    data = msgpack.packb({"version": 1, "kind": kinds[0].__name__, "body": {"later": [item] * 500_000}})
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match="limit of 65536 values"):
            decode(data, *kinds)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * len(data)


def test_a_long_request_with_full_arrays_is_within_the_limit_on_values():
    facts = {str(number): "a" for number in range(100)}
    worker = WorkerInfo(
        role="context", address=b"a", max_model_len=9, transfer_all_blocks=False, model=facts, transport=facts
    )
    sampling = Sampling(seed=1, logit_bias=((1, 2.0),) * 1024, stop_tokens=(2,) * 2048)
    request = GenerateRequest(prompt=bytes(4 << 20), max_tokens=1, sampling=sampling, contexts=(worker,) * 16)
    assert decode(encode(request), GenerateRequest) == request


def test_an_error_quotes_only_the_start_of_a_key():
    with pytest.raises(ProtocolError, match=r"^malformed RequestInfo: windows\.k{100}: "):
        decode(packed(windows={"k" * 100_000: 1}), RequestInfo)


@settings(max_examples=1000)
@given(st.sampled_from(MESSAGES), st.integers(0, 999), st.integers(0, 3), st.binary(max_size=6))
def test_damaged_bytes_raise_nothing_but_protocol_errors(message, start, length, replacement):
    data = encode(message)
    data = data[: start % len(data)] + replacement + data[start % len(data) + length :]
    with contextlib.suppress(ProtocolError):
        assert type(decode(data, *KINDS)) in KINDS
    with contextlib.suppress(ProtocolError):
        framing.split_message(framing._signature(data, 1, b"") + data, 1, b"")


scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary()
scalars |= st.builds(msgpack.ExtType, st.integers(0, 127), st.binary()) | st.builds(
    msgpack.Timestamp, st.integers(0, 99)
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.binary(), inner), max_leaves=5
)


@settings(max_examples=500)
@given(st.sampled_from(MESSAGES), st.data())
def test_any_value_in_any_field_raises_nothing_but_protocol_errors(message, data):
    place = envelope = msgpack.unpackb(encode(message))
    name = data.draw(st.sampled_from(["version", "kind", *["body"] * 8]))
    while isinstance(place[name], dict) and place[name] and data.draw(st.integers(0, 9)):
        place, name = place[name], data.draw(st.sampled_from(list(place[name])))
    place[name] = data.draw(values)
    with contextlib.suppress(ProtocolError):
        assert type(decode(msgpack.packb(envelope), *KINDS)) in KINDS
