"""Tiles go only to workers that have the tower, stay with their request, and share a channel with other streams."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from support.preprocessing import preprocess, smollm_with
from transom.proto.capabilities import BASELINE, Capability
from transom.proto.channel import CHANNEL_PATH, CancelStream, OpenStream, StepOutputs, StreamOutput
from transom.proto.codec import MAX_MESSAGE_BYTES, decode
from transom.proto.generate import FrameSplitter, GenerateRequest, Sampling, Token, frame
from transom.proto.images import MAX_PIXEL_BYTES, Tile, tile_digest
from transom.proto.workers import WorkerInfo
from transom.services.models.config import read_spec
from transom.services.router.fleet.attempt import Attempt
from transom.services.router.fleet.connections import Channel
from transom.services.router.fleet.failover import Failover
from transom.services.router.fleet.members import Fleet
from transom.services.router.fleet.quarantine import fingerprint
from transom.services.router.fleet.routing import Placement
from transom.services.router.options import RouterOptions
from transom.services.router.setup import RouterSetup


def tile(pixels):
    return Tile(start=1, tokens=2, pixels=pixels, digest=tile_digest(pixels, b""))


def request(*tiles):
    return GenerateRequest(prompt=bytes(400), max_tokens=9, sampling=Sampling(seed=0), tiles=tiles)


def mixed_routing(folder):
    """Each role has an old worker, and a new one with the tower."""
    fleet = Fleet({})
    for role in ("context", "generation"):
        fleet.set_members(role, {"old": "old", "new": "new"})
        for member, capabilities in zip(fleet.of_role(role), [(), (*BASELINE[role], Capability.IMAGES)], strict=True):
            fields = {"address": b"", "max_model_len": 999, "transfer_all_blocks": False, "model": {}, "transport": {}}
            fleet.on_info(member, WorkerInfo(role=role, capabilities=capabilities, **fields), 0)
    options = RouterOptions(routing="round-robin", max_local_prefill_length=0)
    return RouterSetup(read_spec(folder), None, {}, None, options).routing(fleet)


def test_tiles_go_only_to_workers_with_the_tower_also_after_a_failover(tiny_vision):
    routing = mixed_routing(tiny_vision("smolvlm"))
    assert {routing.place(request(), None, None).generation.url for _ in range(2)} == {"old", "new"}
    old, new = routing.fleet.generations
    failover = Failover(routing, request(tile(b"a")), preferred=old)
    for generated in range(3):
        placement = failover.next_attempt()
        assert [worker.url for worker in (placement.generation, *placement.contexts)] == ["new", "new"]
        assert placement.request.tiles == (tile(b"a"),) and placement.request.generated_length == generated
        failover.on_token(7)
        failover.end()
    routing.fleet.on_failure(new, "it is gone")
    assert failover.next_attempt() is None and not routing.fleet.lacks_vision_tower()


def test_a_conviction_does_not_fall_on_another_picture():
    assert fingerprint(request(tile(b"a"))) == fingerprint(request(tile(b"a"))) != fingerprint(request(tile(b"b")))


def test_fewer_choices_run_at_once_if_each_carries_many_pixels():
    text = preprocess(smollm_with(), prompt="Hello", n=128)
    [job] = text.jobs
    large = replace(job, prompt=replace(job.prompt, tiles=(tile(bytes(MAX_PIXEL_BYTES)),)))
    assert (text.concurrent_choices, replace(text, jobs=[large]).concurrent_choices) == (128, 2)


def attempt_at(sent):
    listener = SimpleNamespace(on_token=lambda _: True)
    return Attempt(Placement(None, sent, None, 0), failover=listener, reader=listener)


async def test_large_requests_neither_break_a_channel_nor_keep_text_waiting():
    received = []

    async def worker(http_request):
        response = web.StreamResponse()
        await response.prepare(http_request)
        splitter = FrameSplitter()
        async for piece in http_request.content.iter_any():
            for data in splitter.split(piece):
                message = decode(data, OpenStream, CancelStream)
                received.append([len(each.pixels) for each in decode(message.request, GenerateRequest).tiles])
                last = StreamOutput(stream_id=message.stream_id, output=Token(id=1, logprob=0.0, finish="stop"))
                await response.write(frame(StepOutputs(parts=(last,))))
        return response

    app = web.Application()
    app.router.add_post(CHANNEL_PATH, worker)
    sizes = [MAX_PIXEL_BYTES, 1, MAX_MESSAGE_BYTES, 2]
    largest, cancelled, too_large, small = (attempt_at(request(tile(bytes(size)))) for size in sizes)
    text = attempt_at(request())
    async with TestServer(app, host="127.0.0.1") as server, aiohttp.ClientSession() as session:
        channel = Channel(session, str(server.make_url("")))
        runs = [asyncio.create_task(channel.run(each)) for each in (largest, cancelled, too_large, small, text)]
        await asyncio.sleep(0)
        runs[1].cancel()
        await asyncio.wait(runs)
        assert not channel.is_closed
    assert received == [[], [MAX_PIXEL_BYTES], [2]]
    assert largest.is_finished and small.is_finished and text.is_finished
    assert "too large for a worker" in too_large.failure.reason
