"""Which blocks an attention window needs. A window counts the current token; None is full attention."""

Window = int | None


def live_blocks(window: Window, cached_tokens: int, tokens_per_block: int) -> range:
    """Positions of the cached blocks that the next token reads."""
    first_token = 0 if window is None else max(0, cached_tokens + 1 - window)
    return range(first_token // tokens_per_block, (cached_tokens - 1) // tokens_per_block + 1)


def window_label(window: Window) -> str:
    """A window's name in messages and metrics."""
    return "full" if window is None else str(window)
