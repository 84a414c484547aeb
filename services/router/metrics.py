"""The router's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from transom.services.router.fleet import ready
from transom.services.router.workers import Workers


class RouterCollector(Collector):
    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    def collect(self) -> Iterator[Metric]:
        usable = GaugeMetricFamily("transom_workers_ready", "Workers that can get requests.", labels=["role"])
        usable.add_metric(["context"], len(ready(self._workers.fleet.contexts)))
        usable.add_metric(["generation"], len(ready(self._workers.fleet.generations)))
        yield usable
        yield CounterMetricFamily(
            "transom_failovers", "Times that a choice lost its generation worker.", self._workers.failovers
        )
