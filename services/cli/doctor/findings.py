"""What a check finds, and how it is printed."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import click

_COLORS = {"ok": "green", "warning": "yellow", "problem": "red"}
_SLOW_TRANSPORT_FIX = (
    "on one host, give both workers the same PID and IPC namespaces, SYS_PTRACE and all GPUs, and leave UCX_TLS "
    "unset; between hosts, see InfiniBand in docs/deploy.md"
)


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    text: str
    fix: str = ""


def transfer_finding(text: str, transports: Iterable[str]) -> Finding:
    """Judge a transfer that worked. It earns a warning if UCX fell back to TCP."""
    if "tcp" in transports:
        return Finding("warning", text, _SLOW_TRANSPORT_FIX)
    return Finding("ok", text)


def report(findings: Iterable[Finding]) -> int:
    """Print each finding as it comes, and return the command's exit status: 1 if any was a problem."""
    status = 0
    for level, text, fix in findings:
        label = click.style(f"{level:<8}", fg=_COLORS[level])
        click.echo(f"{label}{text}")
        if fix:
            click.echo(f"        Fix: {fix}")
        if level == "problem":
            status = 1
    return status
