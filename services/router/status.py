"""`GET /cluster_info`, and the page at `/` that shows it."""

import re
import time
from base64 import b64encode
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse

from transom.proto.adapters import AdapterEntry
from transom.services.router.fleet.members import Fleet, Member, degradations, ready
from transom.services.router.pipeline.served_model import ServedModel

_SUMMED_STATUS = ("pool_bytes", "active_bytes", "cached_bytes", "transferred_bytes", "window_saved_bytes")


def add_status_routes(app: FastAPI, model: ServedModel, fleet: Fleet, why_unready: Callable[[], str | None]) -> None:
    page = Path(__file__).with_name("status.html").read_text(encoding="utf-8")
    policy = _content_security_policy(page)

    @app.get("/", include_in_schema=False)
    async def status_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    @app.get("/cluster_info")
    async def cluster_info() -> dict[str, Any]:
        troubles = degradations(fleet, time.monotonic())
        return {
            "model": model.name,
            "has_chat_template": model.chat_templates.has_template,
            "status": _overall_status(why_unready(), troubles),
            "degraded": troubles,
            "adapters": [_describe_adapter(entry, fleet) for _, entry in sorted(fleet.adapters.items())],
            "workers": [describe_worker(worker) for worker in fleet.workers],
        }


def _content_security_policy(page: str) -> str:
    """Write a policy under which the page runs its own script alone, and talks only to the router."""
    [script] = re.findall(r"<script>(.*)</script>", page, re.DOTALL)
    digest = sha256(script.encode()).digest()
    script_hash = b64encode(digest).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{script_hash}'; "
        "style-src 'unsafe-inline'; connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'"
    )


def _overall_status(unready_reason: str | None, troubles: list[str]) -> str:
    if unready_reason:
        return "unavailable"
    return "degraded" if troubles else "ok"


def _describe_adapter(entry: AdapterEntry, fleet: Fleet) -> dict[str, Any]:
    assert entry.digest is not None
    holders = {member.first for member, _ in ready(fleet.members) if member.can_run(entry.digest)}
    return {"name": entry.name, "path": entry.path, "digest": entry.digest.hex(), "workers": len(holders)}


def describe_worker(worker: Member) -> dict[str, Any]:
    description = {"role": worker.role} | _describe(worker.replicas)
    if worker.info is not None:
        description["role_changes"] = worker.status.role_changes
        description["capabilities"] = worker.info.effective_capabilities
        description["kv_cache_dtype"] = worker.info.kv_cache_dtype
        description["transfer_dtype"] = worker.info.transfer_dtype
    if len(worker.replicas) > 1:
        description["replicas"] = [_describe([replica]) for replica in worker.replicas]
    return description


def _describe(replicas: list[Member]) -> dict[str, Any]:
    """The state of the first of these, with the sums of all."""
    first = replicas[0]
    description: dict[str, Any] = {
        "url": first.url,
        "ready": first.problem is None,
        "problem": first.problem,
        "requests": sum(replica.load for replica in replicas),
    }
    if first.info is not None:
        statuses = [replica.status for replica in replicas if replica.info is not None]
        for name in _SUMMED_STATUS:
            description[name] = sum(getattr(status, name) for status in statuses)
        description["transports"] = sorted({transport for status in statuses for transport in status.transports})
    return description
