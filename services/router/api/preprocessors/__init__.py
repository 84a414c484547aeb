"""Parses and preprocesses bodies where that holds up no other request.

Parsing JSON and rendering a template hold the GIL, and a thread cannot be stopped. So only a body that is sure to be
cheap gets a thread. Any other goes to a process, which has a budget and ends when its client hangs up:

    router: pool --asks--> fork_server --forks--> process, which answers the pool over a socket of its own

A body that turns out to have images starts again in a lane for those, once the router has fetched any that are remote.
"""
