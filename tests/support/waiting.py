"""Waits that end as soon as they can. Their limit only keeps a broken test from hanging."""

import time

PATIENCE_SECONDS = 240


def eventually(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return result
