"""A request as a generation worker keeps it, from its arrival to its last token."""

from dataclasses import dataclass, field

from transom.proto.generate import GenerateRequest, Output
from transom.proto.precision import KvPath
from transom.proto.prompt import Prompt
from transom.proto.workers import WorkerInfo
from transom.services.engine.sequence import Sequence
from transom.services.generation.outlet import Outlet
from transom.transceiver.incoming import IncomingTransfer


@dataclass
class Stream:
    request: GenerateRequest
    outlet: Outlet
    id: int
    """Its name among the streams of its outlet."""
    prompt: Prompt
    """It shares its tokens with the sequence, so they grow with the reply."""
    sequence: Sequence
    kv_path: KvPath
    """The one that its sequence's keys are for."""
    arrived_at: float
    has_sampled: bool = False

    # The receiver keeps the rest.
    contexts_left: list[WorkerInfo] = field(default_factory=list)
    """The context workers that have not been asked yet."""
    obstacle: str | None = None
    """Why no context worker can be asked, though the router wanted one to be."""
    transfer: IncomingTransfer | None = None
    remote_prefill_seconds: float = 0.0
    transfer_seconds: float | None = None
    """The part of a committed transfer that its prefill did not overlap."""

    # For moving it to another worker.
    ticket: int | None = None
    """Set once it has been offered."""
    is_asked_to_move: bool = False
    late_handovers: int = 0
    admitted_length: int = 0
    """How many tokens it had when it last got its blocks."""

    @property
    def has_its_kv(self) -> bool:
        """After a preemption it has a slot as soon as the step that restores its KV is queued, which is too soon."""
        return self.sequence.slot is not None and len(self.sequence.tokens) > self.admitted_length

    def emit(self, output: Output) -> None:
        self.outlet.send(self.id, output)
