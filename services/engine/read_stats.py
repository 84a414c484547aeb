"""What an engine counts of its reads from peers, and the speed of the link that it infers from them."""

from collections import deque
from enum import StrEnum
from typing import NamedTuple

from transom.proto.workers import ReadRates
from transom.services.kvcache.layout import Layout

MOST_TIMINGS = 16
# Fewer timings count only if they add up to this. So noise decides nothing, and trying out a slow link costs little.
TRIAL_SECONDS = 1.0
# Only reads that differ by this much can tell the time for the bytes from the latency.
DISTINCT_BYTES = 4 << 20
# A worker that finds reads slow makes no more. It has to forget that, or it would never learn that they are quick.
TIMING_LIFE_SECONDS = 60.0


class ReadOutcome(StrEnum):
    """The values are a metric's labels."""

    COMMITTED = "committed"
    DECLINED = "declined"
    """The reader found it quicker not to ask."""
    REFUSED = "refused"
    TIMED_OUT = "timed_out"
    FAILED = "failed"


class _Timing(NamedTuple):
    seconds: float
    size_bytes: int
    ended_at: float


class LinkMeter:
    """Fits a latency and a time for each byte to the quickest of recent reads, since noise only ever adds time.

    What it has yet to measure is 0. A guess that was too high would prevent the very reads that could correct it.
    """

    def __init__(self) -> None:
        self.latency_seconds = 0.0
        self.byte_seconds = 0.0
        self._timings: deque[_Timing] = deque(maxlen=MOST_TIMINGS)

    def add(self, size_bytes: int, seconds: float, now: float) -> None:
        self._timings.append(_Timing(seconds, max(1, size_bytes), now))
        self._fit()

    def forget_old(self, now: float) -> None:
        while self._timings and now - self._timings[0].ended_at > TIMING_LIFE_SECONDS:
            self._timings.popleft()
            self._fit()

    def _fit(self) -> None:
        # The slowest may have had to connect first.
        seconds = sum(each.seconds for each in sorted(self._timings)[:-1])
        if len(self._timings) < MOST_TIMINGS and seconds < TRIAL_SECONDS:
            self.latency_seconds = self.byte_seconds = 0.0
            return
        quickest = min(self._timings)
        larger = [each for each in self._timings if each.size_bytes >= quickest.size_bytes + DISTINCT_BYTES]
        slopes = [(each.seconds - quickest.seconds) / (each.size_bytes - quickest.size_bytes) for each in larger]
        with_no_latency = min(each.seconds / each.size_bytes for each in self._timings)
        self.byte_seconds = min(with_no_latency, min(slopes, default=0.0))
        self.latency_seconds = max(0.0, quickest.seconds - quickest.size_bytes * self.byte_seconds)


class ReadTotals:
    def __init__(self, layout: Layout) -> None:
        self.outcomes = dict.fromkeys(ReadOutcome, 0)
        self.received_blocks = 0
        self.received_bytes = 0
        self.sent_bytes = 0
        self.link = LinkMeter()
        page_bytes = layout.page_bytes * layout.sharding.ranks
        self._block_bytes = {group.label: group.pages_per_block * page_bytes for group in layout.groups}

    def add_received(self, blocks: int, size_bytes: int, seconds: float, now: float) -> None:
        self.outcomes[ReadOutcome.COMMITTED] += 1
        self.received_blocks += blocks
        self.received_bytes += size_bytes
        self.link.add(size_bytes, seconds, now)

    @property
    def rates(self) -> ReadRates:
        link = self.link
        return ReadRates(
            latency_seconds=link.latency_seconds, byte_seconds=link.byte_seconds, block_bytes=self._block_bytes
        )
