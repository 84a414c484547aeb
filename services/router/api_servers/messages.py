"""What passes on a pipe, besides the fleet's changes and metrics."""

from typing import NamedTuple

from transom.services.router.fleet.members import MemberKey


class Readiness(NamedTuple):
    """To an API server: what `/health` is to say."""

    why_unready: str | None


class BeginDrain(NamedTuple):
    """To an API server: its requests now have `--drain-timeout` to finish."""


class PollSoon(NamedTuple):
    """To the coordinator: a request has just changed this worker's cache, or found the worker gone."""

    worker: MemberKey
