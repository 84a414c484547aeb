"""What the router knows of its workers. No I/O, no clock.

Each of a worker's data-parallel replicas has its own cache and load, and so is a `Member` for routing to choose. But
replicas live and die together: while one is lost none is ready, and quarantine takes them for one worker.
"""

from transom.services.router.fleet.members.fleet import Fleet
from transom.services.router.fleet.members.member import CachePage, Member, MemberKey, count_ready_workers, ready
from transom.services.router.fleet.members.troubles import degradations, why_unavailable

__all__ = [
    "CachePage",
    "Fleet",
    "Member",
    "MemberKey",
    "count_ready_workers",
    "degradations",
    "ready",
    "why_unavailable",
]
