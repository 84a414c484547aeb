"""The transom command."""
