"""What the router counts on a generation worker to refuse or to end by itself."""

from types import SimpleNamespace

import httpx
import pytest

from support.checkpoints import POSITIONS, VOCAB
from support.pair import Pair
from transom.proto.codec import decode, encode
from transom.proto.generate import Failure, FrameSplitter, GenerateRequest, Sampling, Token
from transom.proto.tokens import token_buffer
from transom.services.generation import api
from transom.services.generation.opening import Opening


def request_with(prompt, max_tokens=1):
    return encode(
        GenerateRequest(prompt=token_buffer(prompt).tobytes(), max_tokens=max_tokens, sampling=Sampling(seed=0))
    )


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"\xc1", "not valid msgpack"),
        (request_with([]), "the prompt is empty"),
        (request_with([VOCAB]), "outside the vocabulary"),
        (request_with([1], POSITIONS), "exceed this worker's limit"),
    ],
    ids=range(4),
)
def test_a_worker_checks_requests_for_itself(service, body, cause):
    response = httpx.post(f"{service.worker_url('generation')}/generate", content=body)
    assert response.status_code == 400
    assert cause in decode(response.content, Failure).reason


async def test_a_reader_that_falls_too_far_behind_is_dropped(tiny, monkeypatch):
    monkeypatch.setattr(api, "MOST_UNREAD_OUTPUTS", 5)
    pair = Pair(tiny("gemma3"))
    request = GenerateRequest(prompt=bytes(4), max_tokens=99, sampling=Sampling(seed=0))
    frames = api.frames(pair.generator, SimpleNamespace(notify=pair.run), Opening(request))
    [all_in_one_write] = [data async for data in frames]
    *tokens, last = [decode(data, Token, Failure) for data in FrameSplitter().split(all_in_one_write)]
    assert len(tokens) == 5 and "too slowly" in last.reason
    pair.assert_clean()
