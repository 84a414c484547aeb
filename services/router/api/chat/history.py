"""The limits on the tool calls in a conversation's history."""

from transom.services.router.api.bodies import check_value_count
from transom.services.router.api.limits import MAX_PAST_CALLS
from transom.services.router.errors import LimitError


def check_past_calls(arguments: list[str], field: str) -> None:
    """Hold all past calls to their limits, given the text of each one's arguments, before any is parsed."""
    if len(arguments) > MAX_PAST_CALLS:
        raise LimitError(f"the messages have {len(arguments)} tool calls; the limit is {MAX_PAST_CALLS}", field)
    check_value_count("".join(arguments).encode(), "the tool calls' arguments have", field)
