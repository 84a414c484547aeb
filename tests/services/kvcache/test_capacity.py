"""What `transom plan` promises of a cache, against what the scheduler and the cache manager really admit."""

import json
import re
from array import array

import pytest

from support.servers import run_transom
from support.sparse_caches import GLM_5, V3_2, V4_FLASH
from transom.kvcache import CacheManager, Keys, Layout
from transom.services.engine.execution.input_buffers import BUFFER_BYTES
from transom.services.engine.scheduling.limits import Limits
from transom.services.engine.scheduling.scheduler import Scheduler
from transom.services.engine.sequence import Sequence
from transom.transceiver.cache_specs import KvSpec, StateSpec
from transom.transceiver.sharding import Sharding

GEMMA_27B = {"model_type": "gemma3_text", "num_hidden_layers": 62, "sliding_window": 1024, "torch_dtype": "bfloat16"}
GEMMA_27B |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "hidden_size": 5376}


def prefilled_at_once(layout, pages, lengths):
    """How many of the prompts the real scheduler and manager bring to their ends together."""
    scheduler = Scheduler(CacheManager(layout, pages, scratch=True), Limits(8192, 256, 1, 1))
    ended = 0
    for token, length in enumerate(lengths):
        scheduler.add(Sequence(Keys(array("i", [token]) * length, 32)))
    while True:
        scheduler.admit(0)
        chunks = scheduler.schedule().chunks
        if not chunks or scheduler.preemptions:
            return ended
        for sequence, _, end, *_ in chunks:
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
        "cache_bytes": 512 * 62 * 8192,
        "unused_bytes": 0,
        "transfer_bytes": 0,
        "transfer_bytes_all_blocks": 512 * 62 * 8192,
        "pairs": [{"context_rank": 0, "generation_rank": 0, "bytes": 512 * 62 * 8192}],
    }
    for row in plan["lengths"]:
        assert prefilled_at_once(layout, pages, [row["tokens"]] * 9) == row["concurrent_requests"]


def test_plan_prints_a_table_and_refuses_what_a_worker_would(tiny):
    table = run_transom("plan", tiny("gemma3"), "--tokens-per-block=4", "--length=101").stdout
    assert re.search(r"101 .* 124 KiB .* 300 KiB .* 2\.4x", table) and "longest prompt has 255 tokens" in table
    assert "raise --kv-cache-size" in run_transom("plan", tiny("gemma3"), "--kv-cache-size=1").stderr


def test_the_manager_admits_as_many_recurrent_requests_as_plan_counts():
    layout = Layout.for_sharding([StateSpec(16, 4, 128, 128, 3)] * 45 + [KvSpec(2, 256)] * 15, Sharding(1, 32), 2)
    pages = (2 << 30) // layout.page_bytes
    for length, requests in ((512, 10), (8192, 4)):
        assert prefilled_at_once(layout, pages, [length] * 12) == pages // layout.peak_pages(length) == requests


def test_the_manager_admits_as_many_requests_of_v4_as_plan_counts():
    layout = Layout.for_sharding(V4_FLASH, Sharding(1, 32), 2)
    pages = (512 << 20) // layout.page_bytes
    # At this length its windows and buffers span nearly as many blocks as they ever do.
    assert prefilled_at_once(layout, pages, [8190] * 7) == pages // layout.peak_pages(8190) == 5


@pytest.mark.parametrize("kv_element", [None, "fp8"])
@pytest.mark.parametrize("caches", [V3_2, GLM_5, V4_FLASH], ids=["v3.2", "glm-5", "v4"])
def test_the_page_tables_of_a_full_gpu_leave_room_in_the_input_buffers(caches, kv_element):
    """Otherwise decode steps could not use CUDA graphs."""
    pages = (141 << 30) // Layout.for_sharding(caches, Sharding(8, 32), 2, kv_element).page_bytes
    assert pages * 4 < 0.6 * BUFFER_BYTES
