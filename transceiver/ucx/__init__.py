"""The link on UCX: all the code that touches UCXX.

link        UcxLink, which the rest of Transom uses: its thread, and the messages
pages       sends pages from the pool, and receives them into it
endpoints   the connection to each peer
driver      starts UCX, posts sends and receives, and sees them end
staging     buffers for parts of pages that are not contiguous
framing     tags, addresses and signatures
transports  which transport UCX has chosen
"""
