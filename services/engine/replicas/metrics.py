"""Makes one worker's metrics of those of its replicas."""

from collections.abc import Iterator
from operator import itemgetter
from statistics import fmean

from prometheus_client.metrics_core import Metric

from transom.services.server.metric_sums import Combine, sum_metrics

_NOT_SUMMED: dict[str, Combine] = {
    "transom_step_running_seconds": max,
    "transom_longest_wait_seconds": max,
    "transom_adapters_loaded": min,
    "transom_worker_role": itemgetter(0),  # the first replica's, which the others follow
    "transom_worker_role_changes": max,
    "transom_kv_store_reachable": min,
    "transom_device_busy_seconds": fmean,  # so that its rate is still a share of the time
}
# These also get a family with a series for each replica. It has a name of its own, so no query counts anything twice.
_ALSO_BY_REPLICA = (
    "transom_requests_running",
    "transom_requests_waiting",
    "transom_prefill_tokens",
    "transom_generated_tokens",
    "transom_kv_pool_bytes",
    "transom_device_busy_seconds",
    "transom_filler_steps",
)


def combine_metrics(replicas: list[list[Metric]]) -> list[Metric]:
    """`replicas` has the families of each replica, in order."""
    totals = sum_metrics((family for families in replicas for family in families), _NOT_SUMMED)
    return totals + sum_metrics(_by_replica(replicas))


def _by_replica(replicas: list[list[Metric]]) -> Iterator[Metric]:
    for index, families in enumerate(replicas):
        for family in families:
            if family.name in _ALSO_BY_REPLICA:
                labelled = Metric(_renamed(family.name), family.documentation, family.type)
                for sample in family.samples:
                    labelled.add_sample(_renamed(sample.name), sample.labels | {"replica": str(index)}, sample.value)
                yield labelled


def _renamed(name: str) -> str:
    return name.replace("transom_", "transom_replica_", 1)
