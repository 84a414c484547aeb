"""What a worker says of itself at `GET /info`, and which workers may pair."""

from typing import Literal

from pydantic import PositiveInt

from transom.proto.codec import Message

RoleName = Literal["context", "generation"]


class WorkerInfo(Message):
    role: RoleName
    address: bytes
    max_model_len: PositiveInt
    transfer_all_blocks: bool
    model: dict[str, str]
    """Everything that decides the values in the KV cache: config, weights and dtype."""
    transport: dict[str, str]
    """Everything that both ends of a transfer must agree on before they connect."""


def difference(ours: dict[str, str], theirs: dict[str, str]) -> str | None:
    """Name the first field that the two disagree on, with both values."""
    for field in ours | theirs:
        if theirs.get(field) != ours.get(field):
            return f"{field} is {theirs.get(field, 'unset')}, not {ours.get(field, 'unset')}"
    return None


def pairing_fault(generation: WorkerInfo, context: WorkerInfo) -> str | None:
    """Why `generation` must not take KV from `context`, if it must not."""
    return difference(generation.model, context.model) or difference(generation.transport, context.transport)
