"""`python -m simulation.faults FIRST_SEED [COUNT]`: small fleets under crashes, freezes, cuts, losses and cancels."""

import logging
import sys
from collections import Counter
from dataclasses import replace
from functools import partial

from simulation.clock import Clock
from simulation.device import next_token
from simulation.drafts import KINDS, random_drafter, with_draft_caches
from simulation.models import LAYOUTS, SPARSE_LAYOUTS, TILE_TOKENS, Vision, with_tiles
from simulation.precision import MIXED
from simulation.shardings import add_rank_fault, deepened, largest_block_bytes, random_layout
from simulation.worker import TIMEOUT
from simulation.world import WORKER_TIMEOUT, Client, Shape, World
from transom.kvcache import Layout
from transom.proto.adapters import BASE, DIGEST_BYTES
from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.tokens import token_buffer

LAYERS = [[10, 10, None], [6, 6, None, None], [None], [7], [3, 9, None]]
LONGEST = 56
BUSY_SECONDS = 8.0
SEEDS_OF_A_KIND = 200
"""So many seeds have exact workers, and the next so many a mix of KV types. Both follow for each of `CACHES`."""
CACHES = ("windows", "other", "sparse")
FIRST_SHARDED_SEED = 2 * SEEDS_OF_A_KIND * len(CACHES)
"""From here on, all those kinds come again with a random sharding for each worker."""
FIRST_DRAFTING_SEED = 2 * FIRST_SHARDED_SEED
"""From here on, everything so far comes again with workers that speculate, and in half the fleets with adapters."""
ADAPTERS = tuple(bytes([number]) * DIGEST_BYTES for number in range(3))
STOP_TOKENS = tuple(range(100))


def random_world(clock, mixes_precisions, caches, is_sharded, has_drafters):
    def step_seconds(tokens):
        # Now and then a device stalls, so that a whole transfer can happen within one step.
        return 0.02 + 0.004 * tokens + 0.5 * (clock.random.random() < 0.03)

    pick = clock.random.choice
    if caches == "windows":
        layout = Layout(pick(LAYERS), 1, 1, 1, 4)
    else:
        layout = pick(SPARSE_LAYOUTS if caches == "sparse" else LAYOUTS)
    options = {"reuse": pick([True] * 4 + [False]), "scratch": pick([True, False])}
    options |= {"host_pages": pick([0, 30]), "disk_bytes": pick([0, 0, 9000])}
    pages = int(layout.peak_pages(LONGEST) * pick([1, 1.3, 2, 5]))
    shape = Shape(layout, pages, LONGEST, pick([3, 16, 64]), step_seconds, options, sequences=pick([3, 16]))
    if caches == "sparse":  # Their prefixes have more blocks.
        options |= {"host_pages": 3 * options["host_pages"], "disk_bytes": 4 * options["disk_bytes"]}
    if caches == "other":
        shape.vision = pick([None, Vision(False), Vision(True), Vision(True)])
        if shape.vision and shape.vision.is_bidirectional:
            shape.pages = max(pages, layout.prefill_pages(LONGEST, TILE_TOKENS, has_scratch=False))
        if options["disk_bytes"]:
            options["disk_bytes"] = 20_000
    if mixes_precisions:
        shape.choose_precision = partial(pick, MIXED)
    if is_sharded:
        deeper_caches = deepened(clock.random, layout)
        shape.reshape = partial(resharded, clock.random, deeper_caches)
        shape.message_bytes = largest_block_bytes(deeper_caches)
    if has_drafters:
        add_drafters(clock.random, shape)
        shape.adapters, shape.adapter_slots = pick([(), ADAPTERS]), pick([1, 2])
    policy = pick(["cache", "cache", "least-load", "round-robin"])
    return World(
        clock, shape, pick([1, 2, 2]), pick([1, 2, 3]), policy, pick([0, 0, 9, "auto"]), pick([0, 0.003, 0.03])
    )


def resharded(random, caches, shape, role):
    """The shape with a random layout of other caches."""
    return with_layout(shape, random_layout(random, caches, role))


def add_drafters(random, shape):
    """Most workers get the fleet's drafter. In some fleets the others have another, or none."""
    usual = random.choice(KINDS)
    kinds = random.choice([[usual], [usual, usual, usual, None, random.choice(KINDS)]])
    reshape = shape.reshape

    def with_drafter(shape, role):
        own, kind = reshape(shape, role), random.choice(kinds)
        if kind is None or (kind.method == "ngram" and role == "context"):
            return own
        # A generation worker with recurrent states cannot speculate in stages.
        while role == "generation" and own.layout.fixed_groups and own.layout.sharding.degrees.pipeline > 1:
            own = reshape(shape, role)
        own = with_layout(own, with_draft_caches(own.layout, kind.method))
        return replace(own, drafter=random_drafter(random, kind))

    shape.reshape, shape.longest_reply = with_drafter, 24
    shape.message_bytes = shape.message_bytes or 3 * with_draft_caches(shape.layout, "draft_model").largest_slice_bytes


def with_layout(shape, layout):
    """Its tiers hold about as many tokens as before."""
    least_pages = layout.peak_pages(LONGEST)
    growth = least_pages / shape.layout.peak_pages(LONGEST)
    pages = max(least_pages, int(shape.pages * growth))
    if shape.vision and shape.vision.is_bidirectional:
        pages = max(pages, layout.prefill_pages(LONGEST, TILE_TOKENS, has_scratch=False))

    options = dict(shape.cache_options)
    options["scratch"] &= layout.sharding.degrees.pipeline == 1
    options["host_pages"] = int(options["host_pages"] * growth)
    options["disk_bytes"] = int(options["disk_bytes"] * growth * max(1, layout.page_bytes / shape.layout.page_bytes))
    return replace(shape, layout=layout, pages=pages, cache_options=options)


def add_fault(world):
    clock, member = world.clock, world.clock.random.choice(world.fleet.members)
    worker, seconds = world.workers[member], clock.random.choice([0.3, 2.5, 6.0])
    if worker.is_dead or worker.is_frozen or worker.has_lost_a_rank:
        return
    match clock.random.choice(["kill", "freeze", "freeze", "cut", "freeze under pages"]):
        case "kill":
            world.kill(member)
            clock.after(seconds, world.start, member)
        case "freeze":
            world.freeze(member, seconds)
        case "freeze under pages":
            # A freeze at a random time seldom finds pages on their way, which is when it is most dangerous.
            # It is long enough for the sender to give up, and too short for the router to.
            seconds = (TIMEOUT + WORKER_TIMEOUT) / 2
            world.network.links[worker.address].before_next_pages[:] = [partial(world.freeze, member, seconds)]
        case "cut":
            world.network.cut.add(worker.address)
            clock.after(seconds, world.network.cut.discard, worker.address)


def add_client(world):
    random = world.clock.random
    earlier = random.choice(world.clients) if world.clients else None
    shared = [*token_buffer(earlier.request.prompt), *earlier.tokens][: random.randrange(70)] if earlier else []
    earlier_tiles = earlier.request.tiles if earlier else ()
    if world.shape.vision:
        prompt, tiles = with_tiles(random, shared, earlier_tiles, LONGEST - 1, world.shape.vision)
    else:
        prompt, tiles = (shared + random.choices(range(1000), k=random.randrange(not shared, 30)))[: LONGEST - 1], ()
    request = GenerateRequest(
        prompt=token_buffer(prompt).tobytes(),
        max_tokens=random.randint(1, min(world.shape.longest_reply, LONGEST - len(prompt))),
        sampling=Sampling(seed=random.randrange(99), stop_tokens=random.choice([(), STOP_TOKENS])),
        score_prompt=random.random() < 0.1,
        priority=random.choice([0, 0, 0, -1, 1]),
        parent_id=random.choice([b"", b"a", b"a", b"b"]),
        tiles=tiles,
        adapter=random.choice([BASE, *world.shape.adapters]) if world.shape.adapters else BASE,
    )
    world.ask(client := Client(request, is_slow=random.random() < 0.1))
    if random.random() < 0.25:
        world.clock.after(random.expovariate(random.choice([2, 20])), world.cancel, client)


def check_answer(client):
    assert len(client.endings) == 1, f"a request ended as {client.endings}"
    assert client.endings != ["failed"] or client.losses >= 2, "the loss of one worker failed a request"
    tokens = list(token_buffer(client.request.prompt))
    if client.tokens and client.request.score_prompt:
        assert client.scored == tokens[1:], "a score was lost or repeated"
    for token in client.tokens:
        assert token == next_token(tokens, client.request.sampling.seed), "a token was lost or repeated"
        tokens.append(token)
    stops = [token in client.request.sampling.stop_tokens for token in client.tokens]
    assert not any(stops[:-1]), "a reply went on after a stop token"
    assert client.endings != ["finished"] or stops[-1] or len(client.tokens) == client.request.max_tokens


def simulate(seed):
    """Returns counts of what happened."""
    kind, mixes_precisions = divmod(seed // SEEDS_OF_A_KIND, 2)
    is_sharded = seed % FIRST_DRAFTING_SEED >= FIRST_SHARDED_SEED
    clock = Clock(seed)
    world = random_world(clock, mixes_precisions, CACHES[kind % len(CACHES)], is_sharded, seed >= FIRST_DRAFTING_SEED)
    try:
        for _ in range(24):
            clock.after(clock.random.uniform(0, BUSY_SECONDS), add_client, world)
        for _ in range(clock.random.randrange(7)):
            clock.after(clock.random.uniform(0, BUSY_SECONDS), add_fault, world)
        for _ in range(clock.random.randrange(5) if is_sharded else 0):
            clock.after(clock.random.uniform(0, BUSY_SECONDS), add_rank_fault, world)
        for _ in range(4):
            clock.run(BUSY_SECONDS / 4)
            for worker in world.workers.values():
                worker.audit()
        clock.run(600, until=lambda: clock.now > BUSY_SECONDS and all(client.endings for client in world.clients))
        clock.run(15)
        for client in world.clients:
            check_answer(client)
        for member, worker in world.workers.items():
            worker.audit()
            arena = worker.engine.cache.arena
            assert arena.available_pages == arena.page_count, f"{member.address} has not drained"
            assert not (
                worker.engine.open_transfers
                or worker.engine.scheduler.waiting
                or worker.engine.adapters.sequences
                or member.requests
                or member.queued_tokens
                or member.has_trial
            )
        assert not world.fleet.fingerprints_on_trial
    except Exception as error:
        error.add_note(f"At {clock.now:.3f} s. To replay it, in tests/: python -m simulation.faults {seed}")
        raise
    counts = Counter(client.endings[0] for client in world.clients)
    counts["pauses"] = sum(client.pauses for client in world.clients)
    counts["trials"] = sum(client.trials for client in world.clients)
    counts["failovers"] = sum(client.losses for client in world.clients)
    counts["packed messages"] = world.network.packed_messages
    counts["direct reads"] = world.network.direct_reads
    for worker in world.network.workers.values():
        counts["failed transfers"] += worker.engine.stats.remote_prefill_failures
        counts["blocks sent"] += sum(worker.engine.stats.transfers.blocks) * (worker.engine.info.role == "context")
        counts["draft blocks moved"] += _draft_blocks(worker)
        counts["narrowed reads"] += worker.device.narrowed_reads
        counts["three steps in flight"] += worker.device.most_in_flight >= 3
        counts["ranks that died alone"] += worker.has_lost_a_rank
        counts.update(_blocks_by_parallelism(worker))
        counts["preemptions"] += worker.engine.scheduler.preemptions
        counts["overlapped steps"] += worker.device.overlapped_steps
        counts["discarded tokens"] += worker.device.discarded_tokens
        counts["accepted drafts"] += worker.engine.stats.accepted_drafts
        counts["rejected drafts"] += worker.engine.stats.rejected_drafts
        counts["corrected positions"] += worker.device.corrected_positions
        counts["stops among drafts"] += worker.device.stops_before_kept_rows
        counts["reads of zeroed draft rows"] += sum(memory.zero_reads for memory in worker.memories)
        counts["adapters paged in"] += worker.engine.adapters.page_ins
        counts["state copies"] += worker.device.state_copies
        counts["whole tiles"] += worker.device.whole_tiles
        counts["steps over budget"] += worker.device.steps_over_budget
        counts["scratch blocks"] += worker.engine.cache.scratch_blocks
        counts.update({f"{tier.name.lower()} hits": hits for tier, hits in worker.engine.cache.reused_blocks.items()})
    return counts


def _blocks_by_parallelism(worker):
    verb = "sent" if worker.engine.info.role == "context" else "received"
    blocks = sum(worker.engine.stats.transfers.blocks)
    degrees = worker.shape.layout.sharding.degrees._asdict()
    return {f"blocks {verb} under {kind} parallelism": blocks for kind, degree in degrees.items() if degree > 1}


def _draft_blocks(worker):
    return sum(worker.engine.stats.transfers.blocks[len(worker.shape.layout.target_groups) :])


if __name__ == "__main__":
    logging.disable()
    first, count = map(int, [*sys.argv[1:], 1][:2])
    print(dict(sum(map(simulate, range(first, first + count)), Counter())))
