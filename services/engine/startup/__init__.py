"""What a worker does once, before it serves: it picks devices, sizes the KV cache and loads the model."""
