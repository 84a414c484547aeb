"""The link on UCX: all the code that touches UCXX.

link        UcxLink, which the rest of Transom uses: its thread, and the messages
pages       sends slices from the pool, and receives them into it
memory      the pool and its staging buffers on the host; gpu_memory has those on a GPU
staging     lends the staging buffers; direct_reads does without them on one host
endpoints   the connection to each peer; busy_sockets makes it safe to close over TCP
driver      starts UCX, posts sends and receives, and sees them end; ucp has the calls that UCXX lacks
framing     tags, addresses and signatures
transports  which transport UCX has chosen, with the help of tcp_traffic
epoll_sets  finds UCX's sockets, for busy_sockets and tcp_traffic
"""
