"""Bearer-token auth: API keys on the router, and the cluster token on workers."""

import hmac
from collections.abc import Iterable
from hashlib import sha256

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

# The status page, the probes and Prometheus need no key.
PUBLIC_PATHS = ("/", "/health", "/live", "/metrics")


def normalize_path(path: str) -> str:
    """Drop doubled and trailing slashes, since a base URL that ends in one gives paths such as //v1/models.

    Drop newlines too. Older releases of Starlette match a route with one after it, which would pass for another path.
    """
    segments = [segment for segment in path.replace("\n", "").split("/") if segment]
    return "/" + "/".join(segments)


class Auth:
    """ASGI middleware that answers with `refusal` unless a request has one of `keys`, before its body is read.

    With no keys, every request passes. A path is normalized here, so that this check and the routes see the same.
    A key comes as a bearer token, or else as the value of `other_header`.
    """

    def __init__(
        self, app: ASGIApp, keys: Iterable[SecretStr], refusal: ASGIApp, other_header: str | None = None
    ) -> None:
        self._app = app
        self._other_header = other_header
        self._refusal = refusal
        self._digests = [sha256(key.get_secret_value().encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = normalize_path(scope["path"])
        needs_key = bool(self._digests) and scope["path"] not in PUBLIC_PATHS
        if needs_key and not self._has_valid_key(Headers(scope=scope)):
            await self._refusal(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _has_valid_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self._is_valid(token):
            return True
        other_key = headers.get(self._other_header) if self._other_header else None
        return other_key is not None and self._is_valid(other_key)

    def _is_valid(self, key: str) -> bool:
        # Digests have one length, and all are compared, so the time taken says nothing about any key.
        given = sha256(key.strip().encode("latin-1")).digest()
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        return any(matches)
