"""A client's sampling parameters, and what the workers are told of them."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from pydantic import BeforeValidator, Field

from transom.proto.codec import Priority
from transom.proto.generate import Sampling
from transom.services.router.api.bodies import Closed
from transom.services.router.api.limits import MAX_STOP_CHARACTERS, MAX_STOP_STRINGS
from transom.services.router.api.retention import KvCacheRetentionConfig
from transom.services.router.errors import ApiError
from transom.services.router.pipeline.served_model import ServedModel

Value = TypeVar("Value")

StopString = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
StopStrings = Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS, fail_fast=True)]
OneOrSeveralStops = Annotated[
    StopStrings,
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=str | list[str]),
]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """None leaves a value to the server's generation config. The body that gives a value has checked its range."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    min_tokens: int = 0

    def for_workers(self, model: ServedModel, top_logprobs: int) -> Sampling:
        """Check the tokens that are named, and fill in the defaults."""
        model.check_tokens(self.logit_bias, "logit_bias")
        model.check_tokens(self.stop_token_ids, "stop_token_ids")
        defaults = model.generation_config
        top_k = _given_or(self.top_k, defaults.top_k)
        eos_tokens = () if self.ignore_eos else model.stop_tokens
        return Sampling(
            seed=self.new_seed(),
            temperature=_given_or(self.temperature, defaults.temperature),
            top_p=_given_or(self.top_p, defaults.top_p),
            top_k=top_k if 0 < top_k < model.vocab_size else 0,
            min_p=_given_or(self.min_p, defaults.min_p),
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=_given_or(self.repetition_penalty, defaults.repetition_penalty),
            logit_bias=tuple(self.logit_bias.items()),
            stop_tokens=(*self.stop_token_ids, *eos_tokens),
            min_tokens=self.min_tokens,
            top_logprobs=top_logprobs,
        )

    def new_seed(self) -> int:
        """Even a random seed is fixed by the router, so that any worker can continue a stream."""
        return secrets.randbits(64) if self.seed is None else self.seed % (1 << 64)

    def default_max_tokens(self, model: ServedModel, prompt_length: int, usual: int) -> int:
        """Limit a reply for which the client gave no limit. `usual` is the API's own default."""
        configured = model.generation_config.max_new_tokens or usual
        wanted = max(min(usual, configured), self.min_tokens)
        return min(wanted, model.max_model_len - prompt_length)

    def check_can_end(self, max_tokens: int, grammar: str | None) -> None:
        """Refuse what would keep a reply from ending where its length or its grammar says that it must."""
        if self.min_tokens > max_tokens:
            message = f"min_tokens is more than the {max_tokens} tokens that the reply may have"
            raise ApiError(400, message, "min_tokens")
        if grammar and self.runs_on:
            name = "min_tokens" if self.min_tokens else "ignore_eos"
            message = f"{name} is not supported with structured output or a forced tool, which must be able to end"
            raise ApiError(400, message, name)

    @property
    def runs_on(self) -> bool:
        """The reply may have to go on after the model has ended its turn."""
        return self.ignore_eos or self.min_tokens > 0


class SampledBody(Closed):
    """The fields of every body that asks for tokens, in any API.

    With `--generation-config auto`, the model's own defaults for sampling replace these.
    """

    model: str | None = None
    stream: bool = False
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    seed: int | None = None
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0)
    cache_salt: str = Field("", max_length=1024)
    kv_cache_retention_config: KvCacheRetentionConfig | None = None
    priority: Priority = 0

    def sampling(self) -> SamplingParams:
        return SamplingParams(
            temperature=self.given("temperature"),
            top_p=self.given("top_p"),
            top_k=self.given("top_k"),
            min_p=self.given("min_p"),
            repetition_penalty=self.given("repetition_penalty"),
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=self.seed,
            ignore_eos=self.ignore_eos,
            min_tokens=self.min_tokens,
        )


def _given_or(given: Value | None, default: Value) -> Value:
    return default if given is None else given
