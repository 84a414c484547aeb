"""Gives the role that is running out of workers one from the role that can spare it.

A role's *pressure* is its demand for each of its replicas: 1 is full, and then its queue grows. A worker changes when

1. the pressure on one role has been high for a few seconds,
2. the other's, without that worker, would still be lower by a margin. So the change cannot call for its own reversal;
3. and the last change is long enough ago, whoever made it. A reversal waits much longer than a further step.

The last worker of a role stays, unless there is no generation worker at all.

Routers do not talk to each other. They read the same figures and choose the same worker, so two that decide together
make one change, and one that decides later has seen that change and waits.
"""

from math import inf
from typing import NamedTuple

from transom.proto.capabilities import Capability
from transom.proto.workers import RoleName, pairing_fault
from transom.services.router.admin.balancing.demand import Demand
from transom.services.router.fleet.members import Fleet, Member, ready

HIGH_PRESSURE = 0.8
MARGIN = 0.2

STALE_SECONDS = 3.0
WARM_UP_SECONDS = 5.0
PATIENCE_SECONDS = 2.0
COOL_DOWN_SECONDS = 5.0
REVERSAL_SECONDS = 60.0

_OTHER: dict[RoleName, RoleName] = {"context": "generation", "generation": "context"}


class Decision(NamedTuple):
    worker: Member
    role: RoleName
    reason: str


class Balancer:
    def __init__(self, fleet: Fleet, full_step_seconds: float | None = None) -> None:
        self.pressures: dict[RoleName, float] = {"context": 0.0, "generation": 0.0}
        self.why_held: str | None = None
        """What keeps it from knowing the whole fleet's load."""
        self._fleet = fleet
        self._full_step_seconds = full_step_seconds
        self._demand = Demand(full_step_seconds)
        self._last_tick = self._whole_since = inf
        self._roles: dict[Member, RoleName] = {}
        self._gained_at: dict[RoleName, float] = {"context": -inf, "generation": -inf}
        """When each role last got a worker from the other."""
        self._wanting: RoleName | None = None
        self._wanting_since = inf

    def on_tick(self, now: float) -> Decision | None:
        """Call it about as often as workers are polled."""
        seconds, self._last_tick = now - self._last_tick, now
        self._notice_changes(now)
        self.why_held = self._why_view_is_partial(now)
        if self.why_held:
            self._start_over()
            return None
        self._whole_since = min(self._whole_since, now)
        self._demand.measure([member for member, _ in ready(self._fleet.members)], seconds)
        self.pressures = {role: self._pressure(role) for role in _OTHER}

        decision = self._proposal("generation") or self._proposal("context")
        wanting = decision.role if decision else None
        if wanting != self._wanting:
            self._wanting, self._wanting_since = wanting, now
        if decision is None or not self._is_due(decision.role, now):
            return None
        self._gained_at[decision.role] = now  # also if the worker refuses
        return decision

    # What it knows

    def _notice_changes(self, now: float) -> None:
        roles = {worker: worker.role for worker in self._fleet.workers if worker.last_answer}
        for worker, role in roles.items():
            if self._roles.get(worker, role) != role:
                self._gained_at[role] = now
        self._roles = roles

    def _why_view_is_partial(self, now: float) -> str | None:
        for member in self._fleet.members:
            if member.index and not member.last_answer:
                continue  # The router has never reached this replica, and does without it.
            if member.info is None or now - member.answered_at > STALE_SECONDS:
                return f"the {member.name} does not answer"
            if member.status.is_draining or member.is_leaving:
                return f"the {member.name} is leaving"
            if member.problem is None and not member.info.capabilities:
                return f"the {member.name} is of a release that does not report its load"
        return None

    def _start_over(self) -> None:
        self._demand = Demand(self._full_step_seconds)
        self._whole_since = inf
        self._wanting = None
        self.pressures = dict.fromkeys(_OTHER, 0.0)

    def _replicas(self, role: RoleName) -> int:
        return len(ready(self._fleet.of_role(role)))

    def _pressure(self, role: RoleName) -> float:
        replicas = self._replicas(role)
        return self._demand.by_role[role].recent / replicas if replicas else 1.0

    def _pressure_without(self, worker: Member) -> float:
        """That on the worker's role if it left. A lull does not count until it has lasted."""
        staying = self._replicas(worker.role) - len(ready(worker.replicas))
        return self._demand.by_role[worker.role].highest / staying if staying else inf

    # What it decides

    def _proposal(self, role: RoleName) -> Decision | None:
        """The change that would relieve a role, if it needs one and the other can afford it."""
        pressure = self.pressures[role]
        if pressure < HIGH_PRESSURE:
            return None
        has_none_to_serve = role == "generation" and not self._replicas(role)
        for worker in self._able_to_leave(_OTHER[role]):
            if has_none_to_serve:
                return Decision(worker, role, "there is none")
            pressure_after = self._pressure_without(worker)
            # Beyond 1, a role's demand is a queue that cannot be measured. So no role is pushed near that.
            if pressure_after < min(pressure, 1.0) - MARGIN:
                reason = f"the pressure on those is {pressure:.2f}, and will be {pressure_after:.2f} on the others"
                return Decision(worker, role, reason)
        return None

    def _able_to_leave(self, role: RoleName) -> list[Member]:
        """In an order that is the same for every router, whatever URLs it has for them."""
        workers = [(member, info) for member, info in ready(self._fleet.of_role(role)) if member.index == 0]
        able = [(member, info) for member, info in workers if info.can(Capability.ROLE_CHANGE)]
        if role == "generation":
            able = [
                (member, info)
                for member, info in able
                if any(other is not member and not pairing_fault(its_info, info) for other, its_info in workers)
            ]
        return sorted((member for member, _ in able), key=lambda member: member.status.run)

    def _is_due(self, role: RoleName, now: float) -> bool:
        has_waited = now - self._wanting_since >= PATIENCE_SECONDS and now - self._whole_since >= WARM_UP_SECONDS
        has_cooled_down = now - max(self._gained_at.values()) >= COOL_DOWN_SECONDS
        may_reverse = now - self._gained_at[_OTHER[role]] >= REVERSAL_SECONDS or not self._replicas("generation")
        return has_waited and has_cooled_down and may_reverse
