"""The store client's Prometheus metrics."""

from collections.abc import Iterator, Mapping

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

_UNANSWERED = ("error", "timeout", "dropped")
_OUTCOMES = {
    "exists": ("hit", "miss", *_UNANSWERED),
    "get": ("hit", "miss", "damaged", *_UNANSWERED),
    "put": ("stored", "present", "too_large", *_UNANSWERED),
}
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class StoreMetrics(Collector):
    def __init__(self) -> None:
        self.entries = Counter(
            "transom_kv_store_entries",
            "Entries that were asked of the store or offered to it.",
            ["operation", "outcome"],
            registry=None,
        )
        self.bytes = Counter("transom_kv_store_bytes", "Bytes to and from the store.", ["direction"], registry=None)
        self.latency = Histogram(
            "transom_kv_store_call_seconds", "Calls of the connector.", ["operation"], buckets=_BUCKETS, registry=None
        )
        self.reachable = Gauge("transom_kv_store_reachable", "1 while the store answers.", registry=None)
        self.unwritten = Gauge("transom_kv_store_unwritten_bytes", "Bytes that wait to be written.", registry=None)
        self.retained = Gauge("transom_kv_store_retained_bytes", "Bytes that requests retain there.", registry=None)
        self.unretained = Counter(
            "transom_kv_store_unretained_entries", "Entries that found the share for retention full.", registry=None
        )
        # So that each has a series from the start.
        for operation, outcomes in _OUTCOMES.items():
            self.count(operation, dict.fromkeys(outcomes, 0))
        for operation in (*_OUTCOMES, "extend"):
            self.latency.labels(operation)
        for direction in ("read", "written"):
            self.bytes.labels(direction)

    def count(self, operation: str, outcomes: Mapping[str, int]) -> None:
        for outcome, entries in outcomes.items():
            self.entries.labels(operation, outcome).inc(entries)

    def collect(self) -> Iterator[Metric]:
        of_retention = (self.retained, self.unretained)
        for metric in (self.entries, self.bytes, self.latency, self.reachable, self.unwritten, *of_retention):
            yield from metric.collect()
