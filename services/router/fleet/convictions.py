"""The requests that have lately killed two workers, by their fingerprints. No I/O, no clock."""

REFUSED_FOR_SECONDS = 600.0


class Convictions:
    def __init__(self) -> None:
        self._refused_until: dict[bytes, float] = {}
        self._latest_end = float("-inf")

    def add(self, fingerprint: bytes, now: float) -> None:
        self._refused_until = {each: end for each, end in self._refused_until.items() if end > now}
        self._refused_until[fingerprint] = now + REFUSED_FOR_SECONDS
        self._latest_end = max(self._latest_end, now + REFUSED_FOR_SECONDS)

    def has_any(self, now: float) -> bool:
        """Nearly always there is none, and then no request needs a fingerprint."""
        return now < self._latest_end

    def has(self, fingerprint: bytes, now: float) -> bool:
        return now < self._refused_until.get(fingerprint, now)
