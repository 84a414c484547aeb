"""A worker's LoRA adapters: which it has, and which of them are on its device."""
