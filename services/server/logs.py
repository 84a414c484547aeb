"""Log lines, as text or JSON."""

import json
import logging
from datetime import UTC, datetime


class _Formatter(logging.Formatter):
    def __init__(self, role: str, as_json: bool) -> None:
        super().__init__()
        self._role, self._as_json = role, as_json

    def format(self, record: logging.LogRecord) -> str:
        message, request_id = super().format(record), getattr(record, "request_id", None)
        if not self._as_json:
            label = f"[{request_id}] " if request_id else ""
            return f"{self.formatTime(record, '%H:%M:%S')} {self._role:<10} {label}{message}"
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "role": self._role, "message": message}
        return json.dumps(line | ({"request_id": request_id} if request_id else {}))


def set_up_logging(role: str, log_format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(role, log_format == "json"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("transom").setLevel(level.upper())
