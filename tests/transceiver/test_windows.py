"""Which blocks a window needs, and that answers made from only those are right."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from support.checkpoints import WINDOW, edited_copy, random_prompt
from support.pair import Pair
from support.reference import assert_right
from transom.services.kvcache.layout import Layout
from transom.transceiver.cache_specs import KvSpec

windows = st.none() | st.integers(1, 300)
block_sizes = st.sampled_from([4, 8, 16, 32, 64, 512])


def tokens_read(window, position):
    return [token for token in range(position + 1) if window is None or position - token < window]


@given(windows, st.integers(0, 2500), block_sizes)
@example(100, 2049, 32)
def test_live_blocks_are_the_cached_blocks_that_the_next_token_touches(window, cached, block):
    touched = {token // block for token in tokens_read(window, cached)}
    filled = {token // block for token in range(cached)}
    assert list(KvSpec(1, 1, window).live_blocks(cached, block)) == sorted(touched & filled)


@given(st.lists(st.none() | st.integers(1, 40), min_size=1, max_size=8), st.integers(1, 120), block_sizes)
def test_peak_pages_is_the_most_that_any_token_touches(layers, tokens, block):
    layout = Layout(layers, 1, 1, 1, block)
    touched = [
        sum(len({t // block for t in tokens_read(g.spec.window, position)}) * g.pages_per_block for g in layout.groups)
        for position in range(tokens)
    ]
    assert layout.peak_pages(tokens) == max(touched)


@given(st.lists(st.sampled_from([None, 8, 100]), min_size=1, max_size=70))
def test_layers_fill_their_pages_exactly(layers):
    layout = Layout(layers, 2, 16, 2, 4)
    assert len(set(layout.slots)) == len(layers)
    assert sum(group.pages_per_block for group in layout.groups) * layout.page_shape[1] == len(layers)
    assert [layout.groups[slot.group].spec.window for slot in layout.slots] == layers


@pytest.mark.parametrize("block", [4, pytest.param(16, marks=pytest.mark.wide)])
@pytest.mark.parametrize(
    "chunk", ["W+1", *(pytest.param(each, marks=pytest.mark.wide) for each in ("1", "B-1", "W-1", "W", "3W"))]
)
def test_every_prompt_length_is_right(tiny, backend, block, chunk):
    size = {"1": 1, "B-1": block - 1, "W-1": WINDOW - 1, "W": WINDOW, "W+1": WINDOW + 1, "3W": 3 * WINDOW}[chunk]
    model = tiny("gemma2")
    pair = Pair(model, backend=backend, tokens_per_block=block, max_num_tokens=size, no_block_reuse=True)
    lengths = range(1, 3 * WINDOW + block + 1)
    for length in lengths:
        prompt = random_prompt(length)
        assert_right(model, prompt, pair.answer(prompt, max_tokens=2))
        assert_right(model, prompt, pair.answer(prompt, max_tokens=2, remote=False))
    in_window = sum(len({token // block for token in tokens_read(WINDOW, n - 1)[:-1]}) for n in lengths)
    assert pair.blocks_moved == [in_window, sum(len(range(0, n - 1, block)) for n in lengths)]
    assert max(len(step.batch.tokens) for step in pair.context.steps) == size
    pair.assert_clean()


@pytest.mark.parametrize("name", ["gemma3", "gemma2", "mistral", "qwen2", "qwen3", "gpt-neo"])
def test_a_window_of_one_more_is_noticed(tiny, tmp_path, backend, name):
    field = "window_size" if name == "gpt-neo" else "sliding_window"
    pair = Pair(edited_copy(tiny(name), tmp_path / "wider", **{field: WINDOW + 1}), backend=backend)
    within = random_prompt(WINDOW)
    assert_right(tiny(name), within, pair.answer(within, max_tokens=1))
    for length in (WINDOW + 1, 3 * WINDOW):
        prompt = random_prompt(length)
        with pytest.raises(AssertionError, match=r"wrong tokens|log-probabilities are off"):
            assert_right(tiny(name), prompt, pair.answer(prompt, max_tokens=1))


@pytest.mark.parametrize("side", ["context", "generation"])
def test_either_worker_can_turn_the_trimming_off(tiny, side):
    pair = Pair(tiny("gemma3"), max_num_tokens=7, **{side: {"transfer_all_blocks": True}})
    prompt = random_prompt(41)
    assert_right(tiny("gemma3"), prompt, pair.answer(prompt))
    assert pair.blocks_moved == [10, 10]
    assert pair.generation.engine.stats.transfers.bytes_outside_windows == 0
    pair.assert_clean()
