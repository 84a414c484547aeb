"""The sequences that a scheduler has, by their state."""

from bisect import insort
from operator import attrgetter

from transom.services.engine.sequence import Sequence, State


class Queues:
    """Each queue is ordered by arrival."""

    def __init__(self) -> None:
        self.waiting: list[Sequence] = []
        self.receiving: list[Sequence] = []
        self.running: list[Sequence] = []
        self.prefilling: list[Sequence] = []
        """The running sequences that have not joined the decode batch."""
        self._by_state = {State.WAITING: self.waiting, State.RECEIVING: self.receiving, State.RUNNING: self.running}
        self._arrivals = 0

    def add(self, sequence: Sequence) -> None:
        self._arrivals += 1
        sequence.arrival = self._arrivals
        self.waiting.append(sequence)

    def move(self, sequence: Sequence, state: State) -> None:
        if sequence.state in self._by_state:
            self._by_state[sequence.state].remove(sequence)
        if sequence in self.prefilling:
            self.prefilling.remove(sequence)

        sequence.state = state
        if state in self._by_state:
            insort(self._by_state[state], sequence, key=attrgetter("arrival"))
        if state is State.RUNNING:
            insort(self.prefilling, sequence, key=attrgetter("arrival"))
