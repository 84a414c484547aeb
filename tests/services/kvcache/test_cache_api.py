"""The public face of the cache manager, and `transom plan`."""

import json
import re
from array import array
from pathlib import Path

import numpy as np
import pytest

from support.audit import audit
from support.servers import run_transom
from transom.kvcache import CacheManager, Keys, Layout, Tier
from transom.services.engine.scheduler import Limits, Scheduler, Sequence
from transom.services.kvcache.directory import Directory

GEMMA_27B = {"model_type": "gemma3_text", "num_hidden_layers": 62, "sliding_window": 1024, "torch_dtype": "bfloat16"}
GEMMA_27B |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "hidden_size": 5376}


def keys(tokens, **more):
    return Keys(array("i", tokens), 4, **more)


def serve(cache, some_keys):
    lease = cache.open(some_keys)
    reused = lease.written
    cache.advance(lease, cache.grow(lease, len(some_keys.tokens)))
    cache.release(lease)
    return reused


def test_the_documented_example_runs(capsys):
    page = (Path(__file__).parents[3] / "docs/cache-api.md").read_text()
    code, output = re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", page, re.DOTALL).groups()
    exec(code, {})
    assert capsys.readouterr().out == output


@pytest.mark.parametrize(
    "tokens",
    [np.arange(8), np.arange(8, dtype=np.int32)[::2], np.zeros((2, 4), np.int32), np.zeros(4, ">i4"), b"abcd", [1]],
    ids=range(6),
)
def test_tokens_of_the_wrong_type_or_stride_are_refused(tokens):
    with pytest.raises(TypeError):
        Keys(tokens, 4)


def test_a_negative_id_is_refused_however_it_arrives():
    with pytest.raises(ValueError, match="-5 is negative"):
        keys([1, -5])
    with pytest.raises(ValueError, match="negative"):
        keys([1]).append(-1)
    (grown := keys([1, 2, 3])).tokens.append(-1)
    with pytest.raises(ValueError, match="negative"):
        grown.whole(0, 1)
    assert Keys(np.arange(9, dtype=np.int32), 4).up_to(9) == keys(range(9)).up_to(9)


def test_a_digest_stands_in_for_a_token():
    cache, cat, dog = CacheManager(Layout([None], 1, 1, 1, 4), 99), b"c" * 32, b"d" * 32
    cases = [{6: cat}, {6: cat}, {6: dog}, {}, {7: cat}]
    assert [serve(cache, keys([0] * 13, digests=digests)) for digests in cases] == [0, 12, 6, 6, 7]
    assert keys([0] * 13, digests={}).up_to(13) == keys([0] * 13).up_to(13)
    with pytest.raises(ValueError, match="text only"):
        keys([0]).append(cat)
    with pytest.raises(ValueError, match="32 bytes"):
        keys([0], digests={0: b"short"})


def test_misuse_raises_and_closing_with_open_sequences_is_safe():
    with CacheManager(Layout([6, None], 1, 1, 1, 4), 9) as cache:
        lease = cache.open(keys(range(14)))
        with pytest.raises(ValueError, match="no room"):
            cache.advance(lease, 1)
        cache.advance(lease, cache.grow(lease, 9))
    cache.release(lease)
    cache.close()
    for call in (lambda: cache.open(keys([1])), lambda: cache.grow(lease, 10), lambda: cache.advance(lease, 9)):
        with pytest.raises(ValueError, match=r"closed|released"):
            call()
    audit(cache, [])


def test_a_reader_that_falls_behind_the_buffer_needs_a_snapshot():
    directory = Directory(groups=1, buffered_events=3)
    for key in b"abcde":
        directory.add(0, bytes([key]), Tier.HOST)
    assert [event.key for event in directory.events_from(2)] == [b"c", b"d", b"e"]
    assert directory.events_from(5) == []
    assert directory.events_from(1) is directory.events_from(6) is None
    assert len(directory.snapshot()) == 5


def prefilled_at_once(layout, pages, lengths):
    """How many of the prompts the real scheduler and manager bring to their ends together."""
    scheduler = Scheduler(CacheManager(layout, pages, scratch=True), Limits(8192, 256, 1, 1))
    ended = 0
    for token, length in enumerate(lengths):
        scheduler.add(Sequence(Keys(array("i", [token]) * length, 32)))
    while True:
        scheduler.admit(0)
        if not (chunks := scheduler.schedule()) or scheduler.preemptions:
            return ended
        for sequence, _, end in chunks:
            scheduler.advance(sequence, end)
            if end == len(sequence.tokens):
                scheduler.running.remove(sequence)  # it keeps its blocks
                ended += 1


def test_the_manager_admits_what_plan_promises_for_gemma_27b(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GEMMA_27B))
    plan = json.loads(run_transom("plan", tmp_path, "--kv-cache-size=2GiB", "--json").stdout)
    assert [(group["window"], group["layers"]) for group in plan["groups"]] == [("1024", 52), ("full", 10)]
    assert plan["max_prompt_tokens"] == 20_703
    layout = Layout([1024] * 52 + [None] * 10, 16, 128, 2, 32)
    pages = (2 << 30) // layout.page_bytes
    assert [prefilled_at_once(layout, pages, [length]) for length in (20_704, 20_705)] == [1, 0]
    assert plan["lengths"][0] | {"transfer_bytes": 0} == {
        "tokens": 512,
        "concurrent_requests": 8,
        "transfer_bytes": 0,
        "transfer_bytes_all_blocks": 512 * 62 * 8192,
    }
    for row in plan["lengths"]:
        assert prefilled_at_once(layout, pages, [row["tokens"]] * 9) == row["concurrent_requests"]


def test_plan_prints_a_table_and_refuses_what_a_worker_would(tiny):
    table = run_transom("plan", tiny("gemma3"), "--tokens-per-block=4", "--length=101").stdout
    assert re.search(r"101 .* 124 KiB .* 300 KiB .* 2\.4x", table) and "longest prompt has 255 tokens" in table
    assert "raise --kv-cache-size" in run_transom("plan", tiny("gemma3"), "--kv-cache-size=1").stderr
