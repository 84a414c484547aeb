"""What the router knows of one worker's LoRA adapters. No I/O, no clock."""

from collections.abc import Mapping

from transom.proto.adapters import AdapterEntry, AdapterList
from transom.proto.workers import WorkerStatus


class HeldAdapters:
    """A worker's `AdapterList`, for looking things up in."""

    def __init__(self, listed: AdapterList) -> None:
        self.run = listed.run
        self.revision = listed.revision
        self.entries = {entry.name: entry for entry in listed.entries}
        self.digests = frozenset(listed.digests)
        self.faults = listed.faults

    def is_behind(self, status: WorkerStatus) -> bool:
        if status.run == self.run:
            return status.adapter_revision > self.revision
        return bool(status.adapter_revision or self.revision)

    def why_lacking(self, entry: AdapterEntry) -> str | None:
        """Why the worker cannot run an entry's adapter. None if it can, or has yet to try."""
        if entry.digest in self.digests:
            return None
        own = self.entries.get(entry.name)
        if own is not None and own.digest != entry.digest and not entry.supersedes(own):
            return f"its own of that name, from {own.path}, has other files"
        return self.faults.get(entry.name)

    def describe_lack(self, served: Mapping[str, AdapterEntry]) -> str | None:
        """One sentence's worth, however many it lacks."""
        causes = [(name, cause) for name, entry in served.items() if (cause := self.why_lacking(entry))]
        if not causes:
            return None
        name, cause = causes[0]
        others = f" and {len(causes) - 1} more" if len(causes) > 1 else ""
        return f"lacks the adapter {name!r}{others}: {cause}"


NO_ADAPTERS = HeldAdapters(AdapterList())
