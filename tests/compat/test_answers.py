"""For every model type, the release and today's code compute the same bits on the cpu backend.

Both run here and now, since the bits depend on the processor.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from compat.comparison import assert_kept


@pytest.fixture(scope="module")
def results(old_tree, new_tree, tmp_path_factory):
    checkpoints = tmp_path_factory.mktemp("checkpoints")
    old_tree.probe("tiny_checkpoints", checkpoints)
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda tree: tree.probe("answers", checkpoints), [old_tree, new_tree]))


def test_tokens_and_log_probabilities_are_identical(results):
    old, new = results
    assert_kept(old["answers"], new["answers"], "answers")


def test_kv_has_the_same_folder_keys_and_bytes_on_disk(results):
    """The same answers could come from KV that is laid out otherwise, which no worker of the release could use."""
    old, new = (each["disk files"] for each in results)
    folders = [{case: sorted({path.split("/")[0] for path in files[case]}) for case in files} for files in (old, new)]
    assert_kept(*folders, "disk cache folders")
    for case in old:
        # Which blocks are evicted first is no promise.
        shared = old[case].keys() & new[case].keys()
        assert shared, f"{case}: no file has the name that the release gave it"
        changed = [path for path in shared if old[case][path] != new[case][path]]
        assert not changed, f"{case}: {len(changed)} of {len(shared)} files differ from the release's"
