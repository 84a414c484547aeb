"""The router's side of live migration, in which a running stream moves between generation workers with its KV.

`targets.py` and `moves.py` decide, and do no I/O. `relay.py` carries out what they decide.
"""
