"""The fleets in which KV follows the request keep their promises, and the simulation notices when they do not."""

from collections import Counter
from dataclasses import replace

import pytest

from simulation.faults import FIRST_ROAMING_SEED, simulate
from simulation.roaming.chats import SALTS
from simulation.roaming.stages import FAULTS, STAGES
from transom.proto.generate import GenerateRequest
from transom.services.engine.reads.holder import PrefixHolder
from transom.services.engine.scheduling.scheduler import Scheduler
from transom.services.engine.store.entries import Entries
from transom.services.generation.migration.source import MigrationSource
from transom.services.generation.migration.target import MigrationTarget
from transom.services.kvstore import envelope
from transom.services.router.fleet.migration.moves import Moves

SEEDS = range(FIRST_ROAMING_SEED, FIRST_ROAMING_SEED + 1000)


def never_seen(wanted, seeds, fewest_seeds):
    """Any change of the code changes what a seed does, so the rarest cases may need more than the fewest seeds."""
    counts = sum(map(simulate, seeds[:fewest_seeds]), Counter())
    for seed in seeds[fewest_seeds:]:
        if all(counts[each] for each in wanted):
            break
        counts += simulate(seed)
    return [each for each in wanted if not counts[each]]


def test_a_few_seeds_hold():
    wanted = ["moves for asked: moved", "reads from peers: committed", "reads from the store: complete"]
    assert not never_seen(wanted, SEEDS[:100], fewest_seeds=20)


@pytest.mark.wide
def test_seeds_hold_with_faults_at_every_stage_of_a_migration():
    wanted = [f"faults at: {stage}" for stage in (*STAGES, "a read")] + [f"faults that: {fault}" for fault in FAULTS]
    wanted += [f"streams that ended at: {stage}" for stage in ("admission", "bulk", "tail")]
    wanted += [f"moves for {cause}: moved" for cause in ("drain", "role", "full-pool")]
    wanted += [f"moves for asked: {outcome}" for outcome in ("failed", "failed_over", "cancelled")]
    wanted += [f"reads from peers: {outcome}" for outcome in ("refused", "timed_out", "failed")]
    wanted += ["reads from the store: failed", "damaged entries refused", "changes of role"]
    assert not never_seen(wanted, SEEDS[20:], fewest_seeds=100)


def test_a_seed_replays_exactly():
    assert simulate(SEEDS[0]) == simulate(SEEDS[0])


def leave_out_the_last_block_or_state(real):
    def ask(self, arrival, blocks, handover_length, now):
        if handover_length:
            blocks = [blocks[0][:-1], *blocks[1:]]
        real(self, arrival, blocks, handover_length, now)

    return ask


def send_a_block_before_its_last_step(real):
    def send_written_blocks(self, departure, most_bytes, now):
        real(self, departure, most_bytes, now)
        length = len(departure.stream.sequence.tokens)
        if length <= departure.tokens and length % departure.plan.sender.tokens_per_block == 0:
            departure.send_written(departure.lease.tables, length, now)

    return send_written_blocks


def keep_a_stream_stopped_after_a_failed_handover(real):
    def stop_at(self, sequence, length):
        if length < sequence.final_length:
            real(self, sequence, length)

    return stop_at


def compute_a_token_again_after_a_move(real):
    def take_over(self, arrival, missing):
        real(self, arrival, missing)
        sequence = arrival.stream.sequence
        sequence.scheduled_tokens = sequence.allocated.written = len(sequence.tokens) - 2

    return take_over


def release_held_outputs_before_the_source_has_ended(real):
    def take_over_if_agreed(self):
        move = self._move
        if not move.has_left and move.arrived_length is not None:
            self._failover.end()
            move.has_left, move.arrived_length = True, self._failover.length
        return real(self)

    return take_over_if_agreed


def lend_a_prefix_of_another_salt(real):
    def own_keys(self, prompt, has_draft):
        salts = [prompt.salt, *SALTS]
        return [keys for salt in salts for keys in real(self, replace(prompt, salt=salt), has_draft)]

    return own_keys


def key_entries_by_their_tokens_alone(real):
    def entry(self, group, start, end):
        return real(self, group, start, end)._replace(key=self._keys.content(0, end) + self._key_ends[group])

    return entry


def accept_a_damaged_entry(real):
    return lambda key, value, size_bytes: value[envelope.HEADER_BYTES :]


def send_every_worker_every_field(real):
    return lambda self, worker: self


@pytest.mark.wide
@pytest.mark.parametrize(
    ("owner", "method", "bug", "symptom"),
    [
        (MigrationTarget, "_ask", leave_out_the_last_block_or_state, "wrong or unwritten KV"),
        (MigrationSource, "_send_written_blocks", send_a_block_before_its_last_step, "wrong or unwritten KV"),
        (Scheduler, "stop_at", keep_a_stream_stopped_after_a_failed_handover, r"a request ended as \[\]"),
        (MigrationTarget, "_take_over", compute_a_token_again_after_a_move, "was recomputed"),
        (Moves, "_take_over_if_agreed", release_held_outputs_before_the_source_has_ended, "lost or repeated"),
        (PrefixHolder, "_own_keys", lend_a_prefix_of_another_salt, "wrong or unwritten KV"),
        (Entries, "_entry", key_entries_by_their_tokens_alone, "wrong or unwritten KV|narrowed KV|read zeros"),
        (envelope, "unseal", accept_a_damaged_entry, "wrong or unwritten KV"),
        (GenerateRequest, "for_worker", send_every_worker_every_field, "an earlier release was sent"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_caught(monkeypatch, owner, method, bug, symptom):
    monkeypatch.setattr(owner, method, bug(getattr(owner, method)))
    with pytest.raises(AssertionError, match=symptom):
        for seed in SEEDS:
            simulate(seed)
