import json
import re
import shutil
from contextlib import ExitStack

import pytest

from compat.fleets import Servers
from compat.trees import COMPAT, archive_of, released_tree, working_tree

RELEASES = sorted(path.name for path in COMPAT.iterdir() if re.fullmatch(r"[0-9a-f]{7,40}", path.name))
assert RELEASES, f"{COMPAT} has no release's folder"


@pytest.fixture(scope="session", params=RELEASES)
def release(request):
    """The folder of what a release wrote."""
    return COMPAT / request.param


@pytest.fixture(scope="session")
def recorded(release):
    return lambda name: json.loads((release / f"{name}.json").read_text())


@pytest.fixture(scope="session")
def old_tree(release, tmp_path_factory):
    return released_tree(release.name, archive_of(release.name), tmp_path_factory.mktemp(release.name))


@pytest.fixture(scope="session")
def new_tree():
    return working_tree()


@pytest.fixture(scope="session")
def old_servers(old_tree, release, tmp_path_factory):
    with ExitStack() as stack:
        yield Servers(old_tree, release / "checkpoint", tmp_path_factory.mktemp("old_disk"), stack)


@pytest.fixture(scope="session")
def new_servers(new_tree, release, tmp_path_factory):
    """Today's workers start on a copy of the release's disk cache."""
    disk_cache = shutil.copytree(release / "disk_cache", tmp_path_factory.mktemp("new_disk") / "cache")
    with ExitStack() as stack:
        yield Servers(new_tree, release / "checkpoint", disk_cache, stack)
