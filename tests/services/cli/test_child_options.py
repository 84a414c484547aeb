"""How `transom serve` hands options to its children."""

from transom.services.cli.child_options import as_flags
from transom.services.engine.options import WorkerOptions


def test_options_reach_a_child_unchanged():
    options = WorkerOptions(kv_cache_size="1.5 GiB", transfer_all_blocks=True, transfer_timeout=0.5)
    assert as_flags(options) == ["--kv-cache-size=1610612736", "--transfer-all-blocks", "--transfer-timeout=0.5"]
