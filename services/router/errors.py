"""The errors that clients get."""

from typing import Any

from transom import TransomError

_TYPES_BY_STATUS = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_MAX_MESSAGE_CHARACTERS = 2000
_MAX_PARAM_CHARACTERS = 100


class ApiError(TransomError):
    """Ends a request with an HTTP status and a message. `param` names the field of the body that is to blame."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(_quotable(message, _MAX_MESSAGE_CHARACTERS))
        self.status = status
        self.param = param and _quotable(param, _MAX_PARAM_CHARACTERS)
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        """Let the error travel from a preprocessor process, whatever arguments its class takes."""
        return type(self).__new__, (type(self),), {"args": self.args, **vars(self)}

    def body(self) -> dict[str, Any]:
        """Put the error in OpenAI's shape."""
        return {"error": {"message": str(self), "type": self._type(), "param": self.param, "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS_BY_STATUS.get(self.status, {})

    def _type(self) -> str:
        if self.status >= 500:
            return "server_error"
        return _TYPES_BY_STATUS.get(self.status, "invalid_request_error")


class LimitError(ApiError):
    """Refuses a request that is over one of the limits that docs/api.md states."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(status, message, param, "limit_exceeded")


class ContextLengthError(ApiError):
    """Refuses a prompt that leaves too little of the context for its reply."""

    def __init__(self, prompt_tokens: int, reply_tokens: int, limit: int, param: str) -> None:
        message = (
            f"the maximum context length is {limit} tokens, but the prompt has {prompt_tokens} "
            f"and the reply needs room for {reply_tokens}"
        )
        super().__init__(400, message, param, "context_length_exceeded")
        self.prompt_tokens = prompt_tokens
        self.reply_tokens = reply_tokens
        self.limit = limit


def _quotable(text: str, most_characters: int) -> str:
    """Text may quote input of any length, and with a lone surrogate, which JSON in UTF-8 cannot hold."""
    if len(text) > most_characters:
        # The cause can be on either side of the quotation.
        kept = (most_characters - len("...")) // 2
        text = f"{text[:kept]}...{text[-kept:]}"
    return text.encode(errors="backslashreplace").decode()
