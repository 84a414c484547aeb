"""What a client wants of a chat, in the same terms whichever API it spoke."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from transom.services.router.api.retention import KvCacheRetentionConfig
from transom.services.router.api.sampling import SamplingParams
from transom.services.router.pipeline.output import OutputWishes
from transom.services.router.pipeline.request import ReplyOptions
from transom.services.router.text.templates import Chat


@dataclass(frozen=True, kw_only=True)
class FieldNames:
    """What an API's body calls the fields that an error may have to blame."""

    messages: str = "messages"
    max_tokens: str = "max_tokens"


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """A request for the assistant's next turn. Its form has been checked, but not yet whether it suits the model."""

    model: str | None = None
    chat: Chat
    output: OutputWishes = field(default_factory=OutputWishes)
    sampling: SamplingParams = field(default_factory=SamplingParams)
    max_tokens: int | None = None
    """Without a limit, the reply may fill the rest of the context."""
    stop_strings: Sequence[str] = ()
    n: int = 1
    top_logprobs: int | None = None
    """How many alternatives come with the log-probability of each generated token. None asks for neither."""
    prompt_logprobs: int | None = None
    """The same for each token of the prompt."""
    truncate_prompt_tokens: int | None = None
    cache_salt: str = ""
    retention: KvCacheRetentionConfig | None = None
    priority: int = 0
    reply: ReplyOptions = field(default_factory=ReplyOptions)
    fields: FieldNames = field(default_factory=FieldNames)
