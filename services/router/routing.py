"""What the router knows of its workers, and which ones a request goes to. No I/O, no clock."""

from dataclasses import dataclass

from transom.proto.workers import RoleName, WorkerInfo, difference, pairing_fault


@dataclass(eq=False)
class Member:
    role: RoleName
    url: str
    info: WorkerInfo | None = None
    problem: str | None = "it has not answered yet"
    """Why it gets no requests. None when it is ready."""
    has_answered: bool = False
    load: int = 0
    last_pick: int = 0


class Fleet:
    def __init__(self, config: dict[str, str], context_urls: list[str], generation_urls: list[str]) -> None:
        self._config = config
        self._picks = 0
        self.contexts = [Member("context", url) for url in dict.fromkeys(context_urls)]
        self.generations = [Member("generation", url) for url in dict.fromkeys(generation_urls)]
        self.members = self.contexts + self.generations

    def on_info(self, member: Member, info: WorkerInfo) -> None:
        member.info, member.has_answered = info, True
        self._judge()

    def on_failure(self, member: Member, problem: str) -> None:
        member.info, member.problem = None, problem
        self._judge()

    def pick_generation(self, tokens: int, preferred: Member | None = None) -> Member | None:
        """A ready worker that can hold `tokens`: the preferred one, or else the least loaded."""
        able = [member for member, info in _ready(self.generations) if tokens <= info.max_model_len]
        return preferred if preferred in able else self._pick(able)

    def pick_context(self, generation: WorkerInfo) -> Member | None:
        return self._pick([m for m, info in _ready(self.contexts) if not pairing_fault(generation, info)])

    def longest_request(self) -> int | None:
        """None while no generation worker is ready."""
        return max((info.max_model_len for _, info in _ready(self.generations)), default=None)

    def why_unavailable(self) -> str:
        problems = "; ".join(f"{member.url}: {member.problem}" for member in self.generations)
        return f"no generation worker is ready ({problems})"

    def _pick(self, candidates: list[Member]) -> Member | None:
        member = min(candidates, key=lambda each: (each.load, each.last_pick), default=None)
        if member is not None:
            self._picks += 1
            member.last_pick = self._picks
        return member

    def _judge(self) -> None:
        # Generation workers first: a context worker is judged against those that are ready.
        for member in self.generations + self.contexts:
            if member.info is not None:
                fault = self._fault_in(member, member.info)
                member.problem = fault and f"refused: its {fault}"

    def _fault_in(self, member: Member, info: WorkerInfo) -> str | None:
        if info.role != member.role:
            return f"role is {info.role}, not {member.role}"
        config = {field: value for field, value in info.model.items() if field not in ("dtype", "weights")}
        if fault := difference(self._config, config):
            return fault
        if member.role == "context":
            faults = [pairing_fault(generation, info) for _, generation in _ready(self.generations)]
            return faults[0] if faults and all(faults) else None
        return None


def _ready(members: list[Member]) -> list[tuple[Member, WorkerInfo]]:
    return [(member, member.info) for member in members if member.info is not None and member.problem is None]
