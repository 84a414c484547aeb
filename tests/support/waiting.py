"""Waits that end as soon as they can. Their limit only keeps a broken test from hanging."""

import time

PATIENCE_SECONDS = 240


def eventually(condition, what):
    """Poll until `condition()` is true, and return its value. `what` completes "gave up waiting until"."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
