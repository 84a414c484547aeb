"""A worker's role, as metrics. The label that a scrape job gives a worker stays that of its start."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from transom.proto.workers import RoleName
from transom.services.worker.roles import Roles


class RoleCollector(Collector):
    def __init__(self, roles: Roles) -> None:
        self._roles = roles

    def collect(self) -> Iterator[Metric]:
        current = GaugeMetricFamily("transom_worker_role", "1 for the role that the worker has now.", labels=["role"])
        for role in get_args(RoleName):
            current.add_metric([role], role == self._roles.current)
        yield current
        yield CounterMetricFamily("transom_worker_role_changes", "Times that it changed role.", self._roles.changes)
