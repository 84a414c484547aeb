"""Chooses the length at which a stream is handed over: far enough ahead that its windows travel while it runs."""

from math import ceil

from transom.services.engine.engine import Engine
from transom.services.engine.stats import MovingAverage
from transom.services.generation.stream import Stream

# The target waits for two of its own steps before it asks, and the source may have two more in flight by then.
FEWEST_STEPS = 4
ROUND_TRIP_SECONDS = 0.005
MOST_TOKENS = 256
# Until a transfer has been timed. The time of a smaller one is mostly latency.
_ASSUMED_SECONDS_PER_BYTE = 1e-9
_FEWEST_TIMED_BYTES = 1 << 20


class Pacing:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._link_byte = MovingAverage()
        speculation = engine.config.speculation
        self._tokens_per_step = 1 + (speculation.config.num_speculative_tokens if speculation else 0)

    def on_sent(self, size_bytes: int, seconds: float) -> None:
        if size_bytes >= _FEWEST_TIMED_BYTES:
            self._link_byte.add(seconds, size_bytes)

    def propose(self, stream: Stream, targets_block_size: int) -> int:
        """Each proposal that has come too late doubles the lead."""
        engine = self._engine
        sequence = stream.sequence
        window_pages = sum(
            len(table.pages)
            for group, table in zip(engine.layout.groups, sequence.allocated.tables, strict=True)
            if group.spec.can_rewind and not group.spec.keeps_all
        )
        seconds_per_byte = self._link_byte.seconds or _ASSUMED_SECONDS_PER_BYTE
        seconds = ROUND_TRIP_SECONDS + window_pages * engine.page_bytes * seconds_per_byte
        step_seconds = engine.stats.decode_step.seconds
        steps = FEWEST_STEPS + (ceil(seconds / step_seconds) if step_seconds else 0)
        lead = min(MOST_TOKENS, (steps * self._tokens_per_step) << stream.late_handovers)
        if window_pages and targets_block_size > engine.layout.tokens_per_block:
            # The target's first block of a window may begin in blocks that this worker has freed by now.
            lead += targets_block_size
        return min(engine.scheduler.shortest_stop(sequence) + lead, sequence.final_length - 1)
