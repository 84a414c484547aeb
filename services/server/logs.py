"""Log lines, as text or JSON. A record that is logged with `extra={"request_id": ...}` shows that id."""

import json
import logging
from datetime import UTC, datetime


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


def set_up_logging(role: str, log_format: str, level: str) -> None:
    """Send this process's logs to stderr. `level` is for Transom's own; libraries log only warnings and errors."""
    formatter = JsonFormatter(role) if log_format == "json" else TextFormatter(role)
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], force=True)  # A forked child has its parent's handler.
    logging.captureWarnings(True)
    logging.getLogger("transom").setLevel(level.upper())
