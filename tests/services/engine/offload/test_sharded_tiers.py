"""The host and disk tiers of a replica with stages or stripes, whose ranks are processes on real gloo."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from support.checkpoints import random_prompt
from support.forked_ranks import on_ranks, on_replicas
from support.reference import assert_right
from support.servers import TINY, metrics, started_apart
from support.waiting import PATIENCE_SECONDS
from transom.kvcache import Layout, Tier
from transom.services.engine.offload import block_copier
from transom.services.engine.offload.block_copier import BlockCopier
from transom.services.engine.offload.disk import DiskStore
from transom.services.kvcache.tiers import Entry, Fetch, Move
from transom.services.models.ranks import Ranks
from transom.transceiver.sharding import Degrees

PROMPTS = [random_prompt(42, seed) for seed in range(6)]
LAYER_BYTES = 2 * 2 * 4 * 24 * 4
"""Of one block."""


def test_an_earlier_stage_does_not_wait_for_the_last_to_write_its_pages_to_disk(tmp_path):
    has_gone_on = multiprocessing.get_context("fork").Event()
    entry = Entry(0, bytes(32))

    def evict(meeting):
        pool = torch.full((3, 8), meeting.rank + 1, dtype=torch.uint8)
        copier = BlockCopier(pool, None, meeting.join().replica)
        moves = [Move(Tier.DEVICE, [2], Tier.DISK, (), entry)]
        if meeting.rank:
            copier.make(moves)
            pool.zero_()  # as its forward pass would reuse the page
            return has_gone_on.set()
        assert has_gone_on.wait(PATIENCE_SECONDS)
        copier.disk = DiskStore(tmp_path, "context", b"", Layout([None], 1, 1, 1, 4), ranks=2)
        copier.make(moves)
        copier.disk.fetch(fetch := Fetch([entry]), lambda: None)
        copier.disk.wait()
        return fetch.payloads[entry]

    assert on_ranks(Degrees(pipeline=2), evict)[0] == bytes([1] * 8 + [2] * 8)


def test_a_follower_holds_only_a_few_copies_however_many_blocks_a_step_evicts(monkeypatch):
    page_bytes = 8
    held, counts = [], []
    start_giving = Ranks.start_giving

    def noting(ranks, block):
        giving = start_giving(ranks, block)
        held.append(giving)
        counts.append(len(held))
        return SimpleNamespace(wait=lambda: (giving.wait(), held.remove(giving)))

    monkeypatch.setattr(Ranks, "start_giving", noting)
    monkeypatch.setattr(block_copier, "MOST_BYTES_AHEAD", 3 * page_bytes)

    def evict(meeting):
        copier = BlockCopier(torch.zeros(6, page_bytes, dtype=torch.uint8), None, meeting.join().replica)
        blocks = [[0], [1], [2], [3], [4], [0, 1, 2, 3], [5]]
        copier.make([Move(Tier.DEVICE, pages, Tier.DISK, (), Entry(0, bytes(32))) for pages in blocks])
        torch.distributed.barrier()
        return counts

    assert on_ranks(Degrees(tensor=2), evict) == [[], [1, 2, 3, 3, 3, 1, 1]]


@pytest.mark.wide
def test_a_disk_cache_outlasts_its_worker_and_no_other_sharding_reads_it(tiny, tmp_path):
    model = tiny("gemma2")
    options = {"backend": "torch", "kv_cache_size": 30 * LAYER_BYTES, "disk_cache_size": "1MiB"}
    stages = {"pipeline_parallel_size": 2, "pipeline_layer_partition": "1,2"}

    def cycle(replica):
        clients = []
        for prompt in PROMPTS:
            clients.append(replica.submit(prompt, max_tokens=2))
            while not clients[-1].outputs:  # The disk is read between two steps.
                replica.run()
        return [client.answer for client in clients], replica.engine.cache.reused_blocks[Tier.DISK]

    def blocks_from_disk(**layout):
        [(answers, blocks)] = on_replicas(model, cycle, disk_cache_path=tmp_path, **options, **layout)
        for prompt, answer in zip(PROMPTS, answers, strict=True):
            assert_right(model, prompt, answer)
        return blocks

    assert blocks_from_disk(**stages) == 0
    assert blocks_from_disk(**stages | {"pipeline_layer_partition": "2,1"}) == 0
    assert blocks_from_disk(context_parallel_size=2) == 0
    assert blocks_from_disk(**stages) > 0
    assert blocks_from_disk(context_parallel_size=2) > 0


@pytest.mark.wide
def test_requests_in_flight_share_both_tiers_of_a_pipeline_and_of_stripes(tiny, tmp_path):
    model = tiny("gemma2")
    options = [f"--kv-cache-size={36 * LAYER_BYTES}", f"--host-cache-size={60 * LAYER_BYTES}", "--max-num-tokens=16"]
    options += ["--backend=torch", "--disk-cache-size=4MiB", f"--disk-cache-path={tmp_path}"]
    layouts = {"context": ["--pipeline-parallel-size=3"], "generation": ["--context-parallel-size=2"]}
    with started_apart(model, *TINY, *options, role_options=layouts) as service, ThreadPoolExecutor(3) as clients:
        for prompts in (PROMPTS, [prompt + random_prompt(9) for prompt in PROMPTS]):
            for prompt, answer in zip(prompts, clients.map(service.answer, prompts), strict=True):
                assert_right(model, prompt, answer)
        context, generation = (metrics(service.worker_url(role)) for role in layouts)
        assert context["kv_reused_blocks_total", "disk"] > 0 < generation["kv_tier_blocks", "disk", "full"]
        assert generation[("remote_prefill_failures_total",)] == 0
        service.assert_clean()
