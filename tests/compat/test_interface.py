"""All that a release offered to programs is still there."""

import re

from compat.comparison import assert_kept
from compat.routes import list_plan_keys, list_routes
from compat.scraping import list_metrics


def test_flags(recorded, new_tree):
    assert_kept(recorded("flags"), new_tree.probe("flags"), "flags", lists_are_sets=True)


def test_config_files_give_the_same_options(release, recorded, new_tree):
    assert_kept(recorded("options"), new_tree.probe("options", "config_files", cwd=release), "config files")


def test_plan_keys(release, recorded, new_tree):
    keys = list_plan_keys(new_tree, release / "checkpoint")
    assert_kept(recorded("plan_keys"), keys, "JSON keys", lists_are_sets=True)


def test_routes(recorded, new_servers):
    assert_kept(recorded("routes"), list_routes(new_servers), "routes", lists_are_sets=True)


def test_metrics(recorded, new_servers):
    assert_kept(recorded("metrics"), list_metrics(new_servers), "metrics", lists_are_sets=True)


def test_python_names(recorded, new_tree):
    assert_kept(recorded("python_names"), new_tree.probe("python_names"), "Python API", lists_are_sets=True)


def test_the_releases_example_of_the_cache_api_prints_what_its_docs_say(old_tree, new_tree):
    page = (old_tree.root / "docs/cache-api.md").read_text()
    program, output = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", page, re.DOTALL).groups()
    assert new_tree.python("-c", program) == output
