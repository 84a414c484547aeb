"""`GET /cluster_info`, and the page at `/` that shows it."""

import re
import time
from base64 import b64encode
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse

from transom.services.router.api.fields import Json
from transom.services.router.fleet.members import Fleet, Member

_SHOWN = {"pool_bytes", "active_bytes", "cached_bytes", "transferred_bytes", "window_saved_bytes", "transports"}


def add_status_routes(
    app: FastAPI, model_name: str, has_chat: bool, fleet: Fleet, unready: Callable[[], str | None]
) -> None:
    page = Path(__file__).with_name("status.html").read_text(encoding="utf-8")
    [script] = re.findall(r"<script>(.*)</script>", page, re.DOTALL)
    policy = (
        f"default-src 'none'; script-src 'sha256-{b64encode(sha256(script.encode()).digest()).decode()}'; "
        "style-src 'unsafe-inline'; connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'"
    )

    @app.get("/", include_in_schema=False)
    async def status_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    @app.get("/cluster_info")
    async def cluster_info() -> Json:
        degraded = fleet.degradations(time.monotonic())
        return {
            "model": model_name,
            "has_chat_template": has_chat,
            "status": "unavailable" if unready() else "degraded" if degraded else "ok",
            "degraded": degraded,
            "workers": [_describe(member) for member in fleet.members],
        }


def _describe(member: Member) -> Json:
    state = {"role": member.role, "url": member.url, "ready": member.problem is None, "problem": member.problem}
    return state | {"requests": member.load} | (member.status.model_dump(include=_SHOWN) if member.info else {})
