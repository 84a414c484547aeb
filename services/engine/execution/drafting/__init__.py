"""The device's side of speculative decoding: the runner that verifies drafts, and the drafters that propose them."""
