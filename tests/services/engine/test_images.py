"""Images on workers, against Hugging Face: the vision tower, its cache, the keys of KV, and what is refused."""

import shutil
from functools import cache

import pytest
from safetensors.torch import load_file, save_file

from support.drafts import ScriptedDrafter, speculating
from support.pair import Pair
from support.vision_checkpoints import TOKENS_PER_TILE, VisionReference, picture
from transom.proto.capabilities import Capability
from transom.proto.transfer import RequestInfo
from transom.services.engine.options import WorkerOptions
from transom.services.engine.startup.images import trial_step
from transom.services.engine.startup.sizing import weight_bytes
from transom.services.generation.validation import RejectedError
from transom.services.models.config import read_spec

ONE = ["What is ", picture(0), " this?"]
OTHER = ["What is ", picture(1), " this?"]
TWO = [picture(0), "and", picture(2, width=20, height=50), "differ how?"]


@pytest.fixture(scope="module")
def reference_of(tiny_vision):
    return cache(lambda name: VisionReference(tiny_vision(name)))


@pytest.fixture(params=["gemma3", pytest.param("smolvlm", marks=pytest.mark.wide)])
def reference(request, reference_of):
    return reference_of(request.param)


@pytest.fixture
def gemma(reference_of):
    return reference_of("gemma3")


def submit(pair, reference, parts, **fields):
    tokens, tiles = reference.prompt(parts)
    return pair.submit(tokens, tiles=tiles, **fields)


def ask(pair, reference, parts, **fields):
    client = submit(pair, reference, parts, **fields)
    pair.run()
    return client


def encoded_tiles(side):
    return side.runner.tile_encoder.encoded_tiles


def test_only_the_worker_that_prefills_runs_the_tower(reference, backend):
    pair = Pair(reference.folder, backend=backend)
    reference.assert_right(TWO, ask(pair, reference, TWO).answer)
    assert encoded_tiles(pair.context) == len(reference.prompt(TWO)[1])
    assert encoded_tiles(pair.generation) == 0

    reference.assert_right(OTHER, ask(pair, reference, OTHER, remote=False).answer)
    assert encoded_tiles(pair.generation) == len(reference.prompt(OTHER)[1])


@pytest.mark.wide
def test_the_triton_backend_takes_images(gemma):
    pair = Pair(gemma.folder, backend="triton", no_cuda_graphs=True)
    parts = [picture(0), "?"]
    gemma.assert_right(parts, ask(pair, gemma, parts, max_tokens=1).answer)


def test_a_stream_beside_an_image_sees_nothing_of_its_rejected_drafts(gemma):
    """Such a step says how far each row sees, and is built before the host knows the stream's position."""
    prompt = list(range(20, 29))
    expected = Pair(gemma.folder).answer(prompt, max_tokens=16)
    pair = Pair(gemma.folder, **speculating())
    texts = [prompt + expected.tokens, gemma.prompt(ONE)[0]]
    pair.generation.runner.drafter = ScriptedDrafter(texts, lambda position: position % 2)
    client = pair.submit(prompt, max_tokens=16, remote=False)
    pair.run(until=lambda: len(client.outputs) > 1)
    ask(pair, gemma, ONE, remote=False)
    assert any(step.tiles and step.drafting.to_verify.any() for step in pair.generation.steps)
    assert client.answer == expected


def test_the_step_that_warms_a_gpu_up_runs_the_tower(reference):
    pair = Pair(reference.folder)
    for side, kv_only in ((pair.context, True), (pair.generation, False)):
        side.runner.run(trial_step(read_spec(reference.folder).vision, side.engine.layout, kv_only))
        assert encoded_tiles(side) == 1


def test_chunks_blocks_threads_and_neighbours_change_no_bit(reference):
    expected = ask(Pair(reference.folder), reference, TWO, remote=False).answer
    reference.assert_right(TWO, expected)
    for options in ({"max_num_tokens": 1}, {"max_num_tokens": 7, "tokens_per_block": 8}, {"threads": 2}):
        pair = Pair(reference.folder, **options)
        clients = [submit(pair, reference, parts) for parts in (ONE, TWO, OTHER)]
        pair.run()
        assert clients[1].answer == expected, options


def test_pictures_under_the_same_words_get_their_own_answers_and_a_repeat_is_reused(reference):
    assert reference.prompt(ONE)[0] == reference.prompt(OTHER)[0]
    pair = Pair(reference.folder)
    first, other = ask(pair, reference, ONE), ask(pair, reference, OTHER)
    reference.assert_right(OTHER, other.answer)
    assert other.answer != first.answer
    assert other.outputs[0].reused_tokens <= reference.prompt(ONE)[1][0].start

    repeat = ask(pair, reference, ONE)
    assert repeat.answer == first.answer
    assert repeat.outputs[0].reused_tokens == len(repeat.prompt) - 1


def test_the_same_picture_after_other_words_is_not_encoded_again(reference):
    pair = Pair(reference.folder)
    ask(pair, reference, ONE)
    before = encoded_tiles(pair.context)
    reworded = ["Look: ", *ONE[1:]]
    reference.assert_right(reworded, ask(pair, reference, reworded).answer)
    assert encoded_tiles(pair.context) == before


def test_the_cache_of_tiles_drops_the_least_recently_used(gemma):
    tile_bytes = TOKENS_PER_TILE * read_spec(gemma.folder).decoder.hidden_size * 4
    pair = Pair(gemma.folder, image_cache_size=2 * tile_bytes, no_block_reuse=True)
    counts = []
    for seed in (0, 1, 0, 2, 0, 1):
        ask(pair, gemma, [picture(seed), "?"], max_tokens=1)
        counts.append(encoded_tiles(pair.context))
    assert counts == [1, 2, 2, 3, 3, 4]


def test_typed_placeholders_share_no_kv_with_a_picture(reference):
    pair = Pair(reference.folder)
    tokens, _ = reference.prompt(ONE)
    pair.answer(tokens)
    reference.assert_right(ONE, ask(pair, reference, ONE).answer)


def test_a_preempted_sequence_computes_its_picture_again(reference):
    roomy = Pair(reference.folder)
    expected = [ask(roomy, reference, parts, max_tokens=40).answer for parts in (ONE, OTHER)]
    layout = roomy.generation.engine.layout
    pages = layout.peak_pages(len(reference.prompt(ONE)[0])) * 2 + 9
    pair = Pair(reference.folder, generation={"kv_cache_size": pages * layout.page_bytes, "no_block_reuse": True})
    clients = [submit(pair, reference, parts, max_tokens=40) for parts in (ONE, OTHER)]
    pair.run()
    assert pair.generation.engine.scheduler.preemptions and encoded_tiles(pair.generation)
    assert [client.answer for client in clients] == expected


def test_a_context_worker_without_the_tower_is_passed_over(gemma):
    pair = Pair(gemma.folder, context={"language_model_only": True})
    assert not pair.context.engine.info.can(Capability.IMAGES)
    gemma.assert_right(ONE, ask(pair, gemma, ONE).answer)
    assert not pair.context.steps


def test_a_context_worker_refuses_pixels_that_do_not_match_their_digest(gemma):
    def swap_pixels(item):
        if not isinstance(item, RequestInfo):
            return item
        swapped = item.tiles[0].model_copy(update={"pixels": gemma.prompt(OTHER)[1][0].pixels})
        return item.model_copy(update={"tiles": (swapped,)})

    pair = Pair(gemma.folder)
    pair.tamper = swap_pixels
    gemma.assert_right(ONE, ask(pair, gemma, ONE).answer)
    assert not pair.context.steps


def test_tiles_that_do_not_fit_the_model_or_the_prompt_are_rejected(gemma):
    pair = Pair(gemma.folder)
    tokens, (first, second) = gemma.prompt(TWO)
    faults = {
        "out of order": (tokens, [second, first]),
        "overlap": (tokens, [first, first]),
        "bytes of pixels": (tokens, [first.model_copy(update={"pixels": first.pixels[1:]})]),
        "placeholders": (tokens, [first.model_copy(update={"start": first.start + 1})]),
        "does not stand for": (tokens, [first.model_copy(update={"tokens": 1})]),
        "digest is wrong": (tokens, [first.model_copy(update={"digest": second.digest})]),
        "must end in text": (tokens[: first.end], [first]),
    }
    for message, (prompt, tiles) in faults.items():
        with pytest.raises(RejectedError, match=message):
            pair.submit(prompt, tiles=tuple(tiles))


def test_a_tile_is_served_wherever_the_pool_has_room_for_it_and_rejected_beyond(gemma):
    layout = Pair(gemma.folder).generation.engine.layout
    pair = Pair(gemma.folder, kv_cache_size=layout.peak_pages(60) * layout.page_bytes)
    last_tile_end = pair.generation.engine.config.images.last_tile_end
    length = last_tile_end - gemma.prompt([picture(0)])[1][0].end
    fitting = ["x" * length, picture(0)]
    gemma.assert_right(fitting, ask(pair, gemma, fitting, max_tokens=1).answer)
    with pytest.raises(RejectedError, match="--kv-cache-size has no room"):
        submit(pair, gemma, ["x" * (length + 1), picture(0)], max_tokens=1)


def test_a_checkpoint_without_its_tower_still_serves_text(gemma, tmp_path, caplog):
    folder = shutil.copytree(gemma.folder, tmp_path / "model")
    tensors = load_file(gemma.folder / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "vision" not in name}, folder / "model.safetensors")
    pair = Pair(folder)
    assert "will take no images" in caplog.text
    assert pair.answer([1, 2, 3]) == Pair(gemma.folder).answer([1, 2, 3])
    with pytest.raises(RejectedError, match="no vision tower"):
        submit(pair, gemma, ONE)


def test_gemmas_tower_is_read_under_its_published_names(gemma, tmp_path):
    folder = shutil.copytree(gemma.folder, tmp_path / "model")
    tensors = load_file(gemma.folder / "model.safetensors")
    published = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in tensors.items()}
    assert "vision_tower.vision_model.post_layernorm.weight" in published
    save_file(published, folder / "model.safetensors")
    gemma.assert_right(ONE, ask(Pair(folder), gemma, ONE).answer)


def test_the_planned_size_of_the_weights_counts_the_tower(reference):
    spec = read_spec(reference.folder)
    planned = weight_bytes(spec, WorkerOptions()) - weight_bytes(spec, WorkerOptions(language_model_only=True))
    tensors = load_file(reference.folder / "model.safetensors")
    of_tower = [each for name, each in tensors.items() if any(map(name.count, ("vision", "connector", "projector")))]
    assert planned == sum(each.nbytes for each in of_tower if each.dim() > 1)
