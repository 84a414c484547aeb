"""Which workers a stream may move to. No I/O, no clock."""

from transom.proto.generate import GenerateRequest
from transom.proto.migration import MoveOffer, migration_fault
from transom.proto.workers import WorkerInfo
from transom.services.router.fleet.members import Member

# Far below the share at which a worker offers streams, so that one which takes a stream does not hand it back.
AMPLE_ROOM_BELOW = 0.7


def suits(target: Member, source: Member, source_info: WorkerInfo, request: GenerateRequest, offer: MoveOffer) -> bool:
    """Whether a worker that could serve the request may also take it over from `source`, whatever its load is."""
    assert target.info is not None
    # A worker's replicas leave together.
    is_same = target.address == source.address if offer.cause == "full-pool" else target.first is source.first
    would_end_sooner = request.is_open_ended and target.info.max_model_len < source_info.max_model_len
    return not is_same and not would_end_sooner and migration_fault(source_info, target.info) is None


def has_ample_room(member: Member, size_bytes: int = 0) -> bool:
    """Whether its pool stays far from full with that much more, and with the moves that its last answer cannot show."""
    counts = member.counts
    unreported_bytes = counts.moving_bytes.total + counts.moved_bytes.total - member.moved_bytes_at_last_answer
    return member.status.active_bytes + unreported_bytes + size_bytes <= AMPLE_ROOM_BELOW * member.status.pool_bytes
