"""Many clients, fast and slow, whose streams share one channel."""

import asyncio
import json
import socket
from unittest.mock import Mock

import aiohttp
import httpx
import psutil
import pytest

from support.servers import TINY, metrics, started_apart
from support.waiting import PATIENCE_SECONDS, eventually
from transom.proto.channel import CancelStream
from transom.proto.codec import MAX_MESSAGE_BYTES
from transom.proto.generate import GenerateRequest, Sampling, frame
from transom.services.router.fleet import connections
from transom.services.router.fleet.attempt import Attempt
from transom.services.router.fleet.routing import Placement

CHOICES, TOKENS = 128, 250
ENDLESS = 60_000


@pytest.fixture(scope="module")
def fleet(long_model):
    worker_options = [*TINY, "--kv-cache-size=64MiB", f"--max-batch-size={2 * CHOICES}"]
    # Every event has the model's name, so with a long one the sockets fill soon.
    router_options = [f"--served-model-name={'m' * 2000}"]
    with started_apart(long_model, *worker_options, router_options=router_options) as service:
        yield service


def generated_tokens(fleet):
    return metrics(fleet.worker_url("generation"))["generated_tokens_total",]


def test_a_client_that_stops_reading_holds_up_nobody_and_loses_nothing(fleet):
    body = {"n": CHOICES, "max_tokens": TOKENS, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    body |= {"prompt": "A prompt that no cache has"}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    before = generated_tokens(fleet)
    transport = httpx.HTTPTransport(socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)])
    client = httpx.Client(transport=transport, timeout=PATIENCE_SECONDS)
    with client, client.stream("POST", f"{fleet.url}/v1/completions", json=body | streaming) as slow:
        fleet.processes["router"].wait_for("a stream pauses until its client has caught up")
        fleet.assert_clean()
        assert generated_tokens(fleet) - before < CHOICES * TOKENS
        expected = [choice["token_ids"] for choice in fleet.post("/v1/completions", **body).json()["choices"]]

        streamed = [[] for _ in range(CHOICES)]
        events = [json.loads(line.removeprefix("data: ")) for line in slow.iter_lines() if line.startswith("data: {")]
    for event in events[:-1]:
        [choice] = event["choices"]
        streamed[choice["index"]] += choice["token_ids"]
    assert streamed == expected
    assert events[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert metrics(fleet.url)["failovers_total",] == 0


def test_all_streams_share_one_connection_to_the_worker(fleet):
    port = httpx.URL(fleet.worker_url("generation")).port
    router = psutil.Process(fleet.processes["router"].pid)
    with fleet.complete([[number] for number in range(CHOICES)], ENDLESS, stream=True) as stream:
        begun = set()
        while len(begun) < CHOICES:
            begun.add(next(stream).choices[0].index)
        to_worker = [each for each in router.net_connections() if each.raddr and each.raddr.port == port]
    assert len(to_worker) <= 2  # the other is for health checks
    fleet.assert_clean()


def test_a_stop_string_ends_the_stream_on_the_worker(fleet):
    text = fleet.complete("Stop", 30).choices[0].text
    stop = next(character for character in text if character.isascii())
    before = generated_tokens(fleet)
    [choice] = fleet.complete("Stop", ENDLESS, stop=stop).choices
    assert (choice.text, choice.finish_reason) == (text.partition(stop)[0], "stop")
    eventually(lambda: not any(worker["requests"] for worker in fleet.workers()), "no worker has a request")
    fleet.assert_clean()
    assert generated_tokens(fleet) - before < ENDLESS


async def test_a_request_that_outgrows_a_frame_fails_alone(fleet):
    def attempt_at(prompt):
        request = GenerateRequest(prompt=prompt, max_tokens=4, sampling=Sampling(seed=0))
        return Attempt(Placement(None, request, None, 0), failover=Mock(), reader=Mock())

    # No body that the router accepts comes to this much, so these go straight to its channel.
    bystander, too_large = attempt_at(bytes(8)), attempt_at(bytes(MAX_MESSAGE_BYTES))
    async with aiohttp.ClientSession() as session, asyncio.timeout(PATIENCE_SECONDS):
        channel = connections.Channel(session, fleet.worker_url("generation"))
        await asyncio.gather(channel.run(bystander), channel.run(too_large))
    assert bystander.is_finished
    assert "too large for a worker" in too_large.failure.reason and too_large.failure.is_requests_fault
    fleet.assert_clean()


async def test_a_router_closes_a_channel_that_it_has_not_used_for_long(fleet, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_CHANNEL_SECONDS", 1)
    async with aiohttp.ClientSession() as session, asyncio.timeout(PATIENCE_SECONDS):
        channel = connections.Channel(session, fleet.worker_url("generation"))
        channel._send(frame(CancelStream(stream_id=0)))  # a request begins with its first frame
        await asyncio.wait([channel._task])
    assert channel.is_closed and channel._task.exception() is None
