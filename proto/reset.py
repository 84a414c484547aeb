"""`POST /reset_prefix_cache` on a worker. Operators call it too, so its reply is JSON."""

from pydantic import NonNegativeInt

from transom.proto.codec import Message

RESET_PATH = "/reset_prefix_cache"


class CacheReset(Message):
    """What all replicas of a worker have dropped."""

    success: bool = True
    """False if some replica did not answer in time."""
    dropped_blocks: dict[str, NonNegativeInt]
    """By tier."""
    blocks_in_use: NonNegativeInt
    """Running requests and transfers keep these until they end. No other request will reuse them."""


def refusal(reset_running_requests: bool, reset_external: bool) -> str | None:
    """Why a reset with vLLM's options is refused, if it is."""
    if reset_running_requests:
        return "reset_running_requests is not supported: running requests go on, and their KV is never reused"
    if reset_external:
        return "reset_external is not supported, since other fleets may share the store: empty it with its own tools"
    return None
