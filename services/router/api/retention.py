"""`kv_cache_retention_config`, which has the fields of TensorRT-LLM's KvCacheRetentionConfig."""

from itertools import pairwise
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from transom.proto.retention import (
    DEFAULT_PRIORITY,
    MAX_PRIORITY,
    MAX_PROMPT_RANGES,
    MAX_SECONDS,
    Ranges,
    RetentionRange,
    TokenOffset,
)
from transom.services.router.api.bodies import Part
from transom.services.router.errors import ApiError

_FIELD = "kv_cache_retention_config"
_LONGEST_MS = MAX_SECONDS * 1000

RetentionPriority = Annotated[int, Field(ge=0, le=MAX_PRIORITY)]
DurationMs = Annotated[float, Field(ge=0, le=_LONGEST_MS)]


class TokenRangeRetentionConfig(Part):
    """A priority for the prompt's tokens from `token_start` up to `token_end`, or to the end of the prompt."""

    token_start: TokenOffset = 0
    token_end: TokenOffset | None = None
    priority: RetentionPriority = DEFAULT_PRIORITY
    duration_ms: DurationMs = _LONGEST_MS

    @model_validator(mode="after")
    def _has_a_token(self) -> Self:
        if self.token_end is not None and self.token_end <= self.token_start:
            raise ValueError(f"token_end must be greater than token_start, which is {self.token_start}")
        return self


class KvCacheRetentionConfig(Part):
    """Which of a request's KV is evicted last, and which first. A duration counts from the KV's last use."""

    neutral_values: ClassVar = {"transfer_mode": ("DRAM",), "directory": ("",)}

    token_range_retention_configs: list[TokenRangeRetentionConfig] = Field(
        [], max_length=MAX_PROMPT_RANGES, fail_fast=True
    )
    decode_retention_priority: RetentionPriority = DEFAULT_PRIORITY
    decode_duration_ms: DurationMs = _LONGEST_MS

    @model_validator(mode="after")
    def _has_no_overlap(self) -> Self:
        for earlier, later in pairwise(self._in_order()):
            if earlier.token_end is None or earlier.token_end > later.token_start:
                raise ValueError(f"the ranges that start at {earlier.token_start} and at {later.token_start} overlap")
        return self

    def _in_order(self) -> list[TokenRangeRetentionConfig]:
        return sorted(self.token_range_retention_configs, key=lambda each: each.token_start)

    def for_workers(self, prompt_length: int) -> Ranges:
        """Fit the ranges to a prompt, and leave out those that change nothing."""
        ranges = []
        for each in self._in_order():
            if each.token_start >= prompt_length:
                fault = f"a range has token_start {each.token_start}, but the prompt has only {prompt_length} tokens"
                raise ApiError(400, f"{_FIELD}: {fault}", _FIELD)
            end = min(each.token_end or prompt_length, prompt_length)
            seconds = each.duration_ms / 1000
            ranges.append(RetentionRange(start=each.token_start, end=end, priority=each.priority, seconds=seconds))
        priority, seconds = self.decode_retention_priority, self.decode_duration_ms / 1000
        ranges.append(RetentionRange(start=prompt_length, end=None, priority=priority, seconds=seconds))
        return tuple(each for each in ranges if each.priority != DEFAULT_PRIORITY)


def retention_ranges(config: KvCacheRetentionConfig | None, prompt_length: int) -> Ranges:
    return () if config is None else config.for_workers(prompt_length)
