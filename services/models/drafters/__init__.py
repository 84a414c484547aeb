"""The models that draft tokens: a small model of its own, or a head on the target.

A head is a decoder layer that continues the target's work. Its row i is made of the target's features at position i
and of token i + 1, and guesses token i + 2. For each further draft it is fed its own state and its own guess:

    features ---project---> state --+--> forward --> state --+--> greedy --> draft
                  following token --+                        +--> the next forward, with that draft

`config.py` reads a `DrafterSpec`, which imports no torch, and `head.py` loads and runs a head.
"""
