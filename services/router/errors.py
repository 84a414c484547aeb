"""The errors that clients get, in the shape of OpenAI's."""

from typing import Any

from fastapi.responses import JSONResponse

from transom import TransomError

_TYPES_BY_STATUS = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class ApiError(TransomError):
    """Ends a request with an HTTP status and a message. `param` names the field of the body that is to blame."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        # A message may quote input that has a lone surrogate, which JSON in UTF-8 cannot hold.
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        return {"error": {"message": str(self), "type": self._type(), "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS_BY_STATUS.get(self.status))

    def _type(self) -> str:
        if self.status >= 500:
            return "server_error"
        return _TYPES_BY_STATUS.get(self.status, "invalid_request_error")
