"""`transom.kvcache` as docs/cache-api.md describes it."""

import re
from array import array
from pathlib import Path

import pytest

from support.audit import audit
from transom.kvcache import CacheManager, Keys, Layout


def keys(tokens):
    return Keys(array("i", tokens), 4)


def test_the_documented_example_runs(capsys):
    page = (Path(__file__).parents[3] / "docs/cache-api.md").read_text()
    code, output = re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", page, re.DOTALL).groups()
    exec(code, {})
    assert capsys.readouterr().out == output


def test_misuse_raises_and_closing_with_open_sequences_is_safe():
    with CacheManager(Layout([6, None], 1, 1, 1, 4), 9) as cache:
        lease = cache.open(keys(range(14)))
        with pytest.raises(ValueError, match="no room"):
            cache.advance(lease, 1)
        cache.advance(lease, cache.grow(lease, 9))
    cache.release(lease)
    cache.close()
    for call in (lambda: cache.open(keys([1])), lambda: cache.grow(lease, 10), lambda: cache.advance(lease, 9)):
        with pytest.raises(ValueError, match=r"closed|released"):
            call()
    audit(cache, [])
