"""What every way of moving KV between two engines is built from, on top of the transceiver's state machines.

A receiver writes a request (`requests`), and has a `Reception` until the link lets go of its blocks. The sender checks
it (`validation`), and has a `Delivery` for as long. `shapes` finds the slices in either pool.
"""
