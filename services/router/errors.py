"""Errors in the shape of OpenAI's."""

from typing import Any

from fastapi.responses import JSONResponse

from transom import TransomError


class ApiError(TransomError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        # A message may quote input that has a lone surrogate, which JSON in UTF-8 cannot hold.
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status)
