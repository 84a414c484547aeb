"""How much prefilling and decoding a fleet has to do, in replicas' worth.

It all comes from what workers say of themselves, so it covers every router's requests, and all routers see the same.
"""

from math import exp
from typing import NamedTuple

from transom.proto.workers import RoleName
from transom.services.router.fleet.members import Member

RECENT_SECONDS = 4.0
LASTING_SECONDS = 16.0


class Trend:
    """Two moving averages of one quantity, which follow it quickly and slowly."""

    def __init__(self) -> None:
        self.recent = 0.0
        self.lasting = 0.0
        self._seconds = 0.0

    @property
    def highest(self) -> float:
        return max(self.recent, self.lasting)

    def add(self, value: float, seconds: float) -> None:
        self._seconds += seconds
        self.recent += (value - self.recent) * self._weight(seconds, RECENT_SECONDS)
        self.lasting += (value - self.lasting) * self._weight(seconds, LASTING_SECONDS)

    def _weight(self, seconds: float, memory_seconds: float) -> float:
        """A new value's share of all the weight so far, so that the time before the first counts for nothing."""
        return (1 - exp(-seconds / memory_seconds)) / (1 - exp(-self._seconds / memory_seconds))


class _Reading(NamedTuple):
    """Of a replica's clock of time spent on prefills."""

    run: str
    at: float
    prefill_seconds: float
    busy_share: float
    """Since the reading before."""


class Demand:
    def __init__(self, full_step_seconds: float | None) -> None:
        """A replica whose decode step takes `full_step_seconds` counts as full, whatever room it has."""
        self.by_role: dict[RoleName, Trend] = {"context": Trend(), "generation": Trend()}
        self._full_step_seconds = full_step_seconds
        self._readings: dict[Member, _Reading] = {}

    def measure(self, members: list[Member], seconds: float) -> None:
        """Take in the members' last answers, which stand for the time since the last call."""
        has_readings = bool(self._readings)
        self._readings = {member: self._read(member) for member in members}
        if not has_readings or seconds <= 0:
            return
        # What generation workers prefill by themselves is too short to hand over, or the overflow of full others.
        contexts = [member for member in members if member.role == "context"]
        self.by_role["context"].add(sum(self._readings[member].busy_share for member in contexts), seconds)
        # The streams that a context worker still has are on their way to the others.
        self.by_role["generation"].add(sum(map(self._decode_share, members)), seconds)

    def _read(self, member: Member) -> _Reading:
        status = member.status
        reading = _Reading(status.run, member.answered_at, status.prefill_seconds, busy_share=0.0)
        last = self._readings.get(member)
        if last is None or last.run != reading.run:
            return reading
        if reading.at <= last.at:
            return last
        return reading._replace(busy_share=(reading.prefill_seconds - last.prefill_seconds) / (reading.at - last.at))

    def _decode_share(self, member: Member) -> float:
        status = member.status
        # The time of a step is that of the last one, however long ago that was.
        if self._full_step_seconds is None or not status.decode_share:
            return status.decode_share
        return max(status.decode_share, status.decode_seconds / self._full_step_seconds)
