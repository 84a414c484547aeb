"""What mixes a token with earlier ones: each kind of attention, with its RoPE tables, and the recurrences."""
