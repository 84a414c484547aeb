"""Images through a real router, in every API, to a worker that shows what it was sent."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.images import data_url, file_of, media_server, said, url_part
from support.scripted import scripted_service
from support.servers import Process
from support.vision_checkpoints import VisionReference, picture
from support.waiting import eventually
from transom.proto.capabilities import Capability
from transom.proto.tokens import token_buffer
from transom.services.router.api.preprocessors.image_memory import MAX_WAITING_BYTES, ImageMemory
from transom.services.router.errors import ApiError

PICTURE = picture(1)
URL = data_url(PICTURE)
BASE64 = {"type": "base64", "media_type": "image/jpeg", "data": URL.partition(",")[2]}
QUESTION = {"type": "text", "text": "What?"}
WITH_TOWER = (Capability.GENERATE, Capability.IMAGES)
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


@pytest.fixture(scope="module")
def router(tiny_vision):
    options = ["--allowed-media-domains=127.0.0.1", "--max-image-memory=1"]
    with scripted_service(str(tiny_vision("smolvlm")), *options, capabilities=WITH_TOWER) as service:
        service.worker.script = "A cat"
        yield service


@pytest.fixture(scope="module")
def expected(tiny_vision):
    return VisionReference(tiny_vision("smolvlm")).prompt([PICTURE, "What?"])


@pytest.fixture(scope="module")
def media():
    with media_server() as server:
        server.pages["/cat"] = (200, {}, [file_of(PICTURE)])
        yield server


def bodies(url):
    image = {"type": "input_image", "image_url": url, "detail": "auto"}
    source = BASE64 if url == URL else {"type": "url", "url": url}
    blocks = [{"role": "user", "content": [{"type": "image", "source": source}, QUESTION]}]
    return {
        CHAT: {"messages": [said(url_part(url), "What?")]},
        RESPONSES: {"input": [{"role": "user", "content": [image, QUESTION]}]},
        MESSAGES: {"messages": blocks, "max_tokens": 9},
    }


def sent(router, path, **body):
    response = router.post(path, **body)
    assert response.status_code == 200, response.text
    request = router.worker.requests[-1]
    return token_buffer(request.prompt).tolist(), request.tiles


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_every_api_sends_the_processors_tokens_and_tiles(router, media, expected, path):
    for url in (URL, f"{media.url}/cat"):
        assert sent(router, path, **bodies(url)[path]) == expected
    assert "Authorization" not in media.requests[-1][1]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_every_api_names_the_image_that_it_refuses(router, media, path):
    for url, cause in [(data_url(b"%PDF"), "is not a JPEG"), (f"{media.other_url}/cat", "is at 'localhost'")]:
        response = router.post(path, **bodies(url)[path])
        assert response.status_code == 400 and f"image 1 of 1 {cause}" in response.json()["error"]["message"]


def test_images_are_counted_as_their_tokens(router, expected):
    tokens, _ = expected
    assert router.post("/tokenize", **bodies(URL)[CHAT]).json()["tokens"] == tokens
    counted = router.post(f"{MESSAGES}/count_tokens", messages=bodies(URL)[MESSAGES]["messages"])
    assert counted.json() == {"input_tokens": len(tokens)}
    assert router.post(CHAT, **bodies(URL)[CHAT]).json()["usage"]["prompt_tokens"] == len(tokens)
    context = router.post("/tokenize", prompt="").json()["max_model_len"]
    too_many = [PICTURE] * (1 + context // sum(tile.tokens for tile in expected[1]))
    assert router.post(CHAT, messages=[said(*too_many)]).json()["error"]["code"] == "context_length_exceeded"


def test_a_tools_result_has_its_image_in_every_api(router):
    call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    result = said(PICTURE, role="tool") | {"tool_call_id": "1"}
    as_chat = sent(router, CHAT, messages=[said("Look"), {"role": "assistant", "tool_calls": [call]}, result])
    assert len(as_chat[1]) == 5

    output = {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "image_url": URL}]}
    items = [said("Look"), {"type": "function_call", "call_id": "1", **call["function"]}, output]
    assert sent(router, RESPONSES, input=items) == as_chat

    use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    block = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": BASE64}]}
    assert (
        sent(router, MESSAGES, messages=[said("Look"), said(use, role="assistant"), said(block)], max_tokens=9)
        == as_chat
    )


def test_every_choice_gets_the_tiles(router, expected):
    router.worker.requests.clear()
    sent(router, CHAT, n=3, **bodies(URL)[CHAT])
    assert [request.tiles for request in router.worker.requests] == [expected[1]] * 3


def test_images_wait_for_memory_and_text_passes_them(router):
    worker = router.worker
    worker.requests.clear()
    worker.may_answer.clear()
    with ThreadPoolExecutor() as threads:
        try:
            replies = [threads.submit(router.post, CHAT, **bodies(URL)[CHAT])]
            eventually(lambda: worker.requests, "the first image is at the worker")
            replies += [threads.submit(router.post, CHAT, **bodies(URL)[CHAT]) for _ in range(4)]
            time.sleep(0.3)  # in which they would reach the worker, if nothing held them
            replies.append(threads.submit(router.post, CHAT, messages=[said("Hi")], user="x" * 600_000))
            eventually(lambda: len(worker.requests) > 1, "the text is at the worker")
            assert [bool(request.tiles) for request in worker.requests] == [True, False]
        finally:
            worker.may_answer.set()
        assert [reply.result().status_code for reply in replies] == [200] * 6


def test_the_files_that_wait_are_bounded():
    memory = ImageMemory(1)
    for _ in range(2):
        with memory.holding_files() as hold, memory.holding_files() as hold_another:
            hold(MAX_WAITING_BYTES)
            with pytest.raises(ApiError) as refusal:
                hold_another(1)
        assert refusal.value.status == 503


@pytest.mark.wide
def test_a_body_has_room_for_a_large_photo(router):
    photo = file_of(picture(2, 4000, 3000), "JPEG", quality=96)
    assert len(data_url(photo)) > 16 << 20
    assert len(sent(router, CHAT, messages=[said(photo)])[1]) == 5


def test_the_parts_are_in_the_openapi_document(router):
    schemas = router.http.get("/openapi.json").json()["components"]["schemas"]
    assert {"ChatImagePart", "ImagePart", "ImageBlock"} <= schemas.keys()


def test_a_fleet_without_the_tower_serves_text_and_refuses_images(tiny_vision):
    with scripted_service(str(tiny_vision("gemma3"))) as service:
        service.worker.script = "Hello"
        response = service.post(CHAT, **bodies(URL)[CHAT])
        assert response.status_code == 400 and "the vision tower of this gemma3 model" in response.text
        assert not service.worker.requests
        assert service.post(CHAT, messages=[said("Hi")]).status_code == 200


@pytest.mark.wide
def test_every_api_server_takes_images_and_logs_no_url(tiny_vision, media, expected, monkeypatch, capsys):
    # A forked router may not have children.
    monkeypatch.setattr("support.scripted.Forked", Process)
    options = ["--api-server-count=2", "--allowed-media-domains=127.0.0.1"]
    with scripted_service(str(tiny_vision("smolvlm")), *options, capabilities=WITH_TOWER) as service:
        service.worker.script = "A cat"
        service.http.headers["Connection"] = "close"
        for _ in range(6):
            assert sent(service, CHAT, **bodies(f"{media.url}/cat?key=hush")[CHAT]) == expected
        assert service.post(CHAT, **bodies(f"{media.url}/absent?key=hush")[CHAT]).status_code == 400
    log = capsys.readouterr().out
    assert "listening at" in log and "hush" not in log
