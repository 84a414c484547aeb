"""What a store gives, a prompt that is read rather than computed, and what one that is frozen costs."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count, pairwise
from statistics import median

from rig import server
from support.checkpoints import SMOLLM, random_prompt
from support.servers import Service, metrics
from support.valkey import valkey_server
from support.waiting import eventually

PROMPT_TOKENS = (512, 2048)
ROUNDS = 5
STREAM_TOKENS = 160
# Long enough to be looked up and written, and short enough that its prefill does not hide a stall.
NEWCOMER_TOKENS = 80
TOKENS_BETWEEN_NEWCOMERS = 40


def store(setup):
    """Two fleets share a Valkey, and a third has none. Only one is asked at a time."""
    seeds = count()  # No prompt is asked twice of one fleet.
    with valkey_server("--maxmemory", "2gb", "--maxmemory-policy", "volatile-ttl") as valkey, ExitStack() as fleets:
        options = ([], [f"--kv-store={valkey.url}"], [f"--kv-store={valkey.url}"])
        without, writer, reader = (Service(fleets.enter_context(server("serve", SMOLLM, *each))) for each in options)
        print(f"{SMOLLM}, with Valkey on the same cores")
        for tokens in PROMPT_TOKENS:
            compare_first_tokens(without, writer, reader, tokens, seeds)
        compare_streams(without, writer, valkey, seeds)


def compare_first_tokens(without, writer, reader, tokens, seeds):
    rounds = []
    # The first round warms up.
    for _ in range(1 + ROUNDS):
        prompt = random_prompt(tokens, next(seeds))
        computed, written = first_token_seconds(without, prompt), first_token_seconds(writer, prompt)
        wait_for_writes(writer)
        blocks_read = total(reader, "kv_reused_blocks_total", "store")
        rounds.append((computed, written, first_token_seconds(reader, prompt)))
        assert total(reader, "kv_reused_blocks_total", "store") > blocks_read, "the prompt was computed, not read"
        wait_for_writes(reader)
    computed, written, read = map(median, zip(*rounds[1:], strict=True))
    print(
        f"  TTFT for {tokens:,} tokens: {computed * 1e3:.0f} ms with no store, {written * 1e3:.0f} ms on a miss "
        f"({written / computed:.2f}x), and {read * 1e3:.0f} ms from the store ({read / computed:.2f}x)"
    )


def compare_streams(without, with_store, valkey, seeds):
    """The store freezes anew for each stream, so each has calls that hang until they time out."""
    rounds = []
    for _ in range(ROUNDS):
        usual = gaps_between_tokens(without, seeds)
        eventually(lambda: total(with_store, "kv_store_reachable") == 2, "both workers use the store")
        valkey.freeze()
        frozen = gaps_between_tokens(with_store, seeds)
        valkey.thaw()
        rounds.append((usual, frozen))
    for name, statistic in (("median", median), ("longest", max)):
        usual, frozen = (median(map(statistic, side)) for side in zip(*rounds, strict=True))
        print(
            f"  The {name} gap between a stream's tokens: {usual * 1e3:.1f} ms with no store, "
            f"and {frozen * 1e3:.1f} ms with a frozen one ({frozen / usual:.2f}x)"
        )


def first_token_seconds(service, prompt):
    began_at = time.perf_counter()
    service.complete(prompt, 1)
    return time.perf_counter() - began_at


def gaps_between_tokens(service, seeds):
    """Of one stream, while other requests arrive that have the workers ask the store."""
    times, newcomers = [], []
    with ThreadPoolExecutor() as clients:
        for _ in service.complete(random_prompt(2, next(seeds)), STREAM_TOKENS, stream=True):
            times.append(time.perf_counter())
            if len(times) % TOKENS_BETWEEN_NEWCOMERS == 1:
                newcomers.append(clients.submit(service.complete, random_prompt(NEWCOMER_TOKENS, next(seeds)), 1))
    for newcomer in newcomers:
        newcomer.result()
    return [later - earlier for earlier, later in pairwise(times)]


def total(service, *key):
    return sum(metrics(worker["url"])[key] for worker in service.workers())


def wait_for_writes(service):
    """Writes follow the reply, a part at a time. They are over once a quarter of a second brings no more."""
    written = None
    while written != (written := total(service, "kv_store_bytes_total", "written")):
        time.sleep(0.25)
