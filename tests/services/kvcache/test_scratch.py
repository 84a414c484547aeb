"""Scratch for out-of-window blocks, through both real roles."""

import pytest

from support.checkpoints import random_prompt
from support.pair import Pair
from support.reference import assert_right
from transom import TransomError


@pytest.mark.parametrize(
    "name", ["gemma3", *(pytest.param(name, marks=pytest.mark.wide) for name in ("gemma2", "mistral", "gpt-neo"))]
)
def test_scratch_lets_a_tight_pool_take_larger_steps(tiny, backend, name):
    prompt = random_prompt(200)
    steps = {}
    layout = Pair(tiny(name)).context.engine.layout
    for mode in ("auto", "off"):
        size = layout.prefill_pages(200, 200, has_scratch=True) * layout.page_bytes
        pair = Pair(tiny(name), backend=backend, kv_cache_size=size, swa_scratch_reuse=mode, max_num_tokens=2048)
        assert_right(tiny(name), prompt, pair.answer(prompt, max_tokens=2))
        assert_right(tiny(name), prompt[::-1], pair.answer(prompt[::-1], max_tokens=2, remote=False))
        steps[mode] = len(pair.context.steps)
        assert bool(pair.context.engine.cache.scratch_blocks) == (mode == "auto")
        pair.assert_clean()
    assert steps["auto"] == 1 < steps["off"]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [("llama", {}, "no layer has a window"), ("gemma2", {"transfer_all_blocks": True}, "--transfer-all-blocks")],
)
def test_scratch_that_cannot_work_is_an_error_only_if_it_was_asked_for(tiny, caplog, name, options, cause):
    with pytest.raises(TransomError, match=f"on cannot work, since {cause}"):
        Pair(tiny(name), swa_scratch_reuse="on", **options)
    with caplog.at_level("INFO"):
        Pair(tiny(name), **options)
    assert f"scratch reuse is off, since {cause}" in caplog.text
