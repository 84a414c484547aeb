"""What a worker says of itself at `GET /info`, and which workers may pair."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from transom.proto.capabilities import BASELINE, Capability
from transom.proto.codec import Message, Seconds
from transom.proto.identity import difference

RoleName = Literal["context", "generation"]


class WorkerStatus(Message):
    """What changes while a worker runs. A cost is 0 until it has been measured."""

    run: str = ""
    """A random name for this start of the worker, by which routers notice a restart."""

    # Its load, and its speed.
    requests: NonNegativeInt = 0
    queued_tokens: NonNegativeInt = 0
    """Those that it has yet to prefill."""
    token_seconds: Seconds = 0.0
    """The time to prefill one token."""
    decode_seconds: Seconds = 0.0
    """The time of one decode step."""
    is_draining: bool = False

    # Its KV cache.
    pool_bytes: NonNegativeInt = 0
    active_bytes: NonNegativeInt = 0
    cached_bytes: NonNegativeInt = 0
    """The part of the pool that no request uses, and that is kept for reuse."""
    next_event: NonNegativeInt = 0
    """The number that its next cache event will have."""

    # Its transfers.
    transports: tuple[str, ...] = ()
    """Those that UCX has used for pages."""
    transferred_bytes: NonNegativeInt = 0
    window_saved_bytes: NonNegativeInt = 0
    """What did not travel, because it was outside its layer's window."""
    sending_seconds: Seconds = 0.0
    """For how long the transferred bytes were in flight."""
    transfer_seconds: Seconds = 0.0
    """The time from the end of a prefill to its commit."""
    remote_prefill_failures: NonNegativeInt = 0


class WorkerInfo(Message):
    """A worker's description of itself. Routers poll it, and pass a context worker's on to generation workers."""

    role: RoleName
    address: bytes
    """The UCX address of its first rank."""
    max_model_len: PositiveInt
    transfer_all_blocks: bool
    model: dict[str, str]
    """The model's identity: everything that decides the values in the KV cache, including weights and dtype."""
    transport: dict[str, str]
    """Everything that both ends of a transfer must agree on before they connect."""
    tokens_per_block: PositiveInt = 32
    other_ranks: tuple[bytes, ...] = ()
    """The addresses of its ranks after the first."""
    status: WorkerStatus = WorkerStatus()
    capabilities: tuple[str, ...] = ()
    """Plain strings, since a later release may list some that this one does not know."""

    @property
    def effective_capabilities(self) -> tuple[str, ...]:
        return self.capabilities or BASELINE[self.role]

    def can(self, capability: Capability) -> bool:
        return capability in self.effective_capabilities


def both_can(one: WorkerInfo, other: WorkerInfo, capability: Capability) -> bool:
    """Whether two peers may use a capability between them."""
    return one.can(capability) and other.can(capability)


def pairing_fault(generation: WorkerInfo, context: WorkerInfo) -> str | None:
    """Why `generation` must not take KV from `context`, if it must not."""
    if not both_can(generation, context, Capability.PAGED_TRANSFER):
        return "capabilities have no form of KV transfer in common with the generation worker's"
    return difference(generation.model, context.model) or difference(generation.transport, context.transport)
