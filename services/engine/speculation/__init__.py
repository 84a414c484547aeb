"""The host's side of speculative decoding. speculator.py has the theory, and execution/drafting/ the device's side."""
