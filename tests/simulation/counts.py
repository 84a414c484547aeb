"""What has happened in a simulated fleet, so that tests can tell whether the seeds reach what they are meant to."""

from collections import Counter


def count_happenings(world):
    counts = Counter(client.endings[0] for client in world.clients)
    for observer in world.observers:
        counts.update(observer.counts)
    if world.shape.store:
        counts.update(world.shape.store.counts)
    counts.update(f"moves for {cause}: {outcome}" for each in world.clients for cause, outcome in each.move_outcomes)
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
        counts.update(_reads(worker.engine))
        counts["changes of role"] += worker.roles.changes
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


def _reads(engine):
    from_store = engine.store.totals.reads if engine.store else {}
    counts = {f"reads from the store: {outcome}": count for outcome, count in from_store.items()}
    return counts | {f"reads from peers: {outcome}": count for outcome, count in engine.stats.reads.outcomes.items()}
