"""The router's Prometheus metrics. No client chooses a label's value."""

import asyncio
import collections
from bisect import bisect_left
from itertools import product
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from transom.proto.migration import MoveCause, MoveOutcome
from transom.proto.workers import RoleName
from transom.services.server.http import LATENCY_BUCKETS

FleetChange = Literal["added", "removed", "role_by_request", "role_by_balancer", "cache_reset"]

ROUTE_LABELS = {
    "/v1/completions": "completions",
    "/v1/chat/completions": "chat",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
}
"""The routes that generate, which are those that are traced and counted."""
CLIENT_DISCONNECTED = 499
"""The status under which a request counts if its client left before the end."""
MOST_ADAPTER_LABELS = 256
OTHER_ADAPTERS = "(others)"
_STATUSES = (200, 400, 401, 404, 408, 413, 429, CLIENT_DISCONNECTED, 500, 502, 503)
_REFUSALS_BY_CODE = {
    "limit_exceeded": "limit_exceeded",
    "context_length_exceeded": "limit_exceeded",
    "queue_full": "queue_full",
    "retries_exhausted": "quarantined",
}
"""The `reason` under which an ApiError with each code counts as a refusal."""
_REFUSALS_OF_THE_SERVER = ("read_timeout", "head_too_large", "body_too_large", "bodies_full")


class RouterMetrics:
    """Holds all that `GET /metrics` reports. The server gives the gauges the functions that they read."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.requests = self._counter(
            "requests", "Ended requests. A stream that fails counts with its error.", "route", "status"
        )
        # A series that starts at 0 shows its first increase as a rate.
        for route in ROUTE_LABELS.values():
            for status in _STATUSES:
                self.requests.labels(route, status)
        self.refusals = self._counter("refusals", "Requests that were refused to protect the others.", "reason")
        for reason in (*_REFUSALS_BY_CODE.values(), *_REFUSALS_OF_THE_SERVER):
            self.refusals.labels(reason)
        self.duration = self._seconds("request_duration", "From arrival to the end, of requests that succeeded.")
        self.ttft = self._seconds("time_to_first_token", "From arrival to the first token.")
        self.itl = self._seconds("inter_token", "Between two tokens of one choice.")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of the prompts that were answered.")
        self.cached_tokens = self._counter("cached_prompt_tokens", "Those of them that no worker computed.")
        self.completion_tokens = self._counter("completion_tokens", "Tokens that workers gave.")
        self.failovers = self._counter("failovers", "Times that a choice lost its generation worker.")
        self._moves = self._counter("stream_moves", "Tries to move a running stream with its KV.", "cause", "outcome")
        for cause, outcome in product(get_args(MoveCause), get_args(MoveOutcome)):
            self._moves.labels(cause, outcome)
        self.move_pause = self._seconds("stream_move_pause", "Between a moved stream's tokens from its two workers.")
        self.trials = self._counter("quarantine_trials", "Times that a choice was retried apart from other suspects.")
        self.convictions = self._counter("quarantine_convictions", "Requests under which a second worker died.")
        self.queued = self._gauge("requests_queued", "Requests that wait for their first token.")
        self.workers_ready = self._gauge("workers_ready", "Workers that can get requests.", "role")
        self.fleet_changes = self._counter("fleet_changes", "What this router has done to workers.", "change")
        for change in get_args(FleetChange):
            self.fleet_changes.labels(change)
        self.role_pressure = self._gauge("role_pressure", "How full --balance-roles finds a role's workers.", "role")
        for role in get_args(RoleName):
            self.role_pressure.labels(role)
        self.adapters = self._gauge("adapters_served", "LoRA adapters that requests can name.")
        self._adapter_requests = self._counter("adapter_requests", "Requests for a LoRA adapter.", "adapter")
        self._adapter_requests.labels(OTHER_ADAPTERS)
        self._labelled_adapters: set[str] = set()
        self._unrecorded_itls: list[float] = []

    def on_adapter_request(self, name: str) -> None:
        """Adapters come and go, and a series stays, so only the first that are asked for get one of their own."""
        if len(self._labelled_adapters) < MOST_ADAPTER_LABELS:
            self._labelled_adapters.add(name)
        self._adapter_requests.labels(name if name in self._labelled_adapters else OTHER_ADAPTERS).inc()

    def on_move(self, cause: MoveCause, outcome: MoveOutcome) -> None:
        self._moves.labels(cause, outcome).inc()

    def on_error(self, code: str | None) -> None:
        """Count an ApiError with this code, if it is a refusal."""
        if code in _REFUSALS_BY_CODE:
            self.refusals.labels(_REFUSALS_BY_CODE[code]).inc()

    def on_later_token(self, itl_seconds: float) -> None:
        """Count a token that is not its choice's first.

        Each update of a metric takes a lock, so the tokens of a whole turn of the event loop are recorded together.
        """
        if not self._unrecorded_itls:
            asyncio.get_running_loop().call_soon(self._record_later_tokens)
        self._unrecorded_itls.append(itl_seconds)

    def _record_later_tokens(self) -> None:
        itls, self._unrecorded_itls = self._unrecorded_itls, []
        self.completion_tokens.inc(len(itls))
        # A Histogram has no public way to observe many values at once.
        self.itl._sum.inc(sum(itls))
        counts_by_bucket = collections.Counter([bisect_left(LATENCY_BUCKETS, itl) for itl in itls])
        for bucket, count in counts_by_bucket.items():
            self.itl._buckets[bucket].inc(count)

    def _seconds(self, name: str, about: str) -> Histogram:
        return Histogram(f"transom_{name}_seconds", about, buckets=LATENCY_BUCKETS, registry=self.registry)

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(f"transom_{name}", about, labels, registry=self.registry)

    def _gauge(self, name: str, about: str, *labels: str) -> Gauge:
        return Gauge(f"transom_{name}", about, labels, registry=self.registry)
