"""Adds up the metrics of a server's processes."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy

from prometheus_client.metrics_core import Metric
from prometheus_client.samples import Sample

_TIMESTAMP_SUFFIXES = ("_created", "_start_time_seconds")

Combine = Callable[[list[float]], float]


def sum_metrics(families: Iterable[Metric], not_summed: Mapping[str, Combine] = {}) -> list[Metric]:
    """Return each family once, and each of its series once: the sum of all, or for a timestamp the earliest.

    `not_summed` has another rule for some families, by their names.
    """
    by_name: dict[str, list[Metric]] = {}
    for family in families:
        by_name.setdefault(family.name, []).append(family)
    return [_sum_family(parts, not_summed.get(name, sum)) for name, parts in by_name.items()]


def _sum_family(parts: list[Metric], combine: Combine) -> Metric:
    by_series: dict[object, list[Sample]] = {}
    for part in parts:
        for sample in part.samples:
            series = (sample.name, *sorted(sample.labels.items()))
            by_series.setdefault(series, []).append(sample)
    family = copy(parts[0])
    family.samples = [_sum_series(samples, combine) for samples in by_series.values()]
    return family


def _sum_series(samples: list[Sample], combine: Combine) -> Sample:
    values = [sample.value for sample in samples]
    is_timestamp = samples[0].name.endswith(_TIMESTAMP_SUFFIXES)
    return samples[0]._replace(value=min(values) if is_timestamp else combine(values))
