"""The cases of `make fuzz`. Each is drawn from a `random.Random`, so a seed and a number bring it back."""
