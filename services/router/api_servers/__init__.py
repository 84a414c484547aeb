"""A router of several processes, for `--api-server-count`.

The first process, the coordinator, forks the API servers and serves no request itself. An API server is a whole router
but for the three things that must be done once: accepting connections, polling workers, and adding up metrics.

    clients ---> coordinator ---- polls ----> workers
                   |      ^                      ^
     connections,  |      |  lost workers,       |  requests and tokens
     fleet changes |      |  metrics             |
                   v      |                      |
                 API servers <-------------------+
                   |
                 shared memory: the queue's length, and each worker's load

A token passes through one API server and touches nothing shared. A request touches the shared memory: it joins the
queue, and is placed, under a lock. So limits are exact, and requests that arrive together see each other's load. No
request waits for the coordinator, since each API server routes by its own mirror of the fleet.

If an API server dies, the others drain, and the router exits with the cause. One that stays frozen is killed.
"""
