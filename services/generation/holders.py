"""Tells a context worker from whom it can read a prefix of a stream's prompt."""

from transom.proto.capabilities import Capability
from transom.proto.reads import Holder, PeerRead, read_fault
from transom.proto.workers import WorkerInfo
from transom.services.engine.engine import Engine
from transom.services.generation.stream import Stream


def read_for_context(engine: Engine, stream: Stream, context: WorkerInfo) -> PeerRead | None:
    """Name the router's holder, or this worker if it has as much. The router may not have heard of its last reply."""
    read = stream.request.peer_read
    if read is None or not context.can(Capability.PEER_READS):
        return None
    named = [holder for holder in (_own_holding(engine, stream), read.holder) if holder is not None]
    holders = [holder for holder in named if read_fault(context, holder.worker) is None]
    if not holders:
        return None
    return PeerRead(holder=max(holders, key=lambda holder: holder.tokens), is_forced=read.is_forced)


def _own_holding(engine: Engine, stream: Stream) -> Holder | None:
    sequence = stream.sequence
    is_narrowed = stream.kv_path.dtypes != engine.info.local_path.dtypes
    if is_narrowed or sequence.uncached_tokens == len(sequence.tokens):
        return None
    # A context worker leaves out the last token, and has to run the one before.
    limit = len(sequence.tokens) - 2
    hit = engine.cache.planner.match(sequence.keys, limit, None, sequence.indivisible, is_estimate=True)
    return Holder(worker=engine.info, tokens=hit.tokens) if hit.tokens else None
