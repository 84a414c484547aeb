"""What a worker says of itself at `GET /info`, and which workers may pair."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from transom.proto.codec import Message, Seconds
from transom.proto.identity import difference

RoleName = Literal["context", "generation"]


class WorkerStatus(Message):
    """What changes while a worker runs. A cost is 0 until it has been measured."""

    run: str = ""
    next_event: NonNegativeInt = 0
    is_draining: bool = False
    requests: NonNegativeInt = 0
    queued_tokens: NonNegativeInt = 0
    remote_prefill_failures: NonNegativeInt = 0
    token_seconds: Seconds = 0.0
    """Of prefill."""
    decode_seconds: Seconds = 0.0
    transfer_seconds: Seconds = 0.0
    """From the end of a prefill to its commit."""
    pool_bytes: NonNegativeInt = 0
    active_bytes: NonNegativeInt = 0
    cached_bytes: NonNegativeInt = 0
    transferred_bytes: NonNegativeInt = 0
    window_saved_bytes: NonNegativeInt = 0
    sending_seconds: Seconds = 0.0
    """For how long the transferred bytes were in flight."""
    transports: tuple[str, ...] = ()


class WorkerInfo(Message):
    role: RoleName
    address: bytes
    max_model_len: PositiveInt
    transfer_all_blocks: bool
    model: dict[str, str]
    """Everything that decides the values in the KV cache: config, weights and dtype."""
    transport: dict[str, str]
    """Everything that both ends of a transfer must agree on before they connect."""
    tokens_per_block: PositiveInt = 32
    other_ranks: tuple[bytes, ...] = ()
    """The addresses of its ranks after the first."""
    status: WorkerStatus = WorkerStatus()


def pairing_fault(generation: WorkerInfo, context: WorkerInfo) -> str | None:
    """Why `generation` must not take KV from `context`, if it must not."""
    return difference(generation.model, context.model) or difference(generation.transport, context.transport)
