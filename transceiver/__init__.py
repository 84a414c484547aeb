"""Which blocks move, the two transfer state machines, and the UCX link."""
