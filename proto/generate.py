"""What the router asks of a generation worker, and the stream of outputs that comes back.

They are the bodies of a `POST /generate`, or travel on a channel with other streams.
"""

from collections.abc import Iterator
from operator import not_
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt

from transom.proto.adapters import BASE, DigestOrBase
from transom.proto.capabilities import Capability
from transom.proto.codec import (
    MAX_MESSAGE_BYTES,
    MAX_REQUEST_VALUES,
    Message,
    ParentId,
    Priority,
    ProtocolError,
    RequestId,
    encode,
)
from transom.proto.images import MAX_TILES, Tile
from transom.proto.migration import MovedIn, MovedOut, MoveOffer, MoveSource
from transom.proto.prompt import Prompt
from transom.proto.reads import PeerRead
from transom.proto.retention import Ranges
from transom.proto.tokens import BYTES_PER_TOKEN, TokenBytes, token_buffer
from transom.proto.workers import WorkerInfo

MAX_TOP_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024
MAX_CONTEXTS = 16
FRAME_HEADER_BYTES = 4
KEEP_ALIVE_SECONDS = 2.0

FinishReason = Literal["stop", "length"]
Bias = Annotated[float, Field(ge=-100, le=100)]


class Sampling(Message):
    """Random numbers come from (seed, choice, position), so any worker gets the same ones."""

    seed: Annotated[int, Field(ge=0, lt=1 << 64)]
    choice: NonNegativeInt = 0
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=0, lt=1 << 31)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    logit_bias: tuple[tuple[int, Bias], ...] = Field(default=(), max_length=MAX_LISTED_TOKENS)
    stop_tokens: tuple[int, ...] = Field(default=(), max_length=2 * MAX_LISTED_TOKENS)
    """The client's, and then the model's."""
    min_tokens: NonNegativeInt = 0
    """No stop token is sampled until this many tokens have been."""
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0


class GenerateRequest(Message):
    """Asks for one choice of a reply. It holds all that is needed to continue the reply on any worker."""

    max_values = MAX_REQUEST_VALUES

    prompt: TokenBytes
    generated: TokenBytes = b""
    """Tokens that the client already has. They count towards `max_tokens`."""
    max_tokens: NonNegativeInt
    """Even with 0 the stream ends in a token, which the router drops."""
    sampling: Sampling
    grammar: str | None = None
    """In llguidance's Lark dialect."""
    is_grammar_optional: bool = False
    """The client was promised no grammar. If it cannot be enforced, the reply goes on without it."""
    score_prompt: bool = False
    request_id: RequestId = ""
    salt: bytes = b""
    """Only requests with the same salt share KV."""
    remote_prefill: bool = False
    """The fleet has context workers, so the worker should consider asking one."""
    max_local_prefill: NonNegativeInt = 0
    """With at most this many uncached tokens, the worker prefills by itself even so."""
    max_local_turn: NonNegativeInt = 0
    """Unless 0, it replaces `max_local_prefill` for a prompt that resumes from a state which no context worker has."""
    contexts: tuple[WorkerInfo, ...] = Field(default=(), max_length=MAX_CONTEXTS)
    """The context workers to ask, in turn. It is empty if the router knows of none that is ready."""
    is_open_ended: bool = False
    """The client gave no `max_tokens`, so the reply may also end at the worker's own limit."""
    priority: Priority = 0
    parent_id: ParentId = b""
    reports_lost_context: bool = False
    """If a context worker is lost under it, end the stream with `Failure.lost_context` rather than try another."""
    trial_tokens: NonNegativeInt = 0
    """Other requests wait in quarantine until it has this many more tokens. So it goes first, and may preempt."""
    tiles: tuple[Tile, ...] = Field(default=(), max_length=MAX_TILES, exclude_if=not_)
    """Only for workers that list `Capability.IMAGES`. Any other would skip them, and answer as if to blanks."""
    adapter: DigestOrBase = Field(default=BASE, exclude_if=not_)
    """Only for workers that list `Capability.ADAPTERS`. Any other would skip it, and answer with the base model."""
    retention: Ranges = Field(default=(), exclude_if=not_)
    """Only for workers that list `Capability.RETENTION`."""
    peer_read: PeerRead | None = Field(default=None, exclude_if=lambda read: read is None)
    can_move: bool = Field(default=False, exclude_if=not_)
    """The router takes a MoveOffer for it. Only on a channel, and for workers that list `Capability.MIGRATION`."""
    source: MoveSource | None = Field(default=None, exclude_if=lambda source: source is None)
    """The worker is to take the stream over from there, or else fail. Likewise."""

    def for_worker(self, worker: WorkerInfo) -> Self:
        """Leave out the wishes that a worker cannot read, and that no answer depends on."""
        if self.retention and not worker.can(Capability.RETENTION):
            return self.model_copy(update={"retention": ()})
        return self

    def prompt_so_far(self) -> Prompt:
        """The prompt, followed by the tokens that the client already has."""
        return Prompt(token_buffer(self.prompt + self.generated), self.salt, self.tiles, self.adapter)

    @property
    def prompt_length(self) -> int:
        return len(self.prompt) // BYTES_PER_TOKEN

    @property
    def generated_length(self) -> int:
        return len(self.generated) // BYTES_PER_TOKEN

    @property
    def length_so_far(self) -> int:
        return self.prompt_length + self.generated_length

    @property
    def needs_prompt_scores(self) -> bool:
        """The scores come before the first token, so a reply that has begun has them already."""
        return self.score_prompt and not self.generated

    @property
    def needed_length(self) -> int:
        """The lowest `max_model_len` with which a worker can take this request."""
        if self.is_open_ended:
            return self.prompt_length + max(self.generated_length + 1, self.sampling.min_tokens)
        return self.prompt_length + self.max_tokens


class Token(Message):
    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    finish: FinishReason | None = None
    reused_tokens: NonNegativeInt = 0
    """How many of the prompt's tokens came from a prefix cache, on either worker."""


class PromptScores(Message):
    """The next tokens of a scored prompt, from its second on. All come before the first generated token."""

    tokens: tuple[Token, ...]
    ranks: tuple[int, ...] = ()
    """Each token's place in the vocabulary by its probability, from 1. Workers of the first release send none."""


class Failure(Message):
    """Ends a stream, or is the body of a response with an error status."""

    reason: str
    is_requests_fault: bool = False
    lost_context: bytes | None = None
    """The address of the context worker that was lost under the request, which may be sent again."""
    lacks_adapter: bool = Field(default=False, exclude_if=not_)
    """The worker does not have the request's adapter. Another may, or this one soon."""


class KeepAlive(Message):
    """The worker lives, though it has had nothing to send."""


Output = Token | PromptScores | Failure | MoveOffer | MovedOut | MovedIn


def ends_stream(output: Output) -> bool:
    return isinstance(output, Failure | MovedOut) or (isinstance(output, Token) and output.finish is not None)


def frame(message: Message) -> bytes:
    """A message as it goes into a body: its length, and then its bytes."""
    data = encode(message)
    return len(data).to_bytes(FRAME_HEADER_BYTES, "little") + data


class FrameSplitter:
    """Finds the frames of a body that arrives in pieces."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def split(self, piece: bytes) -> Iterator[bytes]:
        """Yield the bytes of each message that `piece` completes. Raises ProtocolError."""
        buffer = self._buffer
        buffer += piece
        while len(buffer) >= FRAME_HEADER_BYTES:
            size = int.from_bytes(buffer[:FRAME_HEADER_BYTES], "little")
            if size > MAX_MESSAGE_BYTES:
                raise ProtocolError(f"a frame has {size} bytes; the limit is {MAX_MESSAGE_BYTES}")
            end = FRAME_HEADER_BYTES + size
            if len(buffer) < end:
                return
            data = bytes(buffer[FRAME_HEADER_BYTES:end])
            del buffer[:end]
            yield data
