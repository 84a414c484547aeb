"""A worker's processes, on one machine or several: how they start, find each other, and end together.

Ranks are dealt to the machines in order. On each, the `transom` command is the lowest rank, the machine's *head*, and
forks the others. With two replicas of two ranks, on two machines:

    machine 0                          machine 1
    rank 0, head: replica 0's first    rank 2, head: replica 1's first      each has an engine and an HTTP port
    rank 1: its follower               rank 3: its follower

The heads meet and connect all wires before they fork, so a rank never knows whether its peer is on its own machine.
"""
