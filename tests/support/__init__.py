"""What the tests share: tiny checkpoints, the reference, real servers, and a pair on a test link."""
