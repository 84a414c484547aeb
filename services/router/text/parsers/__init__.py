"""Parsers that find reasoning and tool calls in a reply's text."""
