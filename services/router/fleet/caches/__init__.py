"""What the workers have cached of one request, as far as the router can tell, and who should read from whom.

`estimate` goes by their cache events, and `replies` adds what those have yet to report. `reads` finds the holders.
"""
