"""Compressed attention, as in DeepSeek V4. Its tensors go by the names that DeepSeek publishes them under."""
