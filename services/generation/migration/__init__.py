"""Moves a running stream to another generation worker, with its KV. proto/migration.py pictures the messages.

Theory of operation
-------------------

The *source* offers a stream (offers.py), and a router picks the *target*. The target asks first, as every receiver
does, in transfers of two kinds (target.py). The source goes on decoding during both (source.py):

    source's length      100 101 102 103 104 105 106 107 108 109 110 |
    link                 |--- the bulk ----|     |--- the handover ----|
    target's length                                                     111 112 113

- The *bulk* is the whole blocks of the groups that keep everything. Its commit proposes a length a little ahead.
- The *handover* is all else that is live at that length. The source decodes up to it and no further, and sends each
  block as soon as it is written, as a context worker does. So a window travels once, and mostly while the stream
  runs. The stream stands still only for its last block and its recurrent state.

If the source has passed that length when it is asked, it refuses, and the target asks for the bulk that is new since.
So a stream never waits for the target's queue or steps.

The stream is the source's until it commits the handover, and simply goes on there after any failure before that. It
ends there at that very moment. Should the commit be lost, the router goes on as after any lost worker.
"""
