"""`--cluster-token-file`: a secret that the first process to start makes, and the others read."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from transom import TransomError
from transom.services.server.options import ServerOptions


def with_token_from_file(server: ServerOptions, may_create: bool) -> ServerOptions:
    """Return `server` with its cluster token read from its token file, unless a token was given outright."""
    path = server.cluster_token_file
    if path is None or server.cluster_token is not None:
        return server
    try:
        if may_create and not path.exists():
            _create_token_file(path)
        token = path.read_text(encoding="utf-8-sig").strip()
        return server.model_validate(dict(server) | {"cluster_token": token})
    except OSError as error:
        raise TransomError(f"--cluster-token-file {path}: {error.strerror}") from None
    except ValueError:
        raise TransomError(f"--cluster-token-file {path} must hold one word of printable ASCII") from None


def _create_token_file(path: Path) -> None:
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_urlsafe(32), file=draft, flush=True)
        # A hard link appears whole or not at all, and fails if another process was first.
        with suppress(FileExistsError):
            os.link(draft.name, path)
