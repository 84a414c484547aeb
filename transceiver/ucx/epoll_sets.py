"""Asks the kernel what a UCX worker's epoll sets watch, since UCX has no call that names its sockets."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_WATCH = re.compile(r"^tfd: +(\d+) events: +(\w+) data: +(\w+)", re.MULTILINE)


class Watch(NamedTuple):
    descriptor: int
    events: int
    pointer: int
    """What the descriptor was registered with. For one of UCX's sockets, that is its connection."""


def watched_by(descriptor: int) -> Iterator[Watch]:
    """Yield what an epoll descriptor watches, also through other epoll descriptors. Any other kind watches nothing."""
    try:
        description = Path(f"/proc/self/fdinfo/{descriptor}").read_text()
    except OSError:  # UCX's own thread may have closed it meanwhile.
        return
    for watched, events, pointer in _WATCH.findall(description):
        yield Watch(int(watched), int(events, 16), int(pointer, 16))
        yield from watched_by(int(watched))
