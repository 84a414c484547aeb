"""The router's Prometheus metrics. No label takes its value from a request."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from transom.services.router.fleet.members import Fleet, ready
from transom.services.server.http import SECONDS_BUCKETS

ROUTES = {"/v1/completions": "completions", "/v1/chat/completions": "chat"}
HUNG_UP = 499
_STATUSES = (200, 400, 401, 404, 413, 429, HUNG_UP, 500, 502, 503)


class RouterMetrics:
    def __init__(self, fleet: Fleet) -> None:
        self.registry = registry = CollectorRegistry()

        def seconds(name: str, about: str) -> Histogram:
            return Histogram(f"transom_{name}_seconds", about, buckets=SECONDS_BUCKETS, registry=registry)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"transom_{name}", about, labels, registry=registry)

        self.requests = counter(
            "requests", "Ended requests. A stream that fails counts with its error.", "route", "status"
        )
        for route in ROUTES.values():
            for status in _STATUSES:
                self.requests.labels(route, status)
        self.duration = seconds("request_duration", "From arrival to the end, of requests that succeeded.")
        self.first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self.inter_token = seconds("inter_token", "Between two tokens of one choice.")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that were answered.")
        self.cached_tokens = counter("cached_prompt_tokens", "Those of them that no worker computed.")
        self.completion_tokens = counter("completion_tokens", "Tokens that workers gave.")
        self.failovers = counter("failovers", "Times that a choice lost its generation worker.")
        self.queued = Gauge("transom_requests_queued", "Requests that wait for their first token.", registry=registry)
        usable = Gauge("transom_workers_ready", "Workers that can get requests.", ["role"], registry=registry)
        usable.labels("context").set_function(lambda: len(ready(fleet.contexts)))
        usable.labels("generation").set_function(lambda: len(ready(fleet.generations)))
