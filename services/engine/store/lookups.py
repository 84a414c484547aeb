"""Searches the store for waiting sequences, each once, and gives up on those whose time has run out."""

from collections.abc import Callable
from dataclasses import dataclass

from transom.services.engine.sequence import Sequence
from transom.services.engine.store.entries import FEWEST_TOKENS, Entries
from transom.services.engine.store.jobs import Driver, Lookup
from transom.services.engine.store.patience import Patience
from transom.services.engine.store.search import Found, Questions, Search
from transom.services.engine.store.totals import Totals
from transom.services.kvcache.keys import Keys
from transom.services.kvcache.layout import Layout

MOST_SEARCHES = 64


@dataclass
class _OpenSearch:
    questions: Questions[Found | None]
    job: Lookup
    wanted_tokens: int
    began_at: float
    deadline: float


@dataclass
class _Inquiry:
    keys: Keys
    """A waiting sequence gets other keys if its KV is to take another path."""
    found: Found | None = None


class Lookups:
    def __init__(
        self, layout: Layout, driver: Driver, patience: Patience, totals: Totals, on_answer: Callable[[], None]
    ) -> None:
        self._layout = layout
        self._driver = driver
        self._patience = patience
        self._totals = totals
        self._on_answer = on_answer
        self._inquiries: dict[Sequence, _Inquiry] = {}
        self._open: dict[Sequence, _OpenSearch] = {}

    @property
    def has_room(self) -> bool:
        return len(self._open) < MOST_SEARCHES

    def must_wait(self, sequence: Sequence, cached_tokens: int, now: float) -> bool:
        """Begin a sequence's search, if it has had none and one is worthwhile. Returns whether it has yet to end."""
        if self._inquiry_of(sequence) is not None:
            return sequence in self._open
        wanted_tokens = sequence.longest_hit - cached_tokens
        if wanted_tokens < FEWEST_TOKENS:
            return False
        if self._patience.is_paused(now):
            self.rule_out(sequence)
            self._totals.lookups["skipped"] += 1
            return False
        if not self.has_room:
            return True

        self.rule_out(sequence)
        entries = Entries(sequence.keys, self._layout)
        questions = Search(entries, cached_tokens, sequence.longest_hit, sequence.indivisible).run()
        deadline = self._patience.set_deadline(wanted_tokens, now)
        search = _OpenSearch(questions, Lookup([]), wanted_tokens, now, deadline)
        self._open[sequence] = search
        self._go_on(sequence, search, None, now)
        return sequence in self._open

    def found_for(self, sequence: Sequence) -> Found | None:
        inquiry = self._inquiry_of(sequence)
        return None if inquiry is None else inquiry.found

    def rule_out(self, sequence: Sequence) -> None:
        """Have a waiting sequence do without the store."""
        self.forget(sequence)
        self._inquiries[sequence] = _Inquiry(sequence.keys)

    def forget(self, sequence: Sequence) -> None:
        self._inquiries.pop(sequence, None)
        self._open.pop(sequence, None)

    def poll(self, now: float) -> None:
        for sequence, search in list(self._open.items()):
            if search.job.has_ended:
                self._go_on(sequence, search, search.job.present, now)
            if sequence in self._open and now >= search.deadline:
                self._totals.lookups["late"] += 1
                self._patience.pause(now)
                self._close(sequence)

    def _inquiry_of(self, sequence: Sequence) -> _Inquiry | None:
        inquiry = self._inquiries.get(sequence)
        return inquiry if inquiry is not None and inquiry.keys is sequence.keys else None

    def _go_on(self, sequence: Sequence, search: _OpenSearch, present: set[bytes] | None, now: float) -> None:
        """Ask the search's next question, or take its result."""
        try:
            keys = next(search.questions) if present is None else search.questions.send(present)
        except StopIteration as end:
            self._inquiries[sequence].found = end.value
            self._totals.lookups["miss" if end.value is None else "hit"] += 1
            self._patience.on_answered(search.wanted_tokens, now - search.began_at, now)
            self._close(sequence)
            return
        search.job = Lookup(keys)
        self._driver.start(search.job)

    def _close(self, sequence: Sequence) -> None:
        del self._open[sequence]
        self._on_answer()
