"""Separate hosts, as network namespaces."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]


@pytest.mark.wide
def test_workers_on_other_hosts_are_found_by_name_and_outlast_a_cut_link(tiny, tmp_path):
    if not shutil.which("ip") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("this needs iproute2 and user namespaces")
    scenario = [sys.executable, "-m", "end_to_end.hosts", tiny("gemma3"), tmp_path / "hosts"]
    subprocess.run([*UNSHARE, *scenario], cwd=Path(__file__).parents[1], check=True)
