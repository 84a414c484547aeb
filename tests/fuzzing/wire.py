"""Cases for the wire decoder, by itself and behind a worker's routes."""

from contextlib import suppress
from urllib.parse import quote

import msgpack
import numpy as np

from fuzzing.mutations import NUMBERS, TEXTS, damaged, in_pieces, mutated
from support.checkpoints import random_prompt
from transom.kvcache import Layout
from transom.proto import adapters, channel, generate, migration, reads, reset, transfer
from transom.proto.codec import ProtocolError, decode, encode
from transom.proto.retention import RetentionRange
from transom.proto.tokens import token_buffer
from transom.proto.workers import ReplicaAddress, WorkerInfo
from transom.transceiver.cache_specs import EntrySpec, KvSpec, StateSpec
from transom.transceiver.plan import Plan, Side
from transom.transceiver.sharding import Sharding
from transom.transceiver.traffic import pair_bytes

WIRE_SCALARS = [b"", b"\xff" * 4, bytes(3), bytes(4096), msgpack.ExtType(1, b"a"), msgpack.Timestamp(1)]
MOST_ERROR_CHARACTERS = 2000

_CACHES = [KvSpec(2, 4, window=6), StateSpec(4, 1, 2, 2, 1), None, KvSpec(2, 4), EntrySpec(4, 3), KvSpec(2, 4)]
_SHARDING = Sharding(2, 8, 2, (0, 3))
_INFO = WorkerInfo(
    role="context",
    address=b"a",
    max_model_len=9,
    transfer_all_blocks=False,
    model={"m": "1"},
    transport={"sharding": _SHARDING.announcement},
    other_replicas=(ReplicaAddress(port=1, host="127.0.0.1"),),
)
_TOKEN = generate.Token(id=1, logprob=-0.5, top=((1, -0.5),), finish="stop")
_SAMPLING = generate.Sampling(seed=1, logit_bias=((1, 2.0),), stop_tokens=(2,), top_logprobs=1)
_RETENTION = (
    RetentionRange(start=0, end=5, priority=90, seconds=1.0),
    RetentionRange(start=9, end=None, priority=10, seconds=1.0),
)
_REQUEST = generate.GenerateRequest(
    prompt=token_buffer(random_prompt(9)).tobytes(), max_tokens=4, sampling=_SAMPLING, retention=_RETENTION
)
_WANTED = transfer.WantedBlocks(positions=(0,), hashes=(b"h",))
_PACKED = channel.PackedTokens.pack([1], [2], [-0.5])
_ENTRY = adapters.AdapterEntry(name="wire", digest=bytes(32), path="/dev/null/a", origin=2, changed_at_ms=1)
_ADAPTER_CALLS = {
    adapters.ADAPTERS_PATH: adapters.OfferAdapters(entries=(_ENTRY,)),
    adapters.PREPARE_PATH: adapters.PrepareAdapter(path=_ENTRY.path),
}
_PATH = migration.StreamPath(sender="auto", link="fp8", receiver="auto", lacks_draft=False)
_BLOCKS = {"scope": b"s", "tokens_per_block": 4, "page_bytes": 64, "windows": {"full": _WANTED}}
MESSAGES = [
    *_ADAPTER_CALLS.values(),
    adapters.AdapterList(revision=1, entries=(_ENTRY,), digests=(bytes(32),), faults={"wire": "f"}),
    adapters.PreparedAdapter(digest=bytes(32)),
    _INFO,
    _TOKEN,
    _REQUEST.model_copy(update={"contexts": (_INFO,)}),
    generate.PromptScores(tokens=(_TOKEN,)),
    generate.Failure(reason="r"),
    generate.KeepAlive(),
    channel.OpenStream(stream_id=1, request=encode(_REQUEST)),
    channel.CancelStream(stream_id=1),
    channel.StepOutputs(parts=(_PACKED, channel.StreamOutput(stream_id=1, output=_TOKEN))),
    transfer.RequestInfo(
        tokens=bytes(8),
        scope=b"s",
        tokens_per_block=4,
        page_bytes=64,
        windows={"full": _WANTED},
        retention=_RETENTION,
        sharding=_SHARDING.announcement,
        sender_sharding=_SHARDING.announcement,
    ),
    transfer.PrefixRequest(tokens=bytes(8), **_BLOCKS),
    transfer.StreamRequest(ticket=1, known_length=2, known_key=b"k", handover_length=9, **_BLOCKS),
    transfer.StreamCommit(tokens=bytes(8), handover_length=9),
    channel.MoveStream(stream_id=1),
    migration.MoveOffer(ticket=1, cause="drain", path=_PATH, size_bytes=1),
    migration.MoveSource(worker=_INFO, ticket=1, path=_PATH),
    migration.MovedOut(end_length=1),
    migration.MovedIn(start_length=1),
    reset.CacheReset(dropped_blocks={"device": 1}, blocks_in_use=0),
    reads.PeerRead(holder=reads.Holder(worker=_INFO, tokens=1)),
    transfer.Commit(),
    transfer.Refuse(reason="r"),
    transfer.Heartbeat(is_reply=True),
    transfer.Cancel(),
    transfer.Aborted(posted=(1,), reason="r"),
    transfer.ReadOffer(
        first_number=0, process_id=1, proof=bytes(16), proof_address=1, slice_bytes=8, addresses=bytes(8)
    ),
    transfer.ReadReply(first_number=0, is_declined=False),
]
KINDS = [type(message) for message in MESSAGES]


def _odd_encoding(rng, message):
    data = encode(message)
    if rng.random() < 0.3:
        return damaged(rng, data)
    envelope = msgpack.unpackb(data)
    if rng.random() < 0.1:
        return msgpack.packb(mutated(rng, envelope, WIRE_SCALARS))
    return msgpack.packb(envelope | {"body": mutated(rng, envelope["body"], WIRE_SCALARS)})


def _framed(data):
    return len(data).to_bytes(generate.FRAME_HEADER_BYTES, "little") + data


def _odd_request(rng):
    """It names no context worker, so that a worker that accepts it connects to nothing."""
    options = [{}, {"score_prompt": True}, {"generated": bytes(4)}, {"grammar": 'start: "a" /[0-9]+/'}]
    options.append({"adapter": bytes(32)})
    return _odd_encoding(rng, _REQUEST.model_copy(update=rng.choice(options)))


def decode_message(rng, _):
    data = _odd_encoding(rng, rng.choice(MESSAGES))
    yield data
    try:
        message = decode(data, *KINDS)
    except ProtocolError as error:
        assert len(str(error)) <= MOST_ERROR_CHARACTERS
    else:
        assert encode(decode(encode(message), *KINDS)) == encode(message)


def _odd_sharding(rng):
    """A peer's announcement, number of addresses and block size. Most are nearly right."""

    def number(*usual):
        return rng.choice(NUMBERS if rng.random() < 0.05 else usual)

    tensor, context = number(1, 2, 3, 4, 16), number(1, 2, 4, 8, 32)
    starts = [number(0), *sorted(number(1, 2, 3, 4, 5, 6) for _ in range(rng.randrange(3)))]
    text = f"tensor={tensor} context={context} stage_starts={','.join(map(str, starts))}"
    if rng.random() < 0.1:
        text = damaged(rng, text.encode()).decode(errors="replace")
    ranks = tensor * context * len(starts)
    return text, ranks if type(ranks) is int and ranks > 0 else 1, rng.choice([4, 8, 12, 32, 1 << 30, 1 << 63])


def claim_sharding(rng, _):
    """What a peer claims is refused, or else gives a plan that stays within this worker's pages."""
    claims = _odd_sharding(rng)
    is_sender, length = rng.random() < 0.5, rng.randint(1, 40)
    yield claims, is_sender, length
    layout = Layout.for_sharding(_CACHES, _SHARDING, 2)
    try:
        peer = Sharding.announced(*claims)
    except ValueError:
        return
    if peer.fault((group.spec.heads for group in layout.groups), len(_CACHES)):
        return
    ends = (_SHARDING, peer) if is_sender else (peer, _SHARDING)
    wanted = [group.spec.live_blocks(length, ends[1].tokens_per_block) for group in layout.groups]
    plan = Plan(layout.geometries, *ends, wanted, length)
    assert sum(plan.group_bytes) == pair_bytes(layout.geometries, *ends, wanted, length).total()
    for index, (group, stretches) in enumerate(zip(layout.groups, plan.stretches, strict=True)):
        pages = np.zeros((len(stretches), group.pages_per_block), np.int64)
        for span in plan.spans(Side(is_sender, [b"a"] * peer.ranks), index, range(len(stretches)), pages):
            assert span.rank < _SHARDING.ranks
            assert 0 <= span.row_offsets().min() <= span.row_offsets().max() <= layout.page_bytes - span.cut.row_bytes


def split_frames(rng, _):
    messages = [encode(message) for message in rng.choices(MESSAGES, k=3)]
    body = b"".join(map(_framed, messages))
    is_damaged = rng.random() < 0.7
    pieces = in_pieces(rng, damaged(rng, body) if is_damaged else body)
    yield pieces
    splitter = generate.FrameSplitter()
    found = []
    with suppress(ProtocolError):
        for piece in pieces:
            found += splitter.split(piece)
    assert b"".join(pieces).startswith(b"".join(map(_framed, found)))
    assert is_damaged or found == messages


def post_to_generate(rng, service):
    data = _odd_request(rng)
    yield data
    response = service.http.post(f"{service.worker_urls['generation']}/generate", content=data)
    assert not response.is_server_error, f"{response.status_code}: {response.content}"
    if response.is_success:
        *_, last = generate.FrameSplitter().split(response.content)
        output = decode(last, generate.Token, generate.Failure)
        assert generate.ends_stream(output)
        assert isinstance(output, generate.Token) or output.is_requests_fault, output


def post_to_channel(rng, service):
    opened = channel.OpenStream(stream_id=rng.randrange(2), request=_odd_request(rng))
    cancelled = channel.CancelStream(stream_id=rng.randrange(2))
    messages = [encode(opened), encode(cancelled), _odd_encoding(rng, opened), _odd_encoding(rng, cancelled)]
    data = b"".join(map(_framed, rng.choices(messages, k=rng.randint(1, 3))))
    yield data
    url = service.worker_urls["generation"] + channel.CHANNEL_PATH
    # A channel has no end of its own.
    with service.http.stream("POST", url, content=data) as response:
        assert not response.is_server_error, response.status_code


def post_to_adapters(rng, service):
    path, message = rng.choice(list(_ADAPTER_CALLS.items()))
    data = _odd_encoding(rng, message)
    role = rng.choice(["context", "generation"])
    yield role, path, data
    response = service.http.post(service.worker_urls[role] + path, content=data)
    assert not response.is_server_error, f"{response.status_code}: {response.content}"
    decode(response.content, adapters.AdapterList, generate.Failure)


def get_from_worker(rng, service):
    path = rng.choice(
        ["/info", "/health", "/live", "/metrics", "/cache_events", "/cache_events", "/generate", "/adapters"]
    )
    names = rng.sample(["run", "start"], rng.randrange(3))
    query = "&".join(f"{name}={quote(str(rng.choice([*NUMBERS, *TEXTS])), safe='')}" for name in names)
    role = rng.choice(["context", "generation"])
    yield role, path, query
    response = service.http.get(f"{service.worker_urls[role]}{path}?{query}")
    assert not response.is_server_error, f"{response.status_code}: {response.content}"
