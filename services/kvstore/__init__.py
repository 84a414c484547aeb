"""A store of bytes outside the fleet, and the client that keeps its faults away from a worker. It knows nothing of KV.

Start with `client`. `connector` is what a plug-in implements.
"""
