"""What the router sends to a generation worker's `POST /generate`, and the stream that comes back."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from transom.proto.codec import Message, RequestId, encode
from transom.proto.prompt import Prompt
from transom.proto.tokens import TokenBytes, token_buffer
from transom.proto.workers import WorkerInfo

MAX_TOP_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024
FRAME_HEADER_BYTES = 4
KEEP_ALIVE_SECONDS = 2.0

FinishReason = Literal["stop", "length"]


class Sampling(Message):
    """Random numbers come from (seed, choice, position), so any worker draws the same ones."""

    seed: Annotated[int, Field(ge=0, lt=1 << 64)]
    choice: NonNegativeInt = 0
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=0, lt=1 << 31)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    logit_bias: tuple[tuple[int, Annotated[float, Field(ge=-100, le=100)]], ...] = ()
    stop_tokens: tuple[int, ...] = ()
    min_tokens: NonNegativeInt = 0
    """No stop token is drawn until this many tokens have been."""
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0


class GenerateRequest(Message):
    prompt: TokenBytes
    generated: TokenBytes = b""
    """Tokens that the client already has. They count towards `max_tokens`."""
    max_tokens: NonNegativeInt
    """Even with 0 the stream ends in a token, which the router drops."""
    sampling: Sampling
    grammar: str | None = None
    """In llguidance's Lark dialect."""
    score_prompt: bool = False
    request_id: RequestId = ""
    salt: bytes = b""
    """Only requests with the same salt share KV."""
    remote_prefill: bool = False
    max_local_prefill: NonNegativeInt = 0
    """With no more uncached tokens than this, the worker prefills by itself after all."""
    contexts: tuple[WorkerInfo, ...] = ()
    """The workers to ask, in turn. None with `remote_prefill` means that the router has no usable one."""
    is_open_ended: bool = False
    """The client gave no `max_tokens`, so the reply may also end at the worker's own limit."""

    def prompt_so_far(self) -> Prompt:
        """The prompt, followed by the tokens that the client already has."""
        return Prompt(token_buffer(self.prompt + self.generated), self.salt)

    @property
    def needed_length(self) -> int:
        """The lowest limit with which a worker can take this request."""
        at_least = max(len(self.generated) // 4 + 1, self.sampling.min_tokens)
        return len(self.prompt) // 4 + (at_least if self.is_open_ended else self.max_tokens)


class Token(Message):
    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    finish: FinishReason | None = None
    reused_tokens: NonNegativeInt = 0
    """How many of the prompt no worker computed for this request."""


class PromptScores(Message):
    """The next tokens of a scored prompt, from its second on. All come before the first generated token."""

    tokens: tuple[Token, ...]


class Failure(Message):
    """Ends a stream, or is the body of a response with an error status."""

    reason: str
    is_requests_fault: bool = False


class KeepAlive(Message):
    """The request is queued or in prefill, and the worker lives."""


Output = Token | PromptScores | Failure


def frame(message: Output | KeepAlive) -> bytes:
    data = encode(message)
    return len(data).to_bytes(FRAME_HEADER_BYTES, "little") + data
