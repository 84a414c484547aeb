"""A worker's end of a channel, as a router sees it."""

import asyncio
import http.client
import signal
from contextlib import closing, contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from support.checkpoints import VOCAB, random_prompt
from support.pair import Pair
from support.servers import TINY, Forked, metrics, started_apart
from support.waiting import PATIENCE_SECONDS
from transom.proto.channel import CancelStream, OpenStream, PackedTokens, StepOutputs
from transom.proto.codec import decode, encode
from transom.proto.generate import Failure, FrameSplitter, GenerateRequest, KeepAlive, Sampling, Token, frame
from transom.proto.tokens import token_buffer
from transom.services.generation import channel as worker_end
from transom.services.generation.opening import Opening
from transom.services.server.serving import Drain

ENDLESS = 60_000


def opening(stream_id, prompt=(1, 2), max_tokens=20):
    sampling = Sampling(seed=0, temperature=0)
    request = GenerateRequest(prompt=token_buffer(prompt).tobytes(), max_tokens=max_tokens, sampling=sampling)
    return frame(OpenStream(stream_id=stream_id, request=encode(request)))


class RouterEnd:
    """Keeps the `frames` that it has read, each stream's `tokens`, and the `endings` of those that have ended."""

    def __init__(self, connection):
        self._socket = connection.sock.dup()  # http.client closes its own when the response says that it is the last
        self._response = connection.getresponse()
        self._splitter = FrameSplitter()
        self.frames, self.tokens, self.endings = [], {}, {}
        self.is_closed = False

    def send(self, *frames):
        data = b"".join(frames)
        self._socket.sendall(b"%x\r\n%b\r\n" % (len(data), data))

    def read_until(self, condition):
        while not condition():
            assert not self.is_closed, self.frames[-1:]
            piece = self._response.read1()
            self.is_closed = not piece
            for data in self._splitter.split(piece):
                self.frames.append(decode(data, StepOutputs, KeepAlive, Failure))
                for part in getattr(self.frames[-1], "parts", ()):
                    self._take(part)

    def close(self):
        self._response.close()
        self._socket.close()

    def _take(self, part):
        if isinstance(part, PackedTokens):
            for stream_id, token, _ in part.unpack():
                self.tokens[stream_id].append(token)
        elif part.output is None:
            self.tokens[part.stream_id] = []
        elif isinstance(part.output, Token):
            self.tokens[part.stream_id].append(part.output.id)
            if part.output.finish:
                self.endings[part.stream_id] = part.output.finish
        else:
            self.endings[part.stream_id] = part.output


@contextmanager
def channel_to(url):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE_SECONDS)) as connection:
        connection.putrequest("POST", "/channel")
        connection.putheader("Transfer-Encoding", "chunked")
        connection.endheaders()
        with closing(RouterEnd(connection)) as router_end:
            yield router_end


@pytest.fixture(scope="module")
def fleet(long_model):
    with started_apart(long_model, *TINY) as service:
        yield service


@pytest.fixture
def channel(fleet):
    with channel_to(fleet.worker_url("generation")) as opened:
        yield opened
    fleet.assert_clean()


def generated_tokens(fleet):
    return metrics(fleet.worker_url("generation"))["generated_tokens_total",]


def test_one_frame_carries_a_token_of_every_stream(fleet, channel):
    prompts = {stream_id: random_prompt(2, stream_id) for stream_id in range(0, 800, 100)}
    channel.send(*(opening(stream_id, prompt) for stream_id, prompt in prompts.items()))
    channel.read_until(lambda: len(channel.endings) == len(prompts))
    alone = fleet.complete(list(prompts.values()), 20).choices
    assert list(channel.tokens.values()) == [choice.token_ids for choice in alone]

    parts = [part for message in channel.frames for part in getattr(message, "parts", ())]
    assert max(len(list(part.unpack())) for part in parts if isinstance(part, PackedTokens)) == len(prompts)
    assert len(channel.frames) < 2 * 20


def test_a_refusal_ends_only_its_own_stream(channel):
    malformed = frame(OpenStream(stream_id=1, request=b"\xc1"))
    channel.send(opening(0), malformed, opening(2, [VOCAB]))
    channel.read_until(lambda: len(channel.endings) == 3)
    assert list(channel.tokens) == [0] and len(channel.tokens[0]) == 20
    for stream_id, cause in {1: "not valid msgpack", 2: "outside the vocabulary"}.items():
        assert cause in channel.endings[stream_id].reason and channel.endings[stream_id].is_requests_fault


def test_a_cancel_ends_only_its_own_stream_at_any_stage(fleet, channel):
    cancels = [frame(CancelStream(stream_id=stream_id)) for stream_id in range(4)]
    before = generated_tokens(fleet)
    channel.send(
        opening(0, max_tokens=ENDLESS),
        cancels[0],
        opening(1, max_tokens=ENDLESS),
        opening(2, max_tokens=250),
        cancels[3],
    )
    channel.read_until(lambda: channel.tokens.get(1))
    channel.send(cancels[1])
    channel.read_until(lambda: 2 in channel.endings)
    assert list(channel.endings) == [2] and len(channel.tokens[2]) == 250
    fleet.assert_clean()
    assert generated_tokens(fleet) - before < ENDLESS


def test_closing_the_channel_ends_its_streams(fleet, channel):
    before = generated_tokens(fleet)
    channel.send(opening(0, max_tokens=ENDLESS), opening(1, max_tokens=ENDLESS))
    channel.read_until(lambda: channel.tokens.get(0))
    channel.close()
    fleet.assert_clean()
    assert generated_tokens(fleet) - before < ENDLESS


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\xff\xff\xff\xff", "the limit is"),
        (frame(KeepAlive()), "not of kind OpenStream or CancelStream"),
        (opening(5) + opening(5), "stream 5 is already open"),
    ],
    ids=range(3),
)
def test_a_malformed_frame_closes_the_channel_and_says_why(channel, data, cause):
    channel.send(data)
    channel.read_until(lambda: channel.is_closed)
    assert cause in channel.frames[-1].reason


def test_a_drain_waits_for_streams_but_not_for_an_idle_channel(tiny):
    with Forked("generation", tiny("gemma3"), "--port=0", *TINY, "--drain-timeout=3600") as worker:
        url = worker.wait_for(r"ready at (\S+)")[1]
        with channel_to(url) as idle, channel_to(url) as busy:
            idle.read_until(lambda: idle.frames)
            assert idle.frames == [KeepAlive()]
            busy.send(*(opening(stream_id, [stream_id], 250) for stream_id in range(20)))
            busy.read_until(lambda: busy.tokens)
            worker.send_signal(signal.SIGTERM)
            busy.read_until(lambda: busy.is_closed)
            assert list(busy.endings.values()) == ["length"] * 20
            assert worker.wait() == 0
            idle.read_until(lambda: idle.is_closed)


def read_request(data):
    return Opening(decode(data, GenerateRequest))


async def turns(count, step=lambda: None):
    for _ in range(count):
        step()
        await asyncio.sleep(0)


async def test_a_router_that_stops_reading_is_dropped(tiny, monkeypatch):
    monkeypatch.setattr(worker_end, "MAX_UNSENT_BYTES", 500)
    pair = Pair(tiny("gemma3"))
    received = asyncio.Queue()
    received.put_nowait({"body": opening(0, max_tokens=200), "more_body": True})
    is_reading = asyncio.Event()
    body = bytearray()

    async def send(event):
        await is_reading.wait()
        body.extend(event["body"])

    loop = SimpleNamespace(notify=lambda: None, is_live=True)
    serving = asyncio.create_task(
        worker_end.Channel(pair.generator, loop, Drain(0), read_request).serve(received.get, send)
    )
    await turns(50, pair.generation.step)
    pair.assert_clean()

    is_reading.set()
    await serving
    *steps, last = [decode(data, StepOutputs, Failure) for data in FrameSplitter().split(body)]
    assert 1 < len(steps) < 10 and "too slowly" in last.reason


@pytest.mark.parametrize("is_live", [True, False])
async def test_a_worker_whose_step_has_stalled_is_silent(monkeypatch, is_live):
    monkeypatch.setattr(worker_end, "KEEP_ALIVE_SECONDS", 0)
    monkeypatch.setattr(worker_end, "_TICK_SECONDS", 0)
    received, sent = asyncio.Queue(), asyncio.Queue()
    channel = worker_end.Channel(None, SimpleNamespace(is_live=is_live), Drain(0), read_request)
    serving = asyncio.create_task(channel.serve(received.get, sent.put))
    await turns(10)
    assert sent.empty() != is_live
    received.put_nowait({"type": "http.disconnect"})
    await serving
