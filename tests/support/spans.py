"""Spans for tests that have no plan."""

import numpy as np

from transom.transceiver.spans import Cut, Span


def whole_pages(pages, page_bytes, first_number=0, **fields):
    """A span of some pages of a pool, numbered in their order."""
    numbers = range(first_number, first_number + len(pages))
    return Span(numbers, np.array(pages, np.int64) * page_bytes, Cut(page_bytes), **fields)
