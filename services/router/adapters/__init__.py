"""LoRA adapters across the fleet. `proto/adapters.py` says how routers and workers come to agree on them."""
