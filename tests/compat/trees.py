"""Runs a release out of git history, or the working tree, with this interpreter and its libraries."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from support.servers import Process

COMPAT = Path(__file__).resolve().parent
REPOSITORY = COMPAT.parents[1]
PATIENCE_SECONDS = 1800
SAY_WHAT_IS_IMPORTED = """
import internals, support, transom.proto, transom.services, transom.transceiver
for module in (internals, support, transom, transom.proto, transom.services, transom.transceiver):
    print(module.__file__)
"""


@dataclass(frozen=True)
class Tree:
    root: Path
    environment: dict[str, str]

    def python(self, *arguments, cwd=None):
        """What the program prints. With -P, its own folder cannot shadow anything."""
        command = [sys.executable, "-P", *map(str, arguments)]
        result = subprocess.run(
            command, env=self.environment, cwd=cwd, capture_output=True, text=True, timeout=PATIENCE_SECONDS
        )
        assert result.returncode == 0, f"{arguments[0]} failed on the code in {self.root}:\n{result.stderr}"
        return result.stdout

    def probe(self, name, *arguments, cwd=None):
        return json.loads(self.python(COMPAT / "probes" / f"{name}.py", *arguments, cwd=cwd))

    def start(self, *arguments):
        return Process(*arguments, env=self.environment)


def working_tree():
    return _tree(REPOSITORY, COMPAT / "today")


def archive_of(commit):
    result = subprocess.run(["git", "-C", REPOSITORY, "archive", commit], capture_output=True)
    assert result.returncode == 0, (
        f"release {commit} is not in this checkout's git history, so it cannot be run. "
        f"In a shallow clone, run `git fetch --unshallow`. git said: {result.stderr.decode().strip()}"
    )
    return result.stdout


def released_tree(commit, archive, folder):
    """Unpacks the commit's archive into `folder`."""
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    # Numba files its cache under the source's path, so a shared cache would gain a useless copy with each run.
    return _tree(folder.resolve(), COMPAT / commit, NUMBA_CACHE_DIR=str(folder / "compiled"))


def _tree(root, internals, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRANSOM_")}
    environment |= {"UCX_NET_DEVICES": "lo", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", **variables}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [root / "src", root / "tests", internals]))
    tree = Tree(root, environment)
    # The working tree is installed too. If that copy won, every comparison would be of today with today.
    adapter, *modules = (Path(line).resolve() for line in tree.python("-c", SAY_WHAT_IS_IMPORTED).splitlines())
    assert adapter.parent == internals, f"{adapter} was imported instead of the one in {internals}"
    for module in modules:
        assert module.is_relative_to(root), f"{module} was imported instead of the code in {root}"
    return tree
