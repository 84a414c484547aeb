"""Pictures through a real router and real workers, against Hugging Face."""

from io import BytesIO

import pytest
from PIL import Image, ImageDraw, ImageOps
from transformers import AutoTokenizer

from support.fleet import kill, served_fleet, urls_of
from support.images import file_of, said
from support.reference import Answer
from support.servers import TINY, active_blocks, metrics, served, started_apart
from support.vision_checkpoints import VisionReference, picture
from support.waiting import eventually

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
EXIF_ORIENTATION = 0x0112
PARTS = ["What is ", picture(0), " and ", picture(1, width=20, height=50), "?"]


def chat(service, parts, max_tokens=4, ignore_eos=True, **fields):
    return service.client.chat.completions.create(
        model=service.model,
        messages=[said(*parts)],
        max_tokens=max_tokens,
        temperature=0,
        logprobs=True,
        extra_body={"return_token_ids": True, "ignore_eos": ignore_eos},
        **fields,
    )


def answer_of(reply):
    [choice] = reply.choices
    return Answer(choice.token_ids, [entry.logprob for entry in choice.logprobs.content])


def encoded_tiles(service, role):
    return metrics(service.worker_url(role))["image_tiles_total", "encoded"]


def disc(colour, mode="RGB", background="white"):
    """So wide that SmolVLM makes only five tiles of it."""
    image = Image.new(mode, (800, 200), background)
    ImageDraw.Draw(image).ellipse((320, 20, 480, 180), fill=colour)
    return image


@pytest.fixture(scope="module")
def gemma(tiny_vision):
    with started_apart(tiny_vision("gemma3"), *TINY) as service:
        yield service, VisionReference(tiny_vision("gemma3"))


def test_the_context_worker_sees_the_pictures_and_a_repeat_is_reused(gemma):
    service, reference = gemma
    first, repeat = chat(service, PARTS), chat(service, PARTS)
    reference.assert_right(PARTS, answer_of(first))
    assert answer_of(repeat) == answer_of(first)
    assert repeat.usage.prompt_tokens_details.cached_tokens == repeat.usage.prompt_tokens - 1
    assert (encoded_tiles(service, "context"), encoded_tiles(service, "generation")) == (2, 0)
    assert service.failures() == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_each_format_is_seen_upright_in_grey_and_through_its_transparency(gemma, kind):
    service, reference = gemma
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = 6
    files = [file_of(picture(3), kind, exif=exif), file_of(picture(4).convert("L"), kind)]
    if kind != "JPEG":
        files.append(file_of(disc("red", "RGBA", (0, 0, 0, 0)), kind))
    for file in files:
        upright = ImageOps.exif_transpose(Image.open(BytesIO(file))).convert("RGBA")
        on_white = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
        reference.assert_right([on_white, "?"], answer_of(chat(service, [file, "?"])))

    refusal = service.post("/v1/chat/completions", messages=[said(files[0][: len(files[0]) // 2], "?")])
    assert refusal.status_code == 400


@pytest.mark.wide
def test_two_ranks_take_pictures(tiny_vision):
    with served(tiny_vision("gemma3"), *TINY, "--tensor-parallel-size=2") as service:
        VisionReference(tiny_vision("gemma3")).assert_right(PARTS, answer_of(chat(service, PARTS)))
        assert service.failures() == 0


@pytest.mark.wide
def test_a_stream_keeps_its_pictures_when_its_worker_dies(tiny_vision):
    tokens = 1500
    with served_fleet(tiny_vision("smolvlm"), "--kv-cache-size=16MiB") as fleet:
        expected = answer_of(chat(fleet, PARTS, tokens))
        chunks = iter(chat(fleet, PARTS, tokens, stream=True))
        received = [next(chunks), next(chunks)]
        kill(fleet, eventually(lambda: next(filter(active_blocks, urls_of(fleet, "generation")), None), "one is busy"))
        received += chunks
        entries = [
            entry for chunk in received if chunk.choices[0].logprobs for entry in chunk.choices[0].logprobs.content
        ]
        assert [entry.logprob for entry in entries] == expected.logprobs
        assert metrics(fleet.url)["failovers_total",] == 1


@pytest.mark.wide
def test_smolvlm_says_of_a_picture_what_it_says_in_transformers():
    reference = VisionReference(SMOLVLM)
    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM)
    with served(SMOLVLM, "--dtype=float32") as service:
        for colour in ("red", "blue"):
            parts = [disc(colour), "What colour is the circle?"]
            reply = chat(service, parts, max_tokens=16, ignore_eos=False)
            answer = answer_of(reply)
            reference.assert_right(parts, answer)
            assert reply.choices[0].message.content == tokenizer.decode(answer.tokens, skip_special_tokens=True)
            assert colour in reply.choices[0].message.content.lower()
            assert reply.choices[0].finish_reason == "stop"

        repeat = chat(service, parts, max_tokens=16, ignore_eos=False)
        assert answer_of(repeat) == answer
        assert repeat.usage.prompt_tokens_details.cached_tokens == repeat.usage.prompt_tokens - 1
        assert encoded_tiles(service, "generation") == service.failures() == 0
