"""Wire messages and their msgpack encoding."""
