"""Chat templates, tokenizing, detokenizing and stop strings. `parsers` builds on these, and they do not know it."""
