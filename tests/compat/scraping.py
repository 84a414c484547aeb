"""Reads a server's Prometheus metrics."""

from prometheus_client.parser import text_string_to_metric_families


def _families(server):
    return text_string_to_metric_families(server.get("/metrics").raise_for_status().text)


def total(server, name, **labels):
    """The sum of the samples that have these labels."""
    samples = [sample for family in _families(server) for sample in family.samples if sample.name == f"transom_{name}"]
    assert samples, f"there is no metric transom_{name}"
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def list_metrics(servers):
    """For each role, each metric's type and the values of each of its labels."""
    by_role = {"router": servers.own_router()} | {role: servers.worker(role) for role in ("context", "generation")}
    return {
        role: {
            family.name + ("_total" if family.type == "counter" else ""): _describe(family)
            for family in _families(server)
            # prometheus_client adds these by itself.
            if not family.name.endswith("_created")
        }
        for role, server in by_role.items()
    }


def _describe(family):
    labels = {}
    for sample in family.samples:
        for name, value in sample.labels.items():
            labels.setdefault(name, set()).add(value)
    return {"type": family.type, "labels": {name: sorted(values) for name, values in labels.items()}}
