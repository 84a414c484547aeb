"""`transom bench`: load for any OpenAI-compatible server, and the transfer alone."""
