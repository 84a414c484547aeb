"""What the router knows of its workers. No I/O, no clock."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from transom.proto.identity import difference
from transom.proto.workers import RoleName, WorkerInfo, WorkerStatus, pairing_fault

DEGRADED_FOR_SECONDS = 30.0


@dataclass(eq=False)
class Member:
    role: RoleName
    address: str
    """Where the router connects."""
    url: str
    """As users know it: a name, while that stands for this worker alone."""
    info: WorkerInfo | None = None
    problem: str | None = "it has not answered yet"
    """Why it gets no requests. None when it is ready."""
    has_answered: bool = False
    requests: int = 0
    queued_tokens: int = 0
    """This and `requests` are from this router, and the next two from others, as of the last answer."""
    foreign_requests: int = 0
    foreign_tokens: int = 0
    last_pick: int = 0
    fallback_at: float | None = None
    blocks: defaultdict[str, set[bytes]] = field(default_factory=lambda: defaultdict(set))
    """By window, the keys in its cache, as of event `next_event` of its run `run`."""
    run: str = ""
    next_event: int = 0

    @property
    def load(self) -> int:
        return self.requests + self.foreign_requests

    @property
    def backlog(self) -> int:
        return self.queued_tokens + self.foreign_tokens

    @property
    def status(self) -> WorkerStatus:
        assert self.info is not None
        return self.info.status

    def on_events(self, run: str, next_event: int, is_snapshot: bool, events: Iterable[tuple[str, str, bytes]]) -> None:
        if is_snapshot:
            self.blocks.clear()
        for kind, window, key in events:
            (self.blocks[window].discard if kind == "removed" else self.blocks[window].add)(key)
        self.run, self.next_event = run, next_event


class Fleet:
    def __init__(self, config: dict[str, str]) -> None:
        self._config = config
        self.contexts: list[Member] = []
        self.generations: list[Member] = []

    @property
    def members(self) -> list[Member]:
        return self.contexts + self.generations

    def of_role(self, role: RoleName) -> list[Member]:
        return self.contexts if role == "context" else self.generations

    def set_members(self, role: RoleName, urls: Mapping[str, str]) -> None:
        """`urls` are by address. Workers that stay keep their state."""
        known = {member.address: member for member in self.of_role(role)}
        self.of_role(role)[:] = [known.get(address) or Member(role, address, url) for address, url in urls.items()]
        for member in self.of_role(role):
            member.url = urls[member.address]
        self._judge()

    def on_info(self, member: Member, info: WorkerInfo, now: float) -> None:
        before, status = member.info, info.status
        if before is not None and status.remote_prefill_failures > before.status.remote_prefill_failures:
            member.fallback_at = now
        if status.run != member.run:
            member.on_events("", 0, True, ())
        member.info, member.has_answered = info, True
        member.foreign_requests = max(0, status.requests - member.requests)
        member.foreign_tokens = max(0, status.queued_tokens - member.queued_tokens)
        if before is None or (before.status.run, before.status.is_draining) != (status.run, status.is_draining):
            self._judge()

    def on_failure(self, member: Member, problem: str) -> None:
        was_known, member.info, member.problem = member.info is not None, None, problem
        if was_known:
            self._judge()

    def longest_request(self) -> int | None:
        """None while no generation worker is ready."""
        return max((info.max_model_len for _, info in ready(self.generations)), default=None)

    def why_unavailable(self) -> str:
        problems = "; ".join(
            f"{member.url}: {member.problem or 'it does not suit the request'}" for member in self.generations
        )
        return f"no generation worker is ready ({problems})"

    def degradations(self, now: float) -> list[str]:
        found = [
            f"the {each.role} worker at {each.url} is not ready: {each.problem}"
            for each in self.members
            if each.problem
        ]
        generations = ready(self.generations)
        if self.contexts and not ready(self.contexts):
            found.append("no context worker is ready, so generation workers prefill")
        for member, info in generations:
            if member.fallback_at is not None and now - member.fallback_at < DEGRADED_FOR_SECONDS:
                found.append(f"remote prefills for {member.url} have failed in the last {DEGRADED_FOR_SECONDS:g} s")
            if fault := difference(generations[0][1].model, info.model):
                found.append(f"streams cannot move between {generations[0][0].url} and {member.url}, whose {fault}")
        return found

    def _judge(self) -> None:
        # Generation workers first: a context worker is judged against those that are ready.
        for member in self.generations + self.contexts:
            if member.info is not None:
                fault = self._fault_in(member, member.info)
                member.problem = (
                    "it is draining" if member.info.status.is_draining else fault and f"refused: its {fault}"
                )

    def _fault_in(self, member: Member, info: WorkerInfo) -> str | None:
        if info.role != member.role:
            return f"role is {info.role}, not {member.role}"
        config = {name: value for name, value in info.model.items() if name not in ("dtype", "weights")}
        if fault := difference(self._config, config):
            return fault
        if member.role == "context":
            for _, generation in ready(self.generations):
                if not (fault := pairing_fault(generation, info)):
                    break
        return fault


def ready(members: list[Member]) -> list[tuple[Member, WorkerInfo]]:
    return [(member, member.info) for member in members if member.info is not None and member.problem is None]
