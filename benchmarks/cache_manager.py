"""Times the cache manager's bookkeeping for Gemma-3-27B's layers, in a pool and in one ten times as large."""

import hashlib
import statistics
import time
from array import array

import numpy as np

from transom.kvcache import CacheManager, Keys, Layout
from transom.proto.generate import Sampling
from transom.services.engine.scheduling.limits import Limits
from transom.services.engine.scheduling.scheduler import Scheduler
from transom.services.engine.sequence import Sequence
from transom.services.engine.step import build_step

LAYOUT = Layout([1024] * 52 + [None] * 10, 16, 128, 2, 32)
PROMPT = array("i", range(32_768))
STREAMS, CONTEXT = 256, 2048


def timed(run):
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e3


def serve(cache, tokens):
    lease = cache.open(Keys(tokens, 32))
    while lease.written < len(tokens):
        cache.advance(lease, cache.grow(lease, min(len(tokens), lease.written + 8192)))
    cache.release(lease)


def full_cache(pages):
    cache = CacheManager(LAYOUT, pages, scratch=True)
    for number in range(pages // LAYOUT.pages_in(LAYOUT.all_blocks(CONTEXT)) + 1):
        serve(cache, array("i", [number]) * CONTEXT)
    return cache


def bare_hashing():
    key, data = bytes(32), PROMPT.tobytes()
    for start in range(0, len(data), 128):
        key = hashlib.sha256(key + data[start : start + 128]).digest()


def matching_ratio(cache):
    def match():
        assert cache.planner.match(Keys(PROMPT, 32), len(PROMPT) - 1, None).tokens == len(PROMPT) - 1

    serve(cache, PROMPT)
    return statistics.median(timed(match) / timed(bare_hashing) for _ in range(50))


def decode_milliseconds(cache):
    """The mean for a step: of the manager alone, and with scheduling and building the batch's arrays."""
    scheduler = Scheduler(cache, Limits(1 << 20, STREAMS, 1, 1))
    for stream in range(STREAMS):
        scheduler.add(Sequence(Keys(array("i", [10**6 + stream]) * (CONTEXT + stream), 32), Sampling(seed=0)))

    def whole_step():
        scheduler.admit(0)
        step = build_step(scheduler.schedule(), scheduler.decoding, cache)
        for chunk in step.chunks:
            scheduler.advance(chunk.sequence, chunk.end)
        tokens = np.ones_like(step.sampled.slots)
        scheduler.accept(step.sampled.slots, step.sampled.positions, tokens)
        scheduler.decoding.append_tokens(step.sampled.slots, tokens)

    def manager_alone():
        for lease in leases:
            cache.advance(lease, cache.grow(lease, lease.written + 1))
            lease.keys.tokens.append(1)

    for _ in range(10):
        whole_step()
    with_scheduler = mean_of_a_block(whole_step)
    leases = [sequence.allocated for sequence in scheduler.running]
    assert len(leases) == STREAMS
    for lease in leases:
        cache.advance(lease, len(lease.keys.tokens) - 1)
    return mean_of_a_block(manager_alone), with_scheduler


def mean_of_a_block(step):
    return statistics.median(timed(lambda: [step() for _ in range(32)]) / 32 for _ in range(7))


for pages in (400_000, 4_000_000):
    cache = full_cache(pages)
    ratio, (manager, whole) = matching_ratio(cache), decode_milliseconds(cache)
    print(
        f"{pages:>9,} pages: hashing and matching {ratio:.2f}x hashlib; "
        f"a decode step {manager:.2f} ms in the manager, {whole:.2f} ms with the scheduler and the batch"
    )
