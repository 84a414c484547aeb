"""Lets a test drive the step loop by hand, with no event loop: each `send(None)` runs it to its next suspension."""

from types import coroutine


@coroutine
def suspend():
    yield


def start(step_loop):
    running = step_loop.run()
    running.send(None)
    return running
