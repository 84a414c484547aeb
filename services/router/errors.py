"""Errors in the shape of OpenAI's."""

from typing import Any

from fastapi.responses import JSONResponse

from transom import TransomError

_KINDS = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class ApiError(TransomError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        # A message may quote input that has a lone surrogate, which JSON in UTF-8 cannot hold.
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))
