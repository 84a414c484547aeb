"""Parsers that find reasoning and tool calls in a reply's text as it streams. Each format has its own file."""
