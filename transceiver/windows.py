"""The one rule for which blocks an attention window needs. Transfers, eviction and routing all follow it.

A window counts the current token, and None is full attention. With 14 tokens cached in blocks of 4, the next token (*)
reads these:

    block     |      0      |      1      |      2      |      3      |
    token     |  0  1  2  3 |  4  5  6  7 |  8  9 10 11 | 12 13  *    |
    full         <-----------------------------------------------*        blocks 0 to 3
    window 6                                    <----------------*        blocks 2 and 3

So for a layer with a window of 6, blocks 0 and 1 never travel, and need not be kept.
"""

Window = int | None


def live_blocks(window: Window, cached_tokens: int, tokens_per_block: int) -> range:
    """Return the positions of the cached blocks that the next token reads."""
    first_token = 0 if window is None else max(0, cached_tokens + 1 - window)
    last_token = cached_tokens - 1
    return range(first_token // tokens_per_block, last_token // tokens_per_block + 1)


def window_label(window: Window) -> str:
    """Return a window's name in messages and metrics."""
    return "full" if window is None else str(window)
