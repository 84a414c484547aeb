"""The worker that prefills prompts and sends their KV."""
