"""How long, and ahead of what, a request would like its KV to stay cached. It changes no key and no answer."""

from itertools import pairwise
from typing import Annotated

from pydantic import AfterValidator, Field

from transom.proto.codec import Message

DEFAULT_PRIORITY = 35
"""That of all tokens outside any range. Priorities are TensorRT-LLM's: the lowest is evicted first."""
MAX_PRIORITY = 100
MAX_SECONDS = 24 * 60 * 60
MAX_PROMPT_RANGES = 16

TokenOffset = Annotated[int, Field(ge=0, lt=1 << 31)]


class RetentionRange(Message):
    """The tokens from `start` up to `end` have this priority, until `seconds` after they were last used."""

    start: TokenOffset
    end: TokenOffset | None
    """None is wherever the sequence ends. That is how a reply gets its priority."""
    priority: Annotated[int, Field(ge=0, le=MAX_PRIORITY)]
    seconds: Annotated[float, Field(ge=0, le=MAX_SECONDS)]

    @property
    def is_retained(self) -> bool:
        return self.priority > DEFAULT_PRIORITY

    @property
    def is_expendable(self) -> bool:
        return self.priority < DEFAULT_PRIORITY


def _check_order(ranges: tuple[RetentionRange, ...]) -> tuple[RetentionRange, ...]:
    if any(each.end is not None and each.end <= each.start for each in ranges):
        raise ValueError("a range must end after its start")
    if any(earlier.end is None or earlier.end > later.start for earlier, later in pairwise(ranges)):
        raise ValueError("the ranges must ascend, and not overlap")
    return ranges


Ranges = Annotated[tuple[RetentionRange, ...], Field(max_length=MAX_PROMPT_RANGES + 1), AfterValidator(_check_order)]
"""Those of a prompt, and then that of its reply."""


def retention_at(ranges: Ranges, length: int) -> RetentionRange | None:
    """The range that decides the fate of the KV at the end of the first `length` tokens. None if it is ordinary.

    KV is of use only with all that comes before it. So a retained range also keeps what precedes it, and an expendable
    one also gives up what follows it.
    """
    needing = [each for each in ranges if each.is_retained and (each.end is None or length <= each.end)]
    if needing:
        return max(needing, key=lambda each: (each.priority, each.seconds))
    needed = [each for each in ranges if each.is_expendable and each.start < length]
    return min(needed, key=lambda each: each.priority, default=None)
