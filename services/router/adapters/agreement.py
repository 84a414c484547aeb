"""Decides what each name stands for, and what each worker has yet to be told. No I/O, no clock."""

import logging

from transom.proto.adapters import BY_WORKERS_FLAG, AdapterEntry, Catalog
from transom.proto.capabilities import Capability
from transom.services.router.fleet.members import Fleet, Member, ready

log = logging.getLogger(__name__)


class Agreement:
    """Merges the catalogs of the ready workers with the router's own, and has the fleet serve the result."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.catalog = Catalog()

    def able_workers(self) -> list[Member]:
        return [member for member, info in ready(self._fleet.members) if info.can(Capability.ADAPTERS)]

    def take(self, entry: AdapterEntry) -> None:
        if self.catalog.take(entry):
            self._serve()

    def learn_from(self, member: Member) -> None:
        is_changed = False
        for entry in member.adapters.entries.values():
            if self.catalog.take(entry):
                is_changed = True
            elif member.role == "generation" and self._takes_over(entry):
                log.warning(
                    "no generation worker has the adapter %r so far served; now it is %s", entry.name, entry.path
                )
                self.catalog.loaded[entry.name] = entry
                is_changed = True
        if is_changed:
            self._serve()

    def news_for(self, member: Member) -> list[AdapterEntry]:
        """The entries that supersede the worker's. It need not hear that a name is gone which it never had."""
        known = member.adapters.entries
        unloaded = [entry for entry in self.catalog.unloaded.values() if entry.name in known]
        return [
            entry for entry in (*unloaded, *self.catalog.loaded.values()) if entry.supersedes(known.get(entry.name))
        ]

    def unread_by(self, member: Member) -> list[AdapterEntry]:
        """The entries whose files the worker has failed to read."""
        return [entry for name in member.adapters.faults if (entry := self.catalog.loaded.get(name))]

    def _takes_over(self, rival: AdapterEntry) -> bool:
        """Workers' flags may disagree on a name. As with weights, it stays while a generation worker can serve it."""
        served = self.catalog.loaded.get(rival.name)
        if served is None or served.origin != BY_WORKERS_FLAG or served.digest == rival.digest:
            return False
        return not any(served.digest in member.adapters.digests for member, _ in ready(self._fleet.generations))

    def _serve(self) -> None:
        if self.catalog.loaded != self._fleet.adapters:
            self._fleet.serve_adapters(dict(self.catalog.loaded))
