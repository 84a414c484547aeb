"""Moves KV from a context worker (the sender) to a generation worker (the receiver).

`cache_specs` says which blocks travel, and `sharding` which rank holds what. `stretches`, `slices` and `parts` cut the
blocks to fit both sides' pages. `plan` numbers the slices and finds them in a pool, as `spans`, of which a message
carries many; `traffic` only counts their bytes. `incoming` and `outgoing` are the two ends of one transfer. They are
state machines that do no I/O: they take a link's events and the time, and return actions for it, all defined in `link`.
`ucx` is the real link, and `fanout` joins the links of a replica's ranks.

A transfer that succeeds, with each side's phase:

    receiver                                    sender
    OPEN        |------- RequestInfo -------->|  WAITING     prefills a chunk
                |<-------- page 0 ------------|  SENDING
                |                             |  WAITING     prefills the next
                |<-------- page 1 ------------|  SENDING
                |<-------- page 2 ------------|
    LANDING     |<-------- Commit ------------|  COMMITTED   every send has succeeded
    DRAINING    |  all pages are here, so decoding starts
    CLOSED      |  the link has let go of the pages

A transfer that the receiver cancels:

    receiver                                    sender
    OPEN        |------- RequestInfo -------->|  WAITING
                |               .-- page 0 ---|  SENDING
                |---- Cancel ---|------------>|  DRAINING    posts no more pages
    LANDING     |<--------------|-- Aborted --|              "page 0 was posted"
    DRAINING    |<--------------'             |  FAILED      the send has ended, so its page is freed
    CLOSED      |  the link has let go of the pages, so they are freed

Messages and pages can overtake each other. A quiet peer is sent a Heartbeat, and a silent one is disconnected: see
`deadline`.
"""
