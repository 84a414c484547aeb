"""Splits a reply's text, as it streams, into reasoning, content and tool calls, by the descriptions in `formats`."""
