"""Shares a source's link among its moving streams, so that none stands still behind the blocks of another.

A link sends in order. So the source sends only a little after each step, and a stream's last blocks can go at once.
Each handover is booked for a time of its own, far enough ahead for its windows to travel before then:

    link        | bulk a | bulk b | windows a | bulk c | windows b | windows c |
    handovers                                 a                    b           c
"""

from math import ceil

from transom.proto.transfer import StreamRequest
from transom.services.engine.engine import Engine
from transom.services.engine.stats import MovingAverage
from transom.services.generation.stream import Stream

# The target waits for two of its own steps before it asks, and the source may have two more in flight by then.
FEWEST_STEPS = 4
ROUND_TRIP_SECONDS = 0.005
MOST_MARGIN_TOKENS = 256
# A lead that is too long only keeps the stream here for longer, while one that is too short makes it wait.
SPARE_TIME = 1.5
# Moves take this share of the time of the link to each target, whose cores may have to copy all that it carries.
LINK_SHARE = 1 / 2
# Until a transfer has been timed. The time of a smaller one is mostly latency.
ASSUMED_SECONDS_PER_BYTE = 1e-9
_FEWEST_TIMED_BYTES = 1 << 20


class Pacing:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._link_byte = MovingAverage()
        self._booked_until = 0.0
        speculation = engine.config.speculation
        self._tokens_per_step = 1 + (speculation.config.num_speculative_tokens if speculation else 0)
        self._has_windows = any(group.spec.can_rewind and not group.spec.keeps_all for group in engine.layout.groups)

    @property
    def bytes_per_step(self) -> float:
        seconds = max(ROUND_TRIP_SECONDS, self._engine.stats.decode_step.seconds * LINK_SHARE)
        return seconds / self._seconds_per_byte

    def on_sent(self, size_bytes: int, seconds: float) -> None:
        if size_bytes >= _FEWEST_TIMED_BYTES:
            self._link_byte.add(seconds, size_bytes)

    def propose(self, stream: Stream, bulk: StreamRequest, now: float) -> int:
        """The length for the handover that follows a bulk. If the stream ends before that, it had better stay."""
        engine = self._engine
        sequence = stream.sequence
        link_steps = int(self._steps_in(self._end_of_handover(stream, bulk, now) - now))
        earliest = engine.scheduler.shortest_stop(sequence) + link_steps * self._tokens_per_step

        # Each proposal that has come too late doubles the margin.
        margin_steps = (FEWEST_STEPS + ceil(self._steps_in(ROUND_TRIP_SECONDS))) << stream.late_handovers
        margin = min(MOST_MARGIN_TOKENS, margin_steps * self._tokens_per_step)
        if self._has_windows and bulk.tokens_per_block > engine.layout.tokens_per_block:
            # The target's first block of a window may begin in blocks that this worker has freed by now.
            margin += bulk.tokens_per_block
        return max(earliest, min(earliest + margin, sequence.final_length - 1))

    def book(self, stream: Stream, bulk: StreamRequest, now: float) -> None:
        """The proposal has been sent."""
        self._booked_until = self._end_of_handover(stream, bulk, now)

    @property
    def _seconds_per_byte(self) -> float:
        return self._link_byte.seconds or ASSUMED_SECONDS_PER_BYTE

    def _steps_in(self, seconds: float) -> float:
        step_seconds = self._engine.stats.decode_step.seconds
        return seconds / step_seconds if step_seconds else 0.0

    def _end_of_handover(self, stream: Stream, bulk: StreamRequest, now: float) -> float:
        layout = self._engine.layout
        bulk_pages = (bulk.known_length - 1) // layout.tokens_per_block * layout.growth_pages
        size_bytes = (stream.sequence.allocated.pages - bulk_pages) * self._engine.page_bytes
        return max(now, self._booked_until) + size_bytes * self._seconds_per_byte / LINK_SHARE * SPARE_TIME
