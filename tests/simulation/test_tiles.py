"""Prompts with images. The simulated device fails any step that cuts an indivisible tile, or has too many tiles."""

import pytest

from simulation.clients import check_answer
from simulation.models import FULL, PLACEHOLDER, RECURRENT, Vision, layout_of, tile_at, window
from simulation.scenes import ask, checked_world, have_ended, seconds_until

WINDOWED = layout_of(*[window(6)] * 4, FULL, FULL)
TILE = 21


def image_world(layout=WINDOWED, is_indivisible=True, **options):
    return checked_world(layout, vision=Vision(is_indivisible, TILE), **options)


def ask_about(world, pictures, question=(1, 2), **fields):
    prompt, tiles = [5, 6, 7], []
    for picture in pictures:
        tiles.append(tile_at(len(prompt), picture, world.shape.vision))
        prompt += [PLACEHOLDER] * TILE + [8]
    return ask(world, [*prompt, *question], tiles=tuple(tiles), **fields)


def cost_of(world, *arguments, **fields):
    """How many tokens all workers prefill for an answer."""
    stats = [worker.engine.stats for worker in world.workers.values()]
    before = sum(each.prefilled_tokens for each in stats)
    client = ask_about(world, *arguments, **fields)
    seconds_until(world, have_ended([client]), limit=60)
    check_answer(client)
    return sum(each.prefilled_tokens for each in stats) - before


@pytest.mark.parametrize("layout", [WINDOWED, RECURRENT], ids=["windowed", "recurrent"])
@pytest.mark.parametrize("is_indivisible", [False, True], ids=["causal", "bidirectional"])
@pytest.mark.parametrize("contexts", [0, 1], ids=["local", "remote"])
def test_a_repeat_is_reused_up_to_its_last_token_and_another_picture_is_not(layout, is_indivisible, contexts):
    world = image_world(layout, is_indivisible, contexts=contexts)
    for picture in range(4):
        # The tile and the prompt's end share a block for some of these lengths.
        question = [9] * picture
        pictures = [picture, 9]
        length = 3 + 2 * (TILE + 1) + len(question)
        assert cost_of(world, pictures, question, max_tokens=3) >= length - 3
        assert cost_of(world, pictures, question, max_tokens=3) == 1


@pytest.mark.parametrize("is_indivisible", [False, True], ids=["causal", "bidirectional"])
def test_another_question_about_a_picture_reuses_all_of_it(is_indivisible):
    world = image_world(is_indivisible=is_indivisible)
    cost_of(world, [1, 2], question=[1, 2, 3])
    # The second tile ends in the middle of a block.
    assert cost_of(world, [1, 2], question=[4, 5, 6]) == 3


def test_a_prefix_that_has_lost_its_end_is_reused_only_up_to_the_start_of_a_tile():
    world = image_world(layout_of(FULL))
    cost_of(world, [1, 2])
    tree = next(iter(world.workers.values())).engine.cache.tree
    while len(tree.nodes) > 9:
        tree.evict_one()
    assert 3 + TILE + 1 < 4 * len(tree.nodes) < 3 + 2 * TILE
    assert cost_of(world, [1, 2]) <= TILE + 3 + 1


@pytest.mark.parametrize("contexts", [0, 1], ids=["local", "remote"])
@pytest.mark.parametrize("tokens_per_step", [8, 24, 64])
@pytest.mark.parametrize("is_scored", [False, True], ids=["plain", "scored"])
def test_a_tile_gets_its_turn_among_streams_and_endless_urgent_prompts(contexts, tokens_per_step, is_scored):
    def keep_asking(_=None):
        ask(world, 12, max_tokens=3, on_end=keep_asking, priority=-1)

    world = image_world(contexts=contexts, tokens_per_step=tokens_per_step, sequences=8, pages=999)
    for _ in range(3):
        ask(world, 2, max_tokens=1000)
        keep_asking()
    world.clock.run(0.2)
    client = ask_about(world, [1, 2], score_prompt=is_scored)
    seconds_until(world, have_ended([client]), limit=2)
    check_answer(client)


@pytest.mark.parametrize("scratch", [False, True], ids=["without-scratch", "with-scratch"])
def test_a_pool_that_just_fits_a_tile_serves_several_images(scratch):
    pages = WINDOWED.prefill_pages(3 + 2 * TILE + 1, TILE, has_scratch=False)
    world = image_world(pages=pages, cache_options={"scratch": scratch})
    clients = [ask(world, 9, max_tokens=30), *(ask_about(world, [index, 9], max_tokens=9) for index in range(3))]
    seconds_until(world, have_ended(clients), limit=60)
    for client in clients:
        check_answer(client)
    assert bool(next(iter(world.workers.values())).engine.cache.scratch_blocks) == scratch


def test_a_step_takes_only_a_few_tiles():
    world = image_world(is_indivisible=False, tokens_per_step=999, tiles_per_step=2)
    chunks = []
    world.before_step = lambda member, step: chunks.extend(step.chunks)
    cost_of(world, range(5))
    assert [len(chunk.sequence.tiles_in(chunk.start, chunk.end)) for chunk in chunks] == [2, 2, 1]
