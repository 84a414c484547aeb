"""Says what is wrong with a fleet, in sentences for its clients and its operator."""

from transom.proto.adapters import BASE
from transom.proto.capabilities import Capability
from transom.services.router.fleet.members.fleet import Fleet
from transom.services.router.fleet.members.member import Member, ready

DEGRADED_FOR_SECONDS = 30.0


def why_unavailable(fleet: Fleet, adapter: bytes = BASE) -> str:
    generations = [member for member, _ in ready(fleet.generations)]
    if generations and not any(member.can_run(adapter) for member in generations):
        return _why_none_can_run(fleet, adapter, generations)
    problems = "; ".join(
        f"{member.url}: {member.problem or 'it does not suit the request'}"
        for member in fleet.generations
        if member.index == 0
    )
    return f"no generation worker is ready ({problems or 'the router has none'})"


def degradations(fleet: Fleet, now: float) -> list[str]:
    """What is wrong with a fleet that may still be serving, in sentences for its operator."""
    found = []
    for worker in fleet.workers:
        members = [worker] if worker.problem else worker.replicas
        found += [f"the {each.name} is not ready: {each.problem}" for each in members if each.problem]
    if fleet.contexts and not ready(fleet.contexts):
        found.append("no context worker is ready, so generation workers prefill")
    falling_back = [
        member.first
        for member, _ in ready(fleet.generations)
        if member.fallback_at is not None and now - member.fallback_at < DEGRADED_FOR_SECONDS
    ]
    for worker in dict.fromkeys(falling_back):
        found.append(f"remote prefills for {worker.url} have failed in the last {DEGRADED_FOR_SECONDS:g} s")
    if fleet.adapters:
        lacks = {member.first: lack for member, _ in ready(fleet.members) if (lack := _describe_lack(fleet, member))}
        found += [f"the {worker.name} {lack}" for worker, lack in lacks.items()]
    return found


def _describe_lack(fleet: Fleet, member: Member) -> str | None:
    assert member.info is not None
    if not member.info.can(Capability.ADAPTERS):
        return "is of a release that cannot run adapters"
    return member.adapters.describe_lack(fleet.adapters)


def _why_none_can_run(fleet: Fleet, adapter: bytes, generations: list[Member]) -> str:
    entry = next((entry for entry in fleet.adapters.values() if entry.digest == adapter), None)
    if entry is None:
        return "the adapter that the request began with has been replaced or unloaded, and no ready worker has it"
    causes = (f"{each.url}: {each.adapters.why_lacking(entry) or 'it has not loaded it'}" for each in generations)
    return f"no ready generation worker has the adapter {entry.name!r} ({'; '.join(causes)})"
