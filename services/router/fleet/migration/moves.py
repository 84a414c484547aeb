"""Decides when and where one choice's stream moves, and when its target takes over. No I/O, no clock.

While a stream moves it has two attempts. The source's goes on as ever, and the target's outputs are held:

    source    tokens ... MoveOffer ... tokens ....................... MovedOut(n)
                             |                                            |
    router                 begin                                      TAKE_OVER
                             |                                            |
    target                request .......... MovedIn(n) ... tokens (held) | tokens ...

MovedOut and MovedIn can come in either order. If the move fails before MovedOut, the source just goes on, and the move
is tried again after a pause. If it fails later, the stream fails over from the tokens so far, and is no suspect.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from transom.proto.generate import Failure, Output
from transom.proto.migration import MoveCause, MovedIn, MovedOut, MoveOffer, MoveOutcome, MoveSource
from transom.proto.workers import WorkerInfo
from transom.services.router.fleet.caches.estimate import CacheEstimate
from transom.services.router.fleet.failover import Failover
from transom.services.router.fleet.members import Member
from transom.services.router.fleet.migration.targets import has_ample_room, suits
from transom.services.router.fleet.routing import Placement, Routing

MOST_FAILED_MOVES = 8
# The request may be what kills its targets, and quarantine lets it cost no more.
MOST_LOST_TARGETS = 2
FIRST_RETRY_SECONDS = 0.2
"""It doubles with each failure, so the tries span most of a drain, in which a full target may get room."""
AWAIT_TARGET_SECONDS = 0.1
MOST_HELD_OUTPUTS = 4096


class Next(Enum):
    """What the caller must do after an event."""

    WAIT = auto()
    TAKE_OVER = auto()
    """The target's attempt is now the `Failover`'s current one. Treat `take_held()`, and all after, as its outputs."""
    STAY = auto()
    """Close the target's attempt. The source's goes on."""
    FAIL_OVER = auto()
    """Close the target's attempt, if there is one. The source's has ended, so ask the `Failover` for another."""


@dataclass
class _Move:
    offer: MoveOffer
    placement: Placement
    target_info: WorkerInfo
    has_left: bool = False
    arrived_length: int | None = None


@dataclass
class _Offer:
    """The source's last offer, and the tries at moving for its cause."""

    message: MoveOffer
    next_try_at: float
    is_open: bool = True
    failed_targets: list[Member] = field(default_factory=list)


class Moves:
    """The moves of one choice. Like the source, the target has the stream in its load while one is under way.

    Call `begin` at `next_try_at`, and `end` whenever the current attempt ends other than by MovedOut.
    """

    def __init__(
        self, routing: Routing, failover: Failover, report: Callable[[MoveCause, MoveOutcome], None] = lambda *_: None
    ) -> None:
        self._routing = routing
        self._failover = failover
        self._report = report
        self._offer: _Offer | None = None
        self._move: _Move | None = None
        self._held: list[Output] = []
        self._lost_targets = 0

    # Before a move

    def on_offer(self, offer: MoveOffer, now: float) -> None:
        """A later offer replaces an earlier one, as when a full worker begins to drain."""
        if self._offer is None or self._offer.message.cause != offer.cause:
            self._offer = _Offer(offer, next_try_at=now)
        else:
            self._offer.message = offer
            self._offer.is_open = True

    @property
    def next_try_at(self) -> float | None:
        """When to call `begin`. None while there is nothing to try."""
        offer = self._offer
        if offer is None or not offer.is_open or self._move is not None:
            return None
        has_given_up = len(offer.failed_targets) >= MOST_FAILED_MOVES or self._lost_targets >= MOST_LOST_TARGETS
        return None if has_given_up else offer.next_try_at

    def begin(self, now: float) -> Placement | None:
        """Place the attempt at a target. None if the stream cannot move now."""
        offer = self._offer
        if offer is None or self.next_try_at is None or now < self.next_try_at:
            return None
        # A pool may soon have room again. If it has none, its worker repeats the offer.
        offer.is_open = offer.message.cause != "full-pool"
        # A trial must stay on its worker, which has no other, or a death would have two requests to blame.
        if self._failover.is_decoding and self._failover.suspect is None:
            self._move = self._place(offer)
        if self._move is None:
            offer.next_try_at = now + AWAIT_TARGET_SECONDS
            return None
        return self._move.placement

    def _place(self, offer: _Offer) -> _Move | None:
        message = offer.message
        source, source_info = self._failover.worker
        request = self._failover.next_request()
        able = self._routing.able_workers(request, source_info.model)
        suitable = [each for each in able if suits(each, source, source_info, request, message)]
        estimate = CacheEstimate(request, self._routing.specs, contexts=())
        # Hashing the prompt is the slow part, and other processes need not wait for it.
        for member in _with_room(suitable, message):
            estimate.uncached_tokens(member)

        with self._routing.fleet.counts.exclusive():
            targets = _with_room(suitable, message)
            if not targets:
                return None
            targets = [each for each in targets if each not in offer.failed_targets] or targets
            targets = [each for each in targets if has_ample_room(each, message.size_bytes)] or targets
            target = self._routing.best_of(targets, estimate)
            target.counts.requests.add(1)
            target.counts.moving_bytes.add(message.size_bytes)
        assert target.info is not None
        move_source = MoveSource(worker=source_info, ticket=message.ticket, path=message.path)
        request = request.for_worker(target.info).model_copy(update={"source": move_source})
        return _Move(message, Placement(target, request, prefiller=target, prefill_tokens=0), target.info)

    # During a move

    def on_moved_out(self, moved: MovedOut) -> Next:
        """The source has ended its attempt, after all its tokens."""
        self._offer = None
        self._failover.end()
        if self._move is None:
            return Next.FAIL_OVER  # Its target has failed just too late.
        self._move.has_left = True
        if moved.end_length != self._failover.length:
            self._close("failed_over")
            return Next.FAIL_OVER
        return self._take_over_if_agreed()

    def on_target_output(self, output: Output, now: float) -> Next:
        """Take anything that the target sends before it has taken over."""
        move = self._move
        assert move is not None
        if move.arrived_length is None and isinstance(output, MovedIn):
            move.arrived_length = output.start_length
            return self._take_over_if_agreed()
        if move.arrived_length is None or isinstance(output, Failure) or len(self._held) >= MOST_HELD_OUTPUTS:
            return self.on_target_ended(now)
        self._held.append(output)
        return Next.WAIT

    def on_target_lost(self, now: float) -> Next:
        assert self._move is not None
        self._move.placement.generation.losses.add(1)
        self._lost_targets += 1
        return self.on_target_ended(now)

    def on_target_ended(self, now: float) -> Next:
        """The target's attempt is over before it has taken over."""
        move = self._move
        assert move is not None
        if move.has_left:
            self._close("failed_over")
            return Next.FAIL_OVER
        offer = self._offer
        assert offer is not None
        offer.next_try_at = now + FIRST_RETRY_SECONDS * 2 ** len(offer.failed_targets)
        offer.failed_targets.append(move.placement.generation)
        self._close("failed")
        return Next.STAY

    def _take_over_if_agreed(self) -> Next:
        move = self._move
        assert move is not None
        if not move.has_left or move.arrived_length is None:
            return Next.WAIT
        if move.arrived_length != self._failover.length:
            self._close("failed_over")
            return Next.FAIL_OVER
        self._failover.take_over(move.placement, move.target_info)
        move.placement.generation.counts.moved_bytes.add(move.offer.size_bytes)
        self._close("moved")
        return Next.TAKE_OVER

    # After a move

    def take_held(self) -> list[Output]:
        held, self._held = self._held, []
        return held

    def end(self) -> None:
        """The offer ends with its attempt, and so does a move that is under way. The caller closes its target's."""
        self._offer = None
        if self._move is not None:
            self._close("cancelled")

    def _close(self, outcome: MoveOutcome) -> None:
        move, self._move = self._move, None
        assert move is not None
        counts = move.placement.generation.counts
        counts.requests.add(-1)
        counts.moving_bytes.add(-move.offer.size_bytes)
        if outcome != "moved":
            self._held.clear()
        self._report(move.offer.cause, outcome)


def _with_room(members: list[Member], offer: MoveOffer) -> list[Member]:
    """A worker that is leaving takes any target. One that is only full must not make another so."""
    if offer.cause != "full-pool":
        return members
    return [member for member in members if has_ample_room(member, offer.size_bytes) and not member.has_trial]
