"""Past tool calls and their results: what a template does with them, and how they are rewritten to suit it."""
