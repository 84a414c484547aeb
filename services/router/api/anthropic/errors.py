"""Errors in Anthropic's shape."""

from transom.services.router.api.bodies import Json
from transom.services.router.errors import ApiError, ContextLengthError

_TYPES_BY_STATUS = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    431: "request_too_large",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    usual_type = "api_error" if error.status >= 500 else "invalid_request_error"
    error_type = _TYPES_BY_STATUS.get(error.status, usual_type)
    fields: Json = {"type": error_type, "message": _message(error)}
    if error.param == "thread":
        # The SDK's tool runner asks for a stored conversation first. With this code, it sends the whole one instead.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}


def _message(error: ApiError) -> str:
    """The shape has no code, so clients go by these words to shorten a conversation or to lower `max_tokens`."""
    if isinstance(error, ContextLengthError):
        if error.prompt_tokens >= error.limit:
            return f"prompt is too long: {error.prompt_tokens} tokens > {error.limit - 1} maximum"
        sum_of_both = f"{error.prompt_tokens} + {error.reply_tokens}"
        return f"input length and `max_tokens` exceed context limit: {sum_of_both} > {error.limit}"
    if error.code == "context_length_exceeded":
        return f"prompt is too long: {error}"
    return str(error)
