"""What a worker and a grammar process tell each other: plain msgpack arrays, since two travel for every token.

The worker begins with [the grammar's text, whether to compile it at low priority from the start]. After that it sends
[a reply's id, the reply's next tokens, the drafts that follow them], each of which is answered with masks or a fault,
or [a reply's id, nil, nil] when the reply is over. The process sends [a Kind, a reply's id, a value].
"""

from enum import IntEnum

WHOLE_GRAMMAR = 0
"""In place of a reply's id. Its mask is the first of every reply, and its fault is the end of the process."""


class Kind(IntEnum):
    MASK = 0
    """For a reply the value is a list: the mask after its tokens, and after each draft up to a forbidden one.

    A mask is nil if it is the one that this reply was last sent, as it mostly is in free text.
    """
    FAULT = 1
    """The value is the cause."""
    STILL_COMPILING = 2
    """The value is the CPU time so far, in seconds."""
    MEMORY = 3
    """The value is the bytes that the process has added to what it inherited. It precedes the first mask, and follows
    the end of all replies."""
