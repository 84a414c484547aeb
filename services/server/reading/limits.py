"""What a server allows a request that it reads, and how it refuses one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from fastapi import Response

from transom.services.server.reading.budget import BodyBudget

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256
MAX_PIPELINED_REQUESTS = 32

Reason = Literal["read_timeout", "head_too_large", "body_too_large", "bodies_full"]


@dataclass(frozen=True)
class ReadLimits:
    """A process has one, which its connections and its RequestGuard share."""

    timeout_seconds: float
    max_body_bytes: int
    error_response: Callable[[str, int, str], Response]
    """Given a request's path, puts a status and a message in the shape of its errors."""
    on_refusal: Callable[[Reason], None] = lambda _: None
    budget: BodyBudget = field(default_factory=BodyBudget)

    def refuse(self, reason: Reason, path: str) -> Response:
        """Report a refusal, and return the response that tells the client."""
        self.on_refusal(reason)
        match reason:
            case "read_timeout":
                message = f"the request did not arrive within {self.timeout_seconds:g} s (--request-read-timeout)"
                response = self.error_response(path, 408, message)
                response.headers["Connection"] = "close"
            case "head_too_large":
                message = f"the URL and the headers are over {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} fields"
                response = self.error_response(path, 431, message)
            case "body_too_large":
                response = self.error_response(path, 413, f"the body is over {self.max_body_bytes} bytes")
            case "bodies_full":
                response = self.error_response(path, 503, "the server holds too many request bodies; try again")
                response.headers["Retry-After"] = "1"
        return response
