"""A worker's Prometheus metrics for adapters."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from transom.services.engine.adapters.names import NamedAdapters
from transom.services.engine.scheduling.adapter_slots import AdapterSlots


class AdapterCollector(Collector):
    def __init__(self, named: NamedAdapters, slots: AdapterSlots) -> None:
        self._named = named
        self._slots = slots

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("transom_adapters_loaded", "Adapters that it can serve, by name.", self._named.count)
        yield GaugeMetricFamily("transom_adapters_in_slots", "Adapters on the device.", len(self._slots.in_slots))
        yield CounterMetricFamily("transom_adapter_page_ins", "Copies of an adapter into a slot.", self._slots.page_ins)
