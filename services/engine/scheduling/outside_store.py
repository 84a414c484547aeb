"""What the scheduler asks of a store outside the worker, if it has one. services/engine/store/ has the rest."""

from typing import Protocol

from transom.services.engine.sequence import Sequence
from transom.services.kvcache.lease import Lease
from transom.services.kvcache.planning import Plan


class OutsideStore(Protocol):
    """A sequence's `cached_tokens` are in the worker's own tiers. Its `offered_tokens` are those, or a peer's."""

    def on_arrival(self, sequence: Sequence) -> None: ...

    def must_wait(self, sequence: Sequence, cached_tokens: int, offered_tokens: int, now: float) -> bool:
        """Whether it has yet to learn what the store has of a sequence. It calls `reconsider` once it has."""

    def plan(self, sequence: Sequence, offered_tokens: int) -> Plan | None:
        """A plan whose missing blocks the store would fill, if that gets the sequence much further."""

    def on_admitted(self, sequence: Sequence, plan: Plan) -> bool:
        """Returns whether the plan is its own. It then advances the sequence in time, or requeues it."""

    def on_released(self, sequence: Sequence, lease: Lease) -> None: ...

    def on_finished(self, sequence: Sequence) -> None: ...
