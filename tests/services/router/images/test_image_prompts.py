"""A chat's tokens and tiles are Hugging Face's, and stay right under odd texts, truncation and limits."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import transformers as hf

from support.images import data_url, file_of, png_header, router_model, said
from support.preprocessing import preprocess, prompt_text
from support.vision_checkpoints import TOKENS_PER_TILE, picture
from transom import TransomError
from transom.services.models.loading.checkpoint import find_checkpoint
from transom.services.router.errors import ApiError, LimitError
from transom.services.router.images import tiling

FIRST, SECOND = picture(1), picture(2, 20, 70)
FAMILIES = ["gemma3", "smolvlm"]
# As SmolVLM's and Gemma 3's do, these treat the first part and the ends of each text in their own ways.
PARTS_ONLY = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text | trim }}{% endfor %};{% endfor %}"
)
STRINGS_ONLY = "{% for m in messages %}{{ m.role + ': ' + m.content }};{% endfor %}"
CHATS = {
    "image-first": [said(FIRST, "What is it?")],
    "only-an-image": [said(FIRST)],
    "interleaved": [said("Compare\n", "these ", FIRST, " and\n", SECOND, FIRST)],
    "turns": [said("Be brief", role="system"), said(FIRST, "A?"), said("B", role="assistant"), said("C?", SECOND)],
}

processor_of = cache(hf.AutoProcessor.from_pretrained)


def prompt_of(model, *messages, **fields):
    return preprocess(model, messages=messages, **fields).jobs[0].prompt


def assert_as_hugging_face(folder, messages, model=None, **settings):
    model = model or router_model(folder)
    prompt = prompt_of(model, *messages)
    expected = processor_of(folder).apply_chat_template(
        json.loads(json.dumps(messages)),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="np",
        processor_kwargs=settings,
    )
    vision = model.images.vision
    assert prompt.tokens.tolist() == expected.input_ids[0].tolist()
    covered = [place for tile in prompt.tiles for place in range(tile.start, tile.end)]
    assert covered == np.flatnonzero(expected.input_ids[0] == vision.placeholder_token).tolist()
    pixels = np.stack([np.frombuffer(tile.pixels, np.uint8).reshape(3, -1) for tile in prompt.tiles])
    scales = processor_of(folder).image_processor
    normalized = (pixels * scales.rescale_factor - np.c_[list(scales.image_mean)]) / np.c_[list(scales.image_std)]
    np.testing.assert_allclose(normalized.ravel(), expected.pixel_values.ravel(), atol=1e-5)
    return prompt


@pytest.mark.parametrize("chat", CHATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_pixels_are_those_of_the_processor(tiny_vision, family, chat):
    assert_as_hugging_face(tiny_vision(family), CHATS[chat])


@pytest.mark.wide
@pytest.mark.parametrize("size", [(640, 480), (33, 900), (1, 1)], ids=str)
def test_the_published_smolvlm_too(size):
    folder = find_checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct", None).folder
    assert_as_hugging_face(folder, [said(picture(3, *size), "What is it?"), *CHATS["turns"][2:]])


@pytest.mark.parametrize(
    ("family", "settings", "tiles"),
    [
        ("smolvlm", {"do_image_splitting": False}, 1),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 10}, 5),
    ],
)
def test_the_processors_settings_can_be_changed(tiny_vision, family, settings, tiles):
    model = router_model(tiny_vision(family), mm_processor_kwargs=json.dumps(settings))
    assert len(assert_as_hugging_face(tiny_vision(family), [said(SECOND, "?")], model, **settings).tiles) == tiles


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ('{"do_rescale": true}', "has do_rescale"),
        ('{"size": {"a": 1}}', "does not work"),
        ('{"do_image_splitting": "false"}', "do_image_splitting must be true or false"),
    ],
)
def test_a_bad_setting_stops_the_start(tiny_vision, settings, cause):
    with pytest.raises(TransomError, match=cause):
        router_model(tiny_vision("smolvlm"), mm_processor_kwargs=settings)


def with_template(folder, copy, template):
    """A copy whose processor has a template that its tokenizer lacks, as older checkpoints do."""
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.jinja"))
    (copy / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    return copy


def with_files(folder, copy, **files):
    """A copy in which each of these JSON files has the given text, or these fields changed."""
    shutil.copytree(folder, copy)
    for name, content in files.items():
        file = copy / f"{name}.json"
        old = json.loads(file.read_text()) if file.exists() else {}
        file.write_text(content if isinstance(content, str) else json.dumps(old | content))
    return copy


@pytest.mark.parametrize("content", [{"chat_template": STRINGS_ONLY}, "{"], ids=["another", "broken"])
def test_gemmas_text_keeps_the_template_of_its_tokenizer(tiny_vision, tmp_path, content):
    model = router_model(with_files(tiny_vision("gemma3"), tmp_path / "model", chat_template=content))
    assert prompt_text(model, messages=[said("Hi")]) == "<s>user: Hi\nassistant:"


def test_smolvlm_prefers_the_template_of_its_processor(tiny_vision, tmp_path):
    folder = with_files(tiny_vision("smolvlm"), tmp_path / "model", chat_template={"chat_template": PARTS_ONLY})
    for limit in (0, 1):
        model = router_model(folder, limit_mm_per_prompt=json.dumps({"image": limit}))
        assert prompt_text(model, messages=[said("Hi")]) == "<s>user: Hi;"


def test_completions_do_not_need_the_processors_template(tiny_vision, tmp_path, caplog):
    folder = with_template(tiny_vision("gemma3"), tmp_path / "model", "")
    (folder / "chat_template.json").write_text("{")
    assert preprocess(router_model(folder), prompt="Hi").jobs
    assert "chat_template.json" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{", "cannot read"), ({"image_processor": {"image_std": 0}}, "image_std"), ({"image_processor": {}}, "24 x 24")],
    ids=["not-json", "no-deviation", "wrong-size"],
)
def test_a_broken_processor_is_logged_and_leaves_text_alone(tiny_vision, tmp_path, caplog, content, cause):
    model = router_model(with_files(tiny_vision("gemma3"), tmp_path / "model", processor_config=content))
    assert cause in caplog.text
    assert prompt_of(model, said("Hi")) == prompt_of(router_model(tiny_vision("gemma3")), said("Hi"))
    with pytest.raises(ApiError, match="text only"):
        prompt_of(model, said(FIRST))


@pytest.mark.parametrize(
    ("family", "model_type", "name", "settings"),
    [("gemma3", "gemma3", "Gemma3", {"do_pan_and_scan": None}), ("smolvlm", "smolvlm", "SmolVLM", {})],
    ids=FAMILIES,
)
def test_the_published_layout_gives_the_same_prompt(tiny_vision, tmp_path, family, model_type, name, settings):
    """There the image processor has a file of its own. SmolVLM 2 has its own types, whose processor is for videos."""
    folder = tiny_vision(family)
    saved = json.loads((folder / "processor_config.json").read_text())["image_processor"]
    published = with_files(
        folder,
        tmp_path / "model",
        config={"model_type": model_type, "architectures": [f"{name}ForConditionalGeneration"]},
        processor_config=json.dumps({"processor_class": f"{name}Processor"}),
        preprocessor_config=saved | settings | {"image_processor_type": f"{name}ImageProcessor"},
    )
    chat = CHATS["interleaved"]
    assert prompt_of(router_model(published), *chat) == prompt_of(router_model(folder), *chat)


def test_a_template_that_shows_only_parts_gets_parts(tiny_vision, tmp_path):
    folder = with_template(tiny_vision("smolvlm"), tmp_path / "model", PARTS_ONLY)
    for chat in CHATS.values():
        assert_as_hugging_face(folder, chat)
    assert prompt_text(router_model(folder), messages=[{"role": "user", "content": "Hi"}]) == "<s>user: Hi;"


def test_a_template_that_knows_no_images_gets_them_in_its_text(tiny_vision, tmp_path):
    model = router_model(with_template(tiny_vision("gemma3"), tmp_path / "model", STRINGS_ONLY))
    image = f"\n\n<start_of_image>{'<image_soft_token>' * TOKENS_PER_TILE}<end_of_image>\n\n"
    assert prompt_text(model, messages=[said("a", "b", FIRST, "c")]) == f"user: a\nb{image}c;"


def test_an_image_that_the_template_drops_is_refused(tiny_vision, tmp_path):
    model = router_model(with_template(tiny_vision("gemma3"), tmp_path / "model", "{{ messages[-1].content }}"))
    with pytest.raises(ApiError, match="does not show each of the images"):
        prompt_of(model, *CHATS["turns"])


def test_results_keep_their_images_when_they_are_put_in_order(tiny_vision):
    model = router_model(tiny_vision("gemma3"))
    calls = [{"id": name, "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    results = [said(SECOND, role="tool") | {"tool_call_id": "b"}, said(FIRST, role="tool") | {"tool_call_id": "a"}]
    prompt = prompt_of(model, said("Look"), {"role": "assistant", "tool_calls": calls}, *results)
    assert [tile.digest for tile in prompt.tiles] == [
        tile.digest for tile in prompt_of(model, said(FIRST, SECOND)).tiles
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_typed_placeholders_neither_take_nor_shift_an_image(tiny_vision, family):
    model = router_model(tiny_vision(family))
    marker, placeholder = model.images.marker, model.images.placeholder
    plain = prompt_of(model, said("", FIRST, "", SECOND))
    for typed in ([marker], [placeholder * TOKENS_PER_TILE], [marker[:3], marker[3:]]):
        length = len(model.tokenizer.encode("".join(typed), add_special_tokens=False))
        prompt = prompt_of(model, said(*typed, FIRST, *typed, SECOND, *typed))
        of_first = len(prompt_of(model, said(FIRST)).tiles)
        shifts = [length * (1 if number < of_first else 2) for number in range(len(plain.tiles))]
        assert [(tile.start, tile.digest) for tile in prompt.tiles] == [
            (tile.start + shift, tile.digest) for tile, shift in zip(plain.tiles, shifts, strict=True)
        ]
        assert not prompt_of(model, said(*typed)).tiles


def test_truncation_never_cuts_a_tile(tiny_vision):
    model = router_model(tiny_vision("smolvlm"))
    whole = prompt_of(model, said(SECOND), add_generation_prompt=False)
    for length in range(1, len(whole.tokens) + 2):
        prompt = prompt_of(model, said(SECOND), add_generation_prompt=False, truncate_prompt_tokens=length)
        cut = len(whole.tokens) - len(prompt.tokens)
        assert length - TOKENS_PER_TILE < len(prompt.tokens) <= length and prompt.tokens == whole.tokens[cut:]
        kept = [(tile.start - cut, tile.digest) for tile in whole.tiles if tile.end > cut]
        assert [(tile.start, tile.digest) for tile in prompt.tiles] == kept


def test_a_continued_message_may_end_in_an_image(tiny_vision):
    messages = [said("Draw"), said("Here:", FIRST, role="assistant")]
    prompt = prompt_of(router_model(tiny_vision("smolvlm")), *messages, continue_final_message=True)
    assert prompt.tiles[-1].end == len(prompt.tokens) - 1


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ([(8, 8)] * 301, r"301 images; the limit is 300 \(--limit-mm-per-prompt\)"),
        ([(8, 8), (9000, 9000)], r"image 2 of 2 has 9000 x 9000 pixels; .* \(--max-image-pixels\)"),
        ([(8000, 8000)] * 7, "448000000 pixels together"),
        ([(8, 8)] * 205, "1025 tiles of 24 x 24 pixels; the limit is 1024"),
    ],
    ids=["images", "pixels", "all-pixels", "tiles"],
)
def test_limits_are_checked_before_any_image_is_decoded(tiny_vision, images, cause):
    model = router_model(tiny_vision("smolvlm"), limit_mm_per_prompt='{"image": 300, "video": 0}')
    with pytest.raises(LimitError, match=cause):
        prompt_of(model, said(*(png_header(*size) for size in images)))


def test_the_tiles_must_fit_in_a_message(tiny_vision, monkeypatch):
    model = router_model(tiny_vision("gemma3"))
    monkeypatch.setattr(tiling, "MAX_PIXEL_BYTES", 2 * model.images.vision.tile_bytes)
    assert len(prompt_of(model, said(FIRST, SECOND)).tiles) == 2
    with pytest.raises(LimitError, match="the limit is 2"):
        prompt_of(model, said(FIRST, SECOND, FIRST))


def test_a_broken_image_is_named(tiny_vision):
    with pytest.raises(ApiError, match=r"^messages: image 2 of 3 is broken or truncated") as refusal:
        prompt_of(router_model(tiny_vision("gemma3")), said(FIRST, file_of(FIRST)[:999], SECOND))
    assert (refusal.value.status, refusal.value.code) == (400, "invalid_image")


def test_a_model_without_images_says_why(tiny, tiny_vision, tmp_path):
    bare = shutil.copytree(tiny_vision("gemma3"), tmp_path / "bare", ignore=shutil.ignore_patterns("*processor*"))
    template = tmp_path / "template.jinja"
    template.write_text(STRINGS_ONLY)
    models = {
        "family mistral, is served with text only": router_model(tiny("mistral"), chat_template=template),
        "family gemma3, .* no processor files": router_model(bare),
        "family gemma3, .* allows no images": router_model(tiny_vision("gemma3"), limit_mm_per_prompt='{"image": 0}'),
    }
    for cause, model in models.items():
        assert prompt_of(model, said("Hi")).tokens
        with pytest.raises(ApiError, match=cause):
            prompt_of(model, said({"type": "image_url", "image_url": data_url(FIRST)}))
