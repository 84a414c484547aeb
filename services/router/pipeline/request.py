"""What preprocessing makes of a request's body: checked, tokenized, and free of any one API's shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from transom.proto.generate import GenerateRequest, Sampling
from transom.proto.prompt import Prompt
from transom.proto.retention import Ranges
from transom.services.router.text.parsers.reply import ReplyParser

MAX_CONCURRENT_CHOICES = 128
# Each running choice carries the grammar to its worker.
MAX_GRAMMAR_BYTES_IN_FLIGHT = 16 << 20
# And the tiles of its images.
MAX_PIXEL_BYTES_IN_FLIGHT = 128 << 20


@dataclass(frozen=True)
class PromptJob:
    """One prompt of a request, and what the workers are to generate from it."""

    prompt: Prompt
    sampling: Sampling
    grammar: str | None
    """What the reply must follow, from `grammars`."""
    max_tokens: int
    is_open_ended: bool
    """The client gave no limit, so `max_tokens` is a default."""
    echo: str | None = None
    """The prompt's text, if the reply is to begin with it."""
    score_prompt: bool = False
    """The reply has the log-probabilities of the prompt's tokens."""
    is_grammar_optional: bool = False
    """If the grammar cannot be enforced, the reply is to go on without it."""
    retention: Ranges = ()

    def generate_request(self, priority: int, parent_id: bytes) -> GenerateRequest:
        """Write the message that asks a worker for this prompt's first choice."""
        return GenerateRequest(
            prompt=self.prompt.tokens.tobytes(),
            salt=self.prompt.salt,
            tiles=self.prompt.tiles,
            adapter=self.prompt.adapter,
            sampling=self.sampling,
            max_tokens=self.max_tokens,
            is_open_ended=self.is_open_ended,
            grammar=self.grammar,
            is_grammar_optional=self.is_grammar_optional,
            score_prompt=self.score_prompt,
            priority=priority,
            parent_id=parent_id,
            retention=self.retention,
        )


@dataclass(frozen=True)
class ReplyOptions:
    """How the client wants the reply written."""

    is_streamed: bool = False
    has_token_ids: bool = False
    has_final_usage: bool = False
    """A stream ends with an event that has the token counts."""
    has_running_usage: bool = False
    """Every event has them."""


@dataclass(frozen=True)
class PreprocessedRequest:
    """A request that is ready to run: its prompts, and how to read the text of each choice.

    Choice j of prompt i has the index i * n + j.
    """

    jobs: list[PromptJob]
    n: int
    """How many choices each prompt gets."""
    stop_strings: Sequence[str]
    has_logprobs: bool
    priority: int
    """A request with a lower number is served sooner."""
    reply: ReplyOptions
    top_logprobs: int = 0
    """How many alternatives the reply lists with each token's logprob. Workers send more if the prompt's need them."""
    prompt_logprobs: int | None = None
    """The same for vLLM's list of the prompt's logprobs, if the reply is to have that."""
    new_parser: Callable[[], ReplyParser] | None = None
    """Parsers have state, so each choice makes its own. Without one, all the text is content."""
    skip_special_tokens: bool = True
    adapter_name: str | None = None

    def with_adapter(self, digest: bytes) -> Self:
        """Fix what `adapter_name` stands for. All choices and attempts keep to that, whatever becomes of the name."""
        return replace(self, jobs=[replace(job, prompt=replace(job.prompt, adapter=digest)) for job in self.jobs])

    @property
    def concurrent_choices(self) -> int:
        """How many of its choices may run at once."""
        grammar_bytes = max(len(job.grammar or "") for job in self.jobs)
        by_grammar = MAX_GRAMMAR_BYTES_IN_FLIGHT // max(1, grammar_bytes)
        by_pixels = MAX_PIXEL_BYTES_IN_FLIGHT // max(1, self.pixel_bytes)
        return min(MAX_CONCURRENT_CHOICES, by_grammar, by_pixels)

    @property
    def pixel_bytes(self) -> int:
        return sum(len(tile.pixels) for job in self.jobs for tile in job.prompt.tiles)

    @property
    def choice_count(self) -> int:
        return len(self.jobs) * self.n

    @property
    def logprobs_per_token(self) -> int:
        """The token's own, and those of its alternatives."""
        return 1 + self.jobs[0].sampling.top_logprobs if self.has_logprobs else 0
