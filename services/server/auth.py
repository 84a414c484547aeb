"""What a request passes before its body is read: tidying of its path, and the key."""

import hmac
from collections.abc import Iterable
from hashlib import sha256

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

OPEN_PATHS = ("/", "/health", "/live", "/metrics")


def tidy_path(path: str) -> str:
    """A base URL with a trailing slash gives paths such as //v1/models."""
    return "/" + "/".join(filter(None, path.split("/")))


class Auth:
    def __init__(self, app: ASGIApp, keys: Iterable[SecretStr], refusal: ASGIApp) -> None:
        self._app, self._refusal = app, refusal
        self._digests = [sha256(key.get_secret_value().encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = tidy_path(scope["path"])
        app = self._app
        if self._digests and scope["path"] not in OPEN_PATHS and not self._has_key(Headers(scope=scope)):
            app = self._refusal
        await app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Digests have one length, and all are compared, so the time taken says nothing about any key.
        given = sha256(key.strip().encode("latin-1")).digest()
        return sum(hmac.compare_digest(given, digest) for digest in self._digests) > 0 and scheme.lower() == "bearer"
