"""All the roles of one engine, and which of them the worker offers to routers. No I/O, no clock.

A worker that can change role has the `KvSender` and the `TokenGenerator` all its life, on one scheduler and one cache.
A change builds and tears down nothing. It alters what the worker says of itself, and so the work that routers give it:

    it says     generation         │ context                          │ generation
    streams     ███████████████████│▓▓▓▓ move away, or end here       │███████████
    prefills                       │██████████████████████████████████│▓▓ end here

Work that comes for the role that it has left, from a router or a peer that has yet to hear of the change, is served.
"""

import logging

from transom.proto.capabilities import Capability
from transom.proto.workers import RoleName
from transom.services.context.sender import KvSender
from transom.services.engine.engine import Engine
from transom.services.engine.reads.holder import PrefixHolder
from transom.services.generation.generator import TokenGenerator

log = logging.getLogger(__name__)


class Roles:
    def __init__(self, engine: Engine) -> None:
        """Give the engine its roles. One whose info says `why_role_is_fixed` gets only those that it needs."""
        self._engine = engine
        self._is_draining = False
        can_change = not engine.info.why_role_is_fixed
        self.generator = TokenGenerator(engine) if can_change or self.current == "generation" else None
        self.sender = KvSender(engine) if can_change or self.current == "context" else None
        for role in (self.generator, self.sender, PrefixHolder(engine)):
            if role is not None:
                engine.add_role(role)
        if can_change:
            capabilities = sorted([*engine.info.capabilities, Capability.ROLE_CHANGE.value])
            engine.info = engine.info.model_copy(update={"capabilities": tuple(capabilities)})

    @property
    def current(self) -> RoleName:
        return self._engine.info.role

    @property
    def changes(self) -> int:
        return self._engine.info.status.role_changes

    def change_fault(self, role: RoleName) -> str | None:
        """Why the worker cannot take a role, if it cannot."""
        why_fixed = self._engine.info.why_role_is_fixed
        if role != self.current and why_fixed:
            return f"it cannot become a {role} worker: {why_fixed}"
        return None

    def change(self, role: RoleName) -> None:
        """Take a role for which there is no `change_fault`. The caller then notifies the step loop."""
        assert self.change_fault(role) is None
        if role == self.current:
            return
        log.info("changing role from %s to %s", self.current, role)
        info = self._engine.info
        status = info.status.model_copy(update={"role_changes": self.changes + 1})
        self._engine.info = info.model_copy(update={"role": role, "status": status})
        assert self.generator is not None
        if self._is_draining:
            return
        if role == "context":
            self.generator.offers.offer_all("role")
        else:
            self.generator.offers.stop_offering()

    def drain(self) -> None:
        """Offer every stream to the routers from now on, whatever the role. The caller then notifies the step loop."""
        self._is_draining = True
        if self.generator is not None:
            self.generator.offers.offer_all("drain")
