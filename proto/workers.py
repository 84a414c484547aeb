"""What a worker says of itself at `GET /info`, and which workers may pair."""

from operator import not_
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from transom.proto.capabilities import BASELINE, Capability
from transom.proto.codec import Message, Seconds
from transom.proto.identity import difference
from transom.proto.precision import EXACT, KV_DTYPES, KvPath, is_exact, link_dtype

RoleName = Literal["context", "generation"]

ROLE_PATH = "/role"
"""Takes and returns JSON such as `{"role": "context"}`. A refusal is a `Failure`."""

MOST_REPLICAS = 256
MOST_IDENTITY_CHARS = 256

_KV_CACHE_DTYPE = "kv_cache_dtype"
_SHARDING = "sharding"


class ReadRates(Message):
    """What it costs a worker to read a prefix from a peer."""

    latency_seconds: Seconds
    byte_seconds: Seconds
    block_bytes: dict[str, NonNegativeInt]
    """By the label of each group, for all ranks together."""


class WorkerStatus(Message):
    """What changes while a worker runs. A cost is 0 until it has been measured."""

    run: str = ""
    """A random name for this start of the worker, by which routers notice a restart. Its replicas all have the same."""

    # Its load, and its speed.
    requests: NonNegativeInt = 0
    queued_tokens: NonNegativeInt = 0
    """Those that it has yet to prefill."""
    token_seconds: Seconds = 0.0
    """The time to prefill one token."""
    decode_seconds: Seconds = 0.0
    """The time of one decode step."""
    prefill_seconds: Seconds = Field(default=0.0, exclude_if=not_)
    """The time of all its steps with a prefill, in this run."""
    decode_share: float = Field(default=0.0, ge=0, le=1, exclude_if=not_)
    """How much of its pool, or else of its batch, the sequences that it is decoding take."""
    is_draining: bool = False
    role_changes: NonNegativeInt = Field(default=0, exclude_if=not_)
    """How often it has changed role in this run."""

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
    read_rates: ReadRates | None = Field(default=None, exclude_if=lambda rates: rates is None)

    # Its LoRA adapters.
    adapter_revision: NonNegativeInt = Field(default=0, exclude_if=not_)
    """That of its `AdapterList`."""
    adapters_in_slots: tuple[bytes, ...] = Field(default=(), exclude_if=not_)
    """The digests of those that are on its device."""


class ReplicaAddress(Message):
    """Where one of a worker's data-parallel replicas serves the routes of a worker."""

    port: int = Field(ge=1, le=65535)
    host: str = Field(default="", pattern=r"^[0-9A-Fa-f.:]{0,45}$")
    """An IP address. It is empty on the worker's first machine, whose address only the one who asks can know."""


class DrafterInfo(Message):
    """A drafter that keeps KV of its own."""

    identity: str = Field(min_length=1, max_length=MOST_IDENTITY_CHARS)
    """A digest of all that decides the values of its KV, beside the target: its method, config and weights."""
    looks_ahead: bool
    """Whether its row for a token depends on the following token, so that block keys must cover that."""


class WorkerInfo(Message):
    """A worker's description of itself. Routers poll it, and pass a context worker's on to generation workers.

    Each data-parallel replica has one of its own, in which it describes only itself.
    """

    role: RoleName
    """The one that it has now. One that can change lists the capabilities of both."""
    address: bytes
    """The UCX address of its first rank."""
    max_model_len: PositiveInt
    transfer_all_blocks: bool
    model: dict[str, str]
    """The model's identity: all that decides the values of its exact KV, including weights and dtype."""
    transport: dict[str, str]
    """Everything that both ends of a transfer must agree on before they connect. See `transport_settings`."""
    tokens_per_block: PositiveInt = 32
    other_ranks: tuple[bytes, ...] = ()
    """The addresses of its ranks after the first."""
    status: WorkerStatus = WorkerStatus()
    capabilities: tuple[str, ...] = ()
    """Plain strings, since a later release may list some that this one does not know."""
    transfer_dtype: str = Field(default=EXACT, exclude_if=is_exact)
    """The type in which it would like exact KV to cross the link."""
    other_replicas: tuple[ReplicaAddress, ...] = Field(
        default=(), max_length=MOST_REPLICAS - 1, exclude_if=lambda replicas: not replicas
    )
    """Only the first replica lists them. A router that does not know of them uses that one alone."""
    drafter: DrafterInfo | None = Field(default=None, exclude_if=lambda drafter: drafter is None)
    """It is in the worker's keys, but not in `model`, since workers pair whatever their drafters are."""
    why_role_is_fixed: str = Field(default="", max_length=MOST_IDENTITY_CHARS, exclude_if=not_)
    """Why it does not list `Capability.ROLE_CHANGE`, unless that is because its release is too old."""

    @property
    def kv_cache_dtype(self) -> str:
        return self.transport.get(_KV_CACHE_DTYPE, EXACT)

    @property
    def sharding(self) -> str:
        """Its `Sharding.announcement`, which is empty under plain tensor parallelism."""
        return self.transport.get(_SHARDING, "")

    @property
    def local_path(self) -> KvPath:
        """The path of the KV that it computes by itself."""
        return KvPath.local(self.kv_cache_dtype)

    @property
    def looks_ahead(self) -> bool:
        return self.drafter is not None and self.drafter.looks_ahead

    def scope(self, path: KvPath) -> bytes:
        """The digest at which the keys of the KV that it keeps from some path begin. No two paths share a key."""
        return path.scope(with_drafter(self.model, self.drafter, path.lacks_draft))

    @property
    def effective_capabilities(self) -> tuple[str, ...]:
        return self.capabilities or BASELINE[self.role]

    def can(self, capability: Capability) -> bool:
        return capability in self.effective_capabilities


def with_drafter(model: dict[str, str], drafter: DrafterInfo | None, lacks_draft: bool = False) -> dict[str, str]:
    """The identity of all that a worker's blocks hold."""
    if drafter is None:
        return model
    return model | {"drafter": drafter.identity, "draft_kv": "zeros" if lacks_draft else "filled"}


def transport_settings(link_settings: dict[str, str], kv_cache_dtype: str, sharding: str = "") -> dict[str, str]:
    """What a worker gives as its `transport`.

    The type of an 8-bit pool, and a sharding with stages or stripes, are among them because every release compares
    these, and passes them on. So a worker or router that cannot know of them refuses to pair, and says why.
    """
    settings = dict(link_settings)
    if not is_exact(kv_cache_dtype):
        settings[_KV_CACHE_DTYPE] = kv_cache_dtype
    if sharding:
        settings[_SHARDING] = sharding
    return settings


def both_can(one: WorkerInfo, other: WorkerInfo, capability: Capability) -> bool:
    """Whether two peers may use a capability between them."""
    return one.can(capability) and other.can(capability)


def pairing_fault(generation: WorkerInfo, context: WorkerInfo) -> str | None:
    """Why `generation` must not take KV from `context`, if it must not."""
    if not both_can(generation, context, Capability.PAGED_TRANSFER):
        return "capabilities have no form of KV transfer in common with the generation worker's"
    may_differ = {_KV_CACHE_DTYPE: EXACT, _SHARDING: ""}
    return (
        difference(generation.model, context.model)
        or _conversion_fault(generation, context)
        or _sharding_fault(generation, context)
        or difference(generation.transport | may_differ, context.transport | may_differ)
    )


def copying_fault(receiver: WorkerInfo, sender: WorkerInfo) -> str | None:
    """Why `receiver` cannot take KV from `sender` unchanged, as a migration and a read must, if it cannot."""
    if sender.kv_cache_dtype != receiver.kv_cache_dtype:
        return f"kv_cache_dtype is {sender.kv_cache_dtype}, not {receiver.kv_cache_dtype}"
    return pairing_fault(receiver, sender)


def _sharding_fault(generation: WorkerInfo, context: WorkerInfo) -> str | None:
    is_plain = not (generation.sharding or context.sharding)
    if is_plain or both_can(generation, context, Capability.SHARDED_TRANSFER):
        return None
    too_old = "too old for a transfer with pipeline or context parallelism"
    if context.sharding and not context.capabilities:  # Every release that has shardings lists its capabilities.
        return f"capabilities were dropped by the router, which is {too_old}"
    return f"release or the generation worker's is {too_old}"


def _conversion_fault(generation: WorkerInfo, context: WorkerInfo) -> str | None:
    ours, theirs = generation.kv_cache_dtype, context.kv_cache_dtype
    if ours == theirs:
        return None
    if both_can(generation, context, Capability.NARROW_TRANSFER) and ours in KV_DTYPES and theirs in KV_DTYPES:
        return None
    return f"kv_cache_dtype is {theirs}, not {ours}, and one of the two workers is too old to convert between those"


def kv_path(generation: WorkerInfo, context: WorkerInfo) -> KvPath:
    """How KV travels between two workers that may pair.

    An 8-bit pool decides the link's type, the sender's before the receiver's, so that the link adds no rounding of its
    own. Between exact pools --transfer-dtype does, the receiver's before the sender's.
    """
    lacks_draft = generation.drafter not in (None, context.drafter)
    if not both_can(generation, context, Capability.NARROW_TRANSFER):
        return generation.local_path._replace(lacks_draft=lacks_draft)
    sender, receiver = context.kv_cache_dtype, generation.kv_cache_dtype
    link = link_dtype(sender, receiver, generation.transfer_dtype, context.transfer_dtype)
    return KvPath(sender, link, receiver, lacks_draft)
