"""Log lines, as text or JSON. A record that is logged with `extra={"request_id": ...}` shows that id."""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from typing import TextIO

ERASE_LINE = "\r\x1b[K"


class TextFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        request_id = getattr(record, "request_id", None)
        if request_id:
            message = f"[{request_id}] {message}"
        time = self.formatTime(record, "%H:%M:%S")
        return f"{time} {self._role:<10} {message}"


class JsonFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "message": super().format(record),
        }
        request_id = getattr(record, "request_id", None)
        if request_id:
            line["request_id"] = request_id
        return json.dumps(line)


class TerminalHandler(logging.StreamHandler[TextIO]):
    """Erases the line before it writes one, since another process may have drawn a progress bar there."""

    def format(self, record: logging.LogRecord) -> str:
        return ERASE_LINE + super().format(record)


def set_up_logging(role: str, log_format: str, level: str) -> None:
    """Send this process's logs to stderr. `level` is for Transom's own; libraries log only warnings and errors."""
    formatter = JsonFormatter(role) if log_format == "json" else TextFormatter(role)
    is_for_a_terminal = log_format != "json" and _is_a_terminal(sys.stderr)
    handler = TerminalHandler() if is_for_a_terminal else logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], force=True)  # A forked child has its parent's handler.
    logging.captureWarnings(True)
    logging.getLogger("transom").setLevel(level.upper())


def _is_a_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
