"""Reads of a cached prefix between any two workers. proto/reads.py pictures who asks whom.

Every worker has the `holder` role, which answers out of its cache with a `loan` of blocks. Each role that prefills has
a `reader`. `costs` chooses between reading and computing, for readers and for routers.
"""
