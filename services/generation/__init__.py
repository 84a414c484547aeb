"""The worker that owns requests: it receives KV, decodes and streams."""
