"""The form of log lines."""

import json
import logging

from transom.services.server.logs import JsonFormatter


def test_a_json_line_has_its_fields():
    record = logging.makeLogRecord({"msg": "two\nlines", "levelname": "INFO", "request_id": "r", "created": 0})
    assert json.loads(JsonFormatter("router").format(record)) == {
        "time": "1970-01-01T00:00:00.000+00:00",
        "level": "info",
        "role": "router",
        "message": "two\nlines",
        "request_id": "r",
    }
