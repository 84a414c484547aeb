"""What a worker can do, so that workers and routers of different releases can share a fleet.

A worker lists its capabilities in `WorkerInfo`. A new message, or a new form of an old one, gets a capability here,
and is used only between peers that both list it. Names that a release does not know are ignored.
"""

from enum import StrEnum


class Capability(StrEnum):
    """The values are on the wire, so they never change."""

    PREFILL = "prefill"
    """It answers a RequestInfo by prefilling the prompt and sending its KV."""
    GENERATE = "generate"
    """It serves `POST /generate`."""
    CHANNEL = "channel"
    """It serves `POST /channel`, which carries all of a router's streams."""
    PAGED_TRANSFER = "paged-transfer"
    """It can move KV as one UCX message for each page, or slice of a page."""
    PACKED_TRANSFER = "packed-transfer"
    """It can also move many pages or slices in one UCX message, and answer a ReadOffer."""
    NARROW_TRANSFER = "narrow-transfer"
    """It can convert KV to and from 8-bit rows on the link, and keeps such KV apart from exact KV."""
    SHARDED_TRANSFER = "sharded-transfer"
    """It can move KV between replicas of which one or both have stages or stripes."""
    IMAGES = "images"
    """It has loaded the model's vision tower, and takes prompts with tiles."""
    ADAPTERS = "adapters"
    """It serves `/adapters`, and runs a prompt with the LoRA adapter that it names, or else refuses it."""
    RETENTION = "retention"
    """Its cache honours a request's `retention`."""
    CACHE_RESET = "cache-reset"
    """It serves `POST /reset_prefix_cache`."""
    MIGRATION = "migration"
    """It offers streams that may move, hands them over with their KV, and takes them over from other workers."""
    PEER_READS = "peer-reads"
    """It answers a PrefixRequest out of its cache, and reads the prefix that a request's `PeerRead` names."""
    ROLE_CHANGE = "role-change"
    """It takes the other role at `POST /role`, and serves the work of both whichever it has."""


# Workers of the first release list nothing, and its routers drop the list when they pass a WorkerInfo on.
# So an empty list stands for what every worker of that role can do.
BASELINE = {
    "context": (Capability.PREFILL, Capability.PAGED_TRANSFER),
    "generation": (Capability.GENERATE, Capability.PAGED_TRANSFER),
}
