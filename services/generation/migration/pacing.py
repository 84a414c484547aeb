"""Shares a source's link among its moving streams, so that none stands still behind the blocks of another.

A link sends in order. So the source keeps only a little in flight, and a stream's last blocks can go at once. Each
handover is booked for a time of its own, and its length is far enough ahead for its windows to travel before then:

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
MOST_TOKENS = 1024
# A lead that is too long only keeps the stream here for longer, while one that is too short makes it wait.
SPARE_TIME = 2
STEPS_IN_FLIGHT = 1 / 2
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
    def most_bytes_in_flight(self) -> float:
        seconds = max(ROUND_TRIP_SECONDS, self._engine.stats.decode_step.seconds * STEPS_IN_FLIGHT)
        return seconds / self._seconds_per_byte

    def on_sent(self, size_bytes: int, seconds: float) -> None:
        if size_bytes >= _FEWEST_TIMED_BYTES:
            self._link_byte.add(seconds, size_bytes)

    def propose(self, stream: Stream, bulk: StreamRequest, now: float) -> int:
        """The length for the handover that follows a bulk. Each proposal that has come too late doubles the lead."""
        engine = self._engine
        sequence = stream.sequence
        seconds = ROUND_TRIP_SECONDS + self._end_of_handover(stream, bulk, now) - now
        step_seconds = engine.stats.decode_step.seconds
        steps = FEWEST_STEPS + (ceil(seconds / step_seconds) if step_seconds else 0)
        lead = min(MOST_TOKENS, (steps * self._tokens_per_step) << stream.late_handovers)
        if self._has_windows and bulk.tokens_per_block > engine.layout.tokens_per_block:
            # The target's first block of a window may begin in blocks that this worker has freed by now.
            lead += bulk.tokens_per_block
        return min(engine.scheduler.shortest_stop(sequence) + lead, sequence.final_length - 1)

    def book(self, stream: Stream, bulk: StreamRequest, now: float) -> None:
        """The proposal has been sent."""
        self._booked_until = self._end_of_handover(stream, bulk, now)

    @property
    def _seconds_per_byte(self) -> float:
        return self._link_byte.seconds or ASSUMED_SECONDS_PER_BYTE

    def _end_of_handover(self, stream: Stream, bulk: StreamRequest, now: float) -> float:
        layout = self._engine.layout
        bulk_pages = (bulk.known_length - 1) // layout.tokens_per_block * layout.growth_pages
        size_bytes = (stream.sequence.allocated.pages - bulk_pages) * self._engine.page_bytes
        return max(now, self._booked_until) + size_bytes * self._seconds_per_byte * SPARE_TIME
